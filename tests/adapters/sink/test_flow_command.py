import json
import sys

import pytest
from click.testing import CliRunner

from ratelimitly.cli import main

QUICK = ["--scenario", "idle-then-burst", "--capacity", "200"]


def flow(*arguments):
    return CliRunner().invoke(main, ["flow", *arguments])


def test_the_table_has_gradient_beside_aimd_and_no_op():
    heading, columns, *rows = flow(*QUICK).output.splitlines()
    assert heading == "200 messages a second, 50 ms"
    assert columns.split()[:4] == ["scenario", "strategy", "goodput", "attempts"]
    attempts = {cells[1]: float(cells[3]) for cells in map(str.split, rows)}
    assert attempts["gradient"] < attempts["aimd"] < attempts["no-op"]


def test_json_has_every_run_and_the_table_their_worst():
    arguments = [*QUICK, "--strategy", "aimd", "--seeds", "3"]
    runs = json.loads(flow(*arguments, "--json").output)
    assert [(run["strategy"], run["seed"]) for run in runs] == [("aimd", n) for n in range(3)]
    assert runs[0]["timeline"][-1].keys() == {"at_ms", "limit", "goodput", "best_goodput"}
    assert f"{min(run['goodput_share'] for run in runs):.1%}" in flow(*arguments).output


def test_every_named_strategy_runs():
    names = ["tcp", "backoff", "percentile", "adaptive", "production", "staging", "default"]
    runs = json.loads(flow(*QUICK, "--json", *(f"--strategy={name}" for name in names)).output)
    assert [run["strategy"] for run in runs if run["delivered"]] == names


def test_a_users_strategy_is_found_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_pacing.py").write_text(
        "from ratelimitly_core.flow import TokenBucketRateLimitingStrategy\n"
        "def make(): return TokenBucketRateLimitingStrategy(1, 50)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = flow("--scenario=steady", "--capacity=200", "--strategy=my_pacing:make", "--json")
    assert json.loads(result.output)[0]["goodput_share"] == pytest.approx(0.25, abs=0.01)


def test_the_plot_has_a_line_for_each_strategy(tmp_path):
    path = tmp_path / "flow.svg"
    assert flow(*QUICK, "--strategy=aimd", "--strategy=tcp", f"--plot={path}").exit_code == 0
    for text in ("idle-then-burst: limit", "idle-then-burst: goodput", "aimd", "tcp"):
        assert f"<!-- {text} -->" in path.read_text()


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    result = flow(f"--plot={tmp_path / 'flow.png'}")
    assert (result.exit_code, "ratelimitly-core[plot]" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--strategy=fast", "gradient, aimd"),
        ("--strategy=json:nothing", "could not be loaded"),
        ("--strategy=builtins:dict", "must return a strategy"),
        ("--scenario=calm", "steady, capacity-step"),
        ("--capacity=0", "capacity must be above 0"),
        ("--latency-ms=nan", "latency_ms must be finite"),
        ("--plot=flow.txt", ".png"),
        ("--plot=no/such/flow.png", "doesn't exist"),
    ],
)
def test_bad_input_is_refused_before_any_run(argument, message, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = flow(argument)
    assert result.exit_code == 2
    assert message in result.output
    assert "goodput" not in result.output
