"""The installed suite as a user meets it, and that its checks can fail."""

import asyncio
import os
import socket
import sys
import threading

import pytest

from ratelimitly import Guard, Limit, parse_auth_key
from ratelimitly.local import new_auth_key
from ratelimitly.testing.conformance import SCENARIOS, _expect, _runner, _world, run_scenario
from ratelimitly_core import Decision, Engine, ServerEndpoint
from ratelimitly_core.testing import forge_reply, read_header
from tests.support.programs import run_python

from .runtimes import Asyncio, Blocking

QUICK = "steering_can_be_switched_off"

WITHOUT_PYTEST = """
import logging, sys, threading
sys.modules.update(pytest=None, tests=None, resource=None, hypothesis=None)
from ratelimitly.testing.conformance import SyncHarness, run_scenario
assert threading.active_count() == 1
print(sorted({"asyncio", "ssl", "gevent", "trio"} & set(sys.modules)))
from ratelimitly.blocking import Client

class Deaf(SyncHarness):
    sleep = start = cancel_after = None
    def new_client(self, *arguments, **options):
        return Client(*arguments, **{**options, "steering": True})

try:
    run_scenario("steering_can_be_switched_off", Deaf())
except AssertionError as error:
    print(error)
"""


def test_it_needs_no_pytest_and_says_what_it_expected_even_when_optimised():
    assert run_python("-O", "-c", WITHOUT_PYTEST).splitlines() == ["[]", "expected 1, got 3"]


def test_scenarios_can_share_one_loop_that_never_restarts():
    class Shared(Asyncio):
        def run(self, coroutine):
            asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        for scenario in (QUICK, "pitfall_close_during_a_lookup", QUICK):
            run_scenario(scenario, Shared())
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_world.World.until, "__defaults__", (0.3,))


@pytest.mark.parametrize("platform", [sys.platform, "win32"])
def test_a_leaked_socket_fails(impatient, monkeypatch, platform):
    class Leaking(Blocking):
        def new_client(self, *arguments, **options):
            self.leaked = socket.socket()
            return super().new_client(*arguments, **options)

    monkeypatch.setattr(_runner, "sys", type("sys", (), {"platform": platform}))
    run_scenario(QUICK, Blocking())
    harness = Leaking()
    with pytest.raises(AssertionError, match="sockets to be closed"):
        run_scenario(QUICK, harness)
    harness.leaked.close()


def test_a_leaked_thread_fails(impatient):
    class Leaking(Blocking):
        def new_client(self, *arguments, **options):
            threading.Thread(target=end.wait, name="ratelimitly-leak").start()
            return super().new_client(*arguments, **options)

    end = threading.Event()
    try:
        with pytest.raises(AssertionError, match="threads to end"):
            run_scenario(QUICK, Leaking())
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

    class NeverCancelling(Blocking):
        def cancel_after(self, seconds, function):
            function()

    with pytest.raises(RuntimeError, match="make it wait"):
        run_scenario(QUICK, Idle())
    with pytest.raises(KeyError):
        run_scenario(QUICK, Swallowing())
    with pytest.raises(AssertionError, match="until it was cancelled"):
        run_scenario("a_call_cancelled_in_the_queue_is_never_sent", NeverCancelling())


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="SCENARIOS"):
        run_scenario("everything", Blocking())
    with pytest.raises(TypeError, match="instance"):
        run_scenario(SCENARIOS[0], Blocking)


def test_no_scenario_hides_another_of_its_name():
    from ratelimitly.testing.conformance._scenarios import _MODULES

    assert sum(name in vars(module) for module in _MODULES for name in SCENARIOS) == len(SCENARIOS)


def raising(error, **options):
    with _expect.raises(KeyError, **options):
        if error:
            raise error


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: _expect.same(1, True), "True itself, got 1"),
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
