import json
import sys

import pytest
from click.testing import CliRunner

from ratelimitly.cli import main


def simulate(arguments, *more, **options):
    return CliRunner().invoke(main, ["simulate", *arguments.split(), *more], **options)


def figures(arguments):
    run = simulate(arguments, "--json")
    assert (run.exit_code, run.stderr) == (0, "")
    return [json.loads(line) for line in run.stdout.splitlines()]


def test_a_perfect_network():
    [result] = figures("--replicas 2 --loss 0 --rtt-ms 7 --requests 101 --seed 1")
    assert (result["requests"], result["timeout_rate"], result["horizon_ms"]) == (101, 0, 60)
    assert result["p50_ms"] == result["max_ms"] == 7
    assert result["datagrams_per_decision"] == 2


def test_loss_gives_the_closed_form_and_the_replay_shows_in_the_tail():
    [result] = figures("--replicas 1 --loss 0.3 --requests 800")
    assert result["timeout_rate"] == pytest.approx((1 - 0.7**2) ** 2, abs=0.05)
    assert (result["p50_ms"], result["p90_ms"]) == (2, 22)


def test_total_loss_has_no_latencies():
    [result] = figures("--loss 1 --requests 5")
    assert result["timeout_rate"] == 1
    assert result["p50_ms"] is result["datagrams_per_decision"] is None
    assert "100.000%  -" in simulate("--loss 1 --requests 5").stdout


def test_the_seed_fixes_the_figures():
    arguments = "--jitter-ms 5 --requests 50 --seed "
    assert figures(arguments + "1") == figures(arguments + "1") != figures(arguments + "2")


def test_every_combination_is_compared():
    arguments = (
        "--rtt-ms 30,4 --replicas 2 --requests 3 --unit-ms 10 --unit-ms 40 --completion-delivery no"
        " --replay-gap fixed:1 --replay-gap exponential:1:2:8 --final-receive-units 0"
    )
    assert [
        (each["replay_gap"], each["horizon_ms"], each["p50_ms"]) for each in figures(arguments)
    ] == [
        ("fixed:1", 20, 10),
        ("exponential:1:2:8", 30, 10),
        ("fixed:1", 80, 30),
        ("exponential:1:2:8", 120, 30),
    ]
    table = simulate(arguments, env={"COLUMNS": "120"}).stdout
    assert "unit_ms=40 replay_gap=exponential:1:2:8  120" in table


def test_progress_goes_to_a_terminals_standard_error():
    run = simulate("--requests 5 --json", env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "Simulating" in run.stderr
    assert json.loads(run.stdout)["requests"] == 5


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "latency.svg"
    assert (
        simulate("--requests 40 --loss 0.5 --unit-ms 5 --unit-ms 9 --plot", str(path)).exit_code
        == 0
    )
    assert "unit_ms=5" in path.read_text() and "unit_ms=9" in path.read_text()
    for bad in (tmp_path / "latency.txt", tmp_path / "missing" / "latency.png"):
        run = simulate("--plot", str(bad))
        assert (run.exit_code, run.stdout) == (2, "")


def test_plot_without_the_extra(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith("matplotlib.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    run = simulate("--plot", str(tmp_path / "latency.png"))
    assert run.exit_code == 2 and "ratelimitly-core[plot]" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--loss 5", "loss must be from 0 to 1"),
        ("--loss nan", "loss must be 0 or more"),
        ("--rtt-ms inf", "rtt_ms must be finite"),
        ("--rtt-ms 1,2", "one for each of 3"),
        ("--rtt-ms fast", "--rtt-ms"),
        ("--requests 0", "--requests"),
        ("--unit-ms 0", "unit_ms must be from 1"),
        ("--unit-ms 1000", "horizon of 3,000 ms"),
        ("--replay-gap linear:1", "linear:FIRST:STEP:MAX"),
        ("--replay-gap often", "fixed:UNITS"),
        ("--replay-gap fixed:0", "units must be from 1"),
    ],
)
def test_bad_options_are_named(arguments, message):
    run = simulate(arguments)
    assert run.exit_code == 2 and message in run.stderr
