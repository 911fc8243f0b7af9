import json
import subprocess
import sys

import pytest

from ratelimitly import Limit
from ratelimitly.blocking import Client
from ratelimitly.local import new_auth_key


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_first_command_shows_five_grants_and_three_denials():
    arguments = ["check", "--local", "orders", "5/minute", "--count", "8"]
    done = subprocess.run(
        [sys.executable, "-m", "ratelimitly", *arguments], capture_output=True, text=True
    )
    assert [line.split()[1] for line in done.stdout.splitlines()] == 5 * ["granted"] + 3 * [
        "denied"
    ]
    assert (done.returncode, done.stderr) == (1, "")


def test_json_has_one_object_a_request(run):
    result = run("check", "--local", "a", "5 per hour", "--cost", 2, "--count", 3, "--json")
    fields = ("request", "granted", "remaining", "deficit", "retry_after")
    assert [tuple(each[name] for name in fields) for each in objects(result)] == [
        (1, True, 3, 0, None),
        (2, True, 1, 0, None),
        (3, False, 1, 1, pytest.approx(3600, abs=30)),
    ]


def test_a_cost_over_the_limit_is_explained(run):
    assert (
        "a cost of 6 never fits 5/second" in run("check", "--local", "a", "5/s", "--cost", 6).stdout
    )


def test_runs_share_the_buckets_that_programs_use(run, start_cluster):
    cluster = start_cluster(1, record_charges=True)
    codes = [run("check", "a", "1/hour", "--per", user).exit_code for user in (7, 7, 8)]
    assert codes == [0, 1, 0]
    charged = cluster.replicas[0].charges[0].resources[0]
    assert charged.bucket_id == Limit("a", "1/hour").per(7).bucket_id


def test_options_take_the_place_of_the_environment(run, start_cluster):
    wanted = start_cluster(1)
    start_cluster(1)
    options = ("--key-file", "-", "--dns-server", wanted.dns_server, "--dns-srv", "mine.test")
    [outcome] = objects(run("check", "a", "1/s", "--json", *options, input=wanted.auth_key))
    assert outcome["server_id"] == wanted.replicas[0].server_id


def test_silence_is_no_decision_and_the_default_unit_fits_the_key(run, start_cluster):
    start_cluster(1, auth_key=new_auth_key(dedup_ttl_ms_max=10)).replicas[0].mute()
    result = run("check", "a", "1/s", "--json")
    [outcome] = objects(result)
    assert (outcome["granted"], outcome["error"], outcome["status"]) == (None, "TimedOut", -2)
    assert outcome["may_have_charged"]
    assert result.exit_code == 3
    assert "no decision  no server replied" in run("check", "a", "1/s").stdout


def test_no_servers_is_no_decision(run, start_cluster):
    start_cluster(1).replicas[0].stop(unlist=True)
    result = run("check", "a", "1/s", "--json")
    assert (result.exit_code, objects(result)[0]["error"]) == (3, "NoServers")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "5/M", "--local"], "minutes or months"),
        (["a", "5/s", "--local", "--cost", 65536], "0<=x<=65535"),
        (["a", "5/s", "--local", "--count", 0], "x>=1"),
        (["a", "5/s", "--local", "--unit-ms", 700], "dedup_ttl_ms_max"),
        (["a", "5/s", "--local", "--key-file", "-"], "--local has its own key"),
        (["a", "5/day"], "rate_window_size_ms_max"),
        (["a", "5/s", "--dns-server", "127.0.0.1:0"], "port from 1 to 65,535"),
        (["a", "5/s", "--key-file", "no-such-file"], "can't be read"),
    ],
)
def test_misuse_exits_with_2_and_names_the_cause(run, start_cluster, arguments, message):
    start_cluster(1, auth_key=new_auth_key(rate_window_size_ms_max=1024))
    result = run("check", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_without_a_key_it_points_to_local(run):
    result = run("check", "a", "5/s")
    assert result.exit_code == 2
    assert "RATELIMITLY_AUTH_KEY" in result.stderr
    assert "--local" in result.stderr


def test_an_interrupt_does_not_look_like_a_denial(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, "check", interrupt)
    assert run("check", "--local", "a", "5/s").exit_code == 130


def test_the_command_starts_without_its_heavy_imports():
    heavy = ["rich", "dns", "cryptography", "asyncio", "ratelimitly.local", "matplotlib"]
    script = f"import sys, ratelimitly.cli; print([n for n in {heavy} if n in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_reset_says_that_the_service_cannot(run, start_cluster, caplog):
    start_cluster()
    result = run("reset", "orders", "5/minute")
    assert result.exit_code == 3 and "gives no token back" in caplog.text
