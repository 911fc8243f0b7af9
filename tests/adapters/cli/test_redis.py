"""What each command does with a Redis URL."""

import json

import pytest

from tests.support.redis_server import RedisServer, free_port


def findings(run, url):
    result = run("doctor", "--json", env={"RATELIMITLY_AUTH_KEY": url})
    assert "s3cret" not in result.output
    return {each["check"]: each for each in json.loads(result.stdout)["findings"]}


def test_check_and_reset_share_a_bucket_between_runs(run, redis_url, monkeypatch):
    monkeypatch.setenv("RATELIMITLY_AUTH_KEY", redis_url)
    bucket = "orders", "2/hour", "--per", "ann"
    assert [run("check", *bucket).exit_code for _ in range(3)] == [0, 0, 1]
    assert run("reset", *bucket).exit_code == run("check", *bucket).exit_code == 0
    assert "already empty" in run("reset", "orders", "3/hour", "--per", "ann").stdout
    assert "no key to inspect" in run("key", "inspect").stderr


def test_doctor_finds_a_healthy_server_well(run, redis_url):
    found = findings(run, redis_url)
    assert [each["status"] for each in found.values()] == ["ok"] * 4
    assert "round trip" in found["server"]["detail"]


@pytest.mark.parametrize(
    ("settings", "check", "status", "words"),
    [
        (["maxmemory 100mb", "maxmemory-policy volatile-lru"], "memory", "warning", "volatile-lru"),
        (["user default on nopass ~* +@all -@scripting"], "scripts", "error", "denies this user"),
        (["user default on nopass ~* +@all -set"], "decide", "error", "denies this user"),
        (["user default on nopass ~* +@all -del"], "decide", "error", "can't be reset"),
        (["maxmemory 1"], "decide", "error", "is full"),
        (["requirepass s3cret"], "server", "error", "another password"),
    ],
)
def test_doctor_names_what_is_wrong(run, settings, check, status, words):
    with RedisServer(*settings, password="s3cret" if check == "server" else None) as server:
        found = findings(run, server.url)[check]
    assert found["status"] == status and words in found["detail"] and found["fix"]


def test_no_password_is_shown(run):
    url = f"redis://:s3cret@127.0.0.1:{free_port()}"
    assert "can't be reached" in findings(run, url)["server"]["detail"]
    assert findings(run, f"{url}x")["key"]["status"] == "error"
    refused = run("doctor", "--key-file", url)
    assert refused.exit_code == 2 and "s3cret" not in refused.output
