"""What each command does when the key is memory://."""

import json

import pytest

from ratelimitly.local import memory


@pytest.fixture(autouse=True)
def in_memory(monkeypatch):
    monkeypatch.setenv("RATELIMITLY_AUTH_KEY", "memory://")
    memory.reset()


def test_check_asks_the_store(run):
    result = run("check", "orders", "2/minute", "--count", 3, "--json")
    assert [json.loads(line)["granted"] for line in result.stdout.splitlines()] == [1, 1, 0]
    assert result.exit_code == 1


def test_doctor_warns_that_there_is_no_server(run):
    result = run("doctor")
    assert result.exit_code == 0 and "no server to examine" in result.stdout
    assert json.loads(run("doctor", "--json").stdout)["ok"]


def test_key_inspect_and_serve_say_why_they_refuse(run):
    inspected, served = run("key", "inspect"), run("serve", "--key-file", "-", input="memory://\n")
    assert inspected.exit_code == served.exit_code == 2
    assert "no key to inspect" in inspected.stderr and "needs no cluster" in served.stderr


def test_check_prints_the_true_wait_and_reset_refuses(run):
    assert "about 60 s" in run("check", "orders", "5/minute", "--count", 6).stdout
    assert "inside each process" in run("reset", "orders", "5/minute").stderr
