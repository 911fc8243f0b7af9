"""The installed suite as a user meets it, and that its checks can fail."""

import asyncio
import os
import socket
import sys
import threading

import pytest

from ratelimitly import Guard, Limit, NoServers, parse_auth_key
from ratelimitly.local import new_auth_key
from ratelimitly.testing.conformance import SCENARIOS, _expect, _runner, run_scenario
from ratelimitly_core import Decision, Engine, ServerEndpoint
from ratelimitly_core.testing import forge_reply, read_header
from tests.support.programs import run_python

from .runtimes import Asyncio, Blocking

QUICK = "every_reply_wakes_its_caller"

WITHOUT_PYTEST = """
import logging, sys, threading
sys.modules.update(pytest=None, tests=None, resource=None, hypothesis=None)
from ratelimitly.testing.conformance import SyncHarness, run_scenario
assert threading.active_count() == 1
print(sorted({"asyncio", "ssl", "gevent", "trio"} & set(sys.modules)))
from ratelimitly.blocking import Client

class NeverCancelling(SyncHarness):
    sleep = None
    new_client = Client
    def start(self, function): pass
    def cancel_after(self, seconds, function): return False

try:
    run_scenario("acquire_makes_way_when_it_is_cancelled", NeverCancelling())
except AssertionError as error:
    print(error)
"""


def test_it_needs_no_pytest_and_says_what_it_expected_even_when_optimised():
    printed = run_python("-W", "ignore", "-O", "-c", WITHOUT_PYTEST).splitlines()
    assert printed == ["[]", "expected the call to wait until it was cancelled after 0.3 s"]


async def use_a_client(world):
    async with world.client():
        pass


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_runner.World, "patience", 0.3)


@pytest.mark.parametrize("platform", [sys.platform, "win32"])
def test_a_leaked_socket_fails(impatient, monkeypatch, platform):
    class Leaking(Blocking):
        def new_client(self, *arguments, **options):
            self.leaked = socket.socket()
            return super().new_client(*arguments, **options)

    monkeypatch.setattr(_runner, "sys", type("sys", (), {"platform": platform}))
    harness = Leaking()
    with pytest.raises(AssertionError, match="sockets to be closed"):
        _runner.play(use_a_client, harness)
    harness.leaked.close()


def test_a_leaked_thread_fails(impatient):
    class Leaking(Blocking):
        def new_client(self, *arguments, **options):
            threading.Thread(target=end.wait, name="ratelimitly-leak").start()
            return super().new_client(*arguments, **options)

    end = threading.Event()
    try:
        with pytest.raises(AssertionError, match="threads to end"):
            _runner.play(use_a_client, Leaking())
    finally:
        end.set()


def test_a_careless_harness_cannot_pass():
    class Idle(Asyncio):
        def run(self, coroutine):
            coroutine.close()

    class Swallowing(Asyncio):
        def new_client(self, *arguments, **options):
            raise KeyError

        def run(self, coroutine):
            async def swallow():
                await asyncio.gather(coroutine, return_exceptions=True)

            asyncio.run(swallow())

    with pytest.raises(RuntimeError, match="make it wait"):
        run_scenario(QUICK, Idle())
    with pytest.raises(KeyError):
        run_scenario(QUICK, Swallowing())


def test_no_decision_is_blamed_on_the_runtime():
    class Unanswered(Blocking):
        def new_client(self, *arguments, **options):
            raise NoServers

    with pytest.raises(AssertionError, match=r"got NoServers: check that call_soon\(\) wakes"):
        run_scenario(QUICK, Unanswered())


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="SCENARIOS"):
        run_scenario("everything", Blocking())
    with pytest.raises(TypeError, match="instance"):
        run_scenario(SCENARIOS[0], Blocking)


def raising(error, **options):
    with _expect.raises(KeyError, **options):
        if error:
            raise error


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: _expect.equal(1, 2), "2, got 1"),
        (lambda: _expect.below(1, 1), "less than 1, got 1"),
        (lambda: _expect.at_least(0, 1), "at least 1, got 0"),
        (lambda: _expect.between(0, 1, 2), "at least 1 and less than 2, got 0"),
        (lambda: _expect.between(2, 1, 2), "at least 1 and less than 2, got 2"),
        (lambda: _expect.all_granted([True]), "a grant, got True"),
        (lambda: _expect.denied(None), "a denial, got None"),
        (lambda: raising(None), "KeyError, but nothing was raised"),
        (lambda: raising(OSError()), "KeyError, got OSError()"),
        (
            lambda: raising(KeyError(), mentioning="x"),
            "the error to mention 'x', got KeyError()",
        ),
    ],
)
def test_each_check_can_fail(check, message):
    with pytest.raises(AssertionError) as caught:
        check()
    assert str(caught.value) == f"expected {message}"


@pytest.mark.parametrize("auth_type", ["aes", "cookie"])
def test_an_engine_accepts_a_forged_reply(auth_type):
    auth_info = parse_auth_key(new_auth_key(auth_type))
    limit, guard = Limit("orders", "5/s"), Guard("database", 50)
    engine = Engine(auth_info, random_bytes=os.urandom, unix_ms=lambda: 1234)
    engine.set_endpoints([ServerEndpoint(0, ("nowhere", 0), 7, "s-7")], now_ms=0)
    engine.submit([limit], [guard], now_ms=0)
    [send] = engine.events(now_ms=0)
    reply = forge_reply(
        auth_info, send.data, 7, [(limit, 5, 1)], [(guard, 60)], random_bytes=os.urandom
    )
    engine.receive_datagram(reply, now_ms=1)
    [complete] = engine.events(now_ms=1)
    decision = Decision(complete.result, [limit], [guard])
    assert (decision.limits[0].used, decision.guards[0].latency_ms) == (5, 60)
    assert decision.denied_by == (limit, guard)
    with pytest.raises(AssertionError, match="a grant"):
        _expect.granted(decision)

    asked, answered = read_header(send.data), read_header(reply)
    assert (asked.sender_id, asked.unix_ms, answered.sender_id) == (auth_info.key_id, 1234, 7)
    with pytest.raises(ValueError, match="malformed"):
        read_header(b"junk")
    with pytest.raises(ValueError, match="doesn't fit"):
        forge_reply(auth_info, send.data, 7, [(limit, -1, 0)], random_bytes=os.urandom)
