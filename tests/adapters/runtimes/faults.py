"""Programs that break into a sync client's calls, and check what that leaves behind.

`python -m tests.benchmarks.interrupts` runs the one with exceptions at length.
"""

import gc
import importlib
import itertools
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from traceback import format_exception

from ratelimitly import Guard, Limit, NoDecision, default_request_policy
from ratelimitly_core import ServerEndpoint

ROOMY = Limit("roomy", "100000000/minute")
DATABASE = Guard("database", 60_000)


class SoftTimeLimit(Exception):
    """As a task queue's."""


ERRORS = (TimeoutError, ValueError, KeyboardInterrupt, SoftTimeLimit)


def admit(client):
    with client.admit(ROOMY, DATABASE) as decision:
        return decision


CALLS = {
    "check": lambda client: client.check(ROOMY, timeout=20),
    "check_rate_limit": lambda client: client.check_rate_limit([ROOMY])[1].success,
    "acquire": lambda client: client.acquire(ROOMY, timeout=20),
    "report": lambda client: client.report(DATABASE, 1),
    "admit": admit,
}


def new_client(runtime, **options):
    logging.disable()
    if runtime == "gevent":
        importlib.import_module("gevent").get_hub().exception_stream = None
    kind = importlib.import_module(f"ratelimitly.{runtime}").Client
    return kind(policy=default_request_policy(unit_ms=600), **{"dns_wait_ms": 30_000, **options})


def known_endpoints():
    from ratelimitly.discovery import discover_server_endpoints

    found = discover_server_endpoints(new_client("blocking").dns_srv)
    assert all(isinstance(each, ServerEndpoint) for each in found)
    return found


def descriptors():
    return len(os.listdir("/dev/fd"))


def settle(condition, pause=time.sleep):
    give_up = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < give_up, "it never settled"
        pause(0.002)


class Bystanders:
    """Other threads or greenlets that keep calling, and must always be granted."""

    def __init__(self, runtime, client, count):
        self.stopped = False
        self.failures = []
        if runtime == "gevent":
            import gevent

            self.sleep = gevent.sleep
            self.tasks = [gevent.spawn(self._stand_by, client) for _ in range(count)]
        else:
            self.sleep = time.sleep
            self.tasks = [
                threading.Thread(target=self._stand_by, args=[client], daemon=True)
                for _ in range(count)
            ]
            for thread in self.tasks:
                thread.start()

    def _stand_by(self, client):
        while not self.stopped:
            try:
                self._keep_calling(client)
            except BaseException as error:
                self.failures.append(error)

    def _keep_calling(self, client):
        while not self.stopped:
            assert CALLS["check"](client) and CALLS["acquire"](client)
            self.sleep(0.0005)

    def stop(self):
        self.stopped = True
        for task in self.tasks:
            task.join()
        assert self.failures == []


def assert_sound(client, pause=time.sleep):
    assert all(call(client) for call in CALLS.values())
    settle(lambda: not (client.statistics().in_flight or client.statistics().queued), pause)
    # The line of a waiter that never left would keep this one from asking.
    assert client.acquire(ROOMY, timeout=0)
    assert client._store().queue.room.is_empty


def interrupt_at_random(runtime, count, options, seed=0, bystanders=3):
    """A timer raises several types of exception, one at a time, at random moments."""

    def on_alarm(number, frame):
        raised.append(next(errors)("from the handler"))
        raise raised[-1]

    def keep_calling():
        others.sleep(0)  # or the signal could land in gevent's own handling of the last one
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.000_01, 0.001))
        for call in calls:
            assert call(client)
            # On gevent, the exception may have reached a bystander in its own call.
            if others.failures and others.failures[-1] in raised:
                raise others.failures.pop()
            assert not raised, "this was swallowed:\n" + "".join(format_exception(raised[-1]))

    raised, errors, seen = [], itertools.cycle(ERRORS), Counter()
    calls = itertools.cycle(CALLS.values())
    random.seed(seed)
    gc.disable()  # Python itself swallows what is raised in a finalizer, and redis-py has some
    sys.setswitchinterval(0.0002)
    signal.signal(signal.SIGALRM, on_alarm)
    client = new_client(runtime, dns_refresh_interval_ms=50, **options)
    client.warm_up()
    others = Bystanders(runtime, client, bystanders)
    for _ in range(count):
        try:
            keep_calling()
        except ERRORS as caught:
            assert caught is raised.pop()
            seen[type(caught)] += 1
    others.stop()
    if lookups := client.statistics().lookups:
        later = lookups + 2
        settle(lambda: client.check(ROOMY) and client.statistics().lookups >= later, others.sleep)
    assert_sound(client, others.sleep)
    client.close()
    print(*seen.values())


def call_at_random(runtime, count, options, seed=0):
    """A timer's handler calls the client. Every grant, nested or not, is counted exactly once."""

    def on_alarm(number, frame):
        try:
            nested.append(bool(next(inner_calls)(client)))
        except NoDecision as error:
            assert not error.may_have_charged
            nested.append(False)

    nested, granted = [], 0
    charging = [CALLS[name] for name in ("check", "acquire", "admit")]
    calls, inner_calls = itertools.cycle(charging), itertools.cycle(charging[::-1])
    random.seed(seed)
    signal.signal(signal.SIGALRM, on_alarm)
    client = new_client(runtime, **options)
    client.warm_up()
    for number in range(count):
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.000_01, 0.001))
        while len(nested) == number:
            granted += bool(next(calls)(client))
    assert client.peek(ROOMY).limits[0].used == granted + sum(nested)
    print(sum(nested))


def time_out_a_stand_in(count, seed=0):
    """Time limits land in a judge's calls during an outage. Prints how many were served."""
    from ratelimitly.web import Judge
    from tests.adapters.web.helpers import environ_for

    def on_alarm(number, frame):
        raise TimeoutError

    def keep_asking():  # a function, as CPython 3.14 can leave a loop's jump outside its `try`
        while True:
            served.append(judge.decide(environ_for(), [Limit("hourly", "5/hour")]).refusal is None)

    random.seed(seed)
    signal.signal(signal.SIGALRM, on_alarm)
    client = new_client("blocking", resolver=lambda name: [], dns_wait_ms=1)
    judge, served = Judge(client=client, on_unavailable="local"), []
    for _ in range(count):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.000_01, 0.002))
            keep_asking()
        except TimeoutError:
            pass
    print(sum(served))
