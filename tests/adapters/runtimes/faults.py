"""Programs that break into a sync client's calls, and check what that leaves behind.

`python -m tests.benchmarks.interrupts` runs the random one at length.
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
import warnings
from collections import Counter
from pathlib import Path
from traceback import format_exception

import ratelimitly
import ratelimitly_core
from ratelimitly import Guard, Limit, default_request_policy
from ratelimitly_core import ServerEndpoint

OURS = tuple(str(Path(each.__file__).parent) + os.sep for each in (ratelimitly, ratelimitly_core))
ROOMY = Limit("roomy", "100000000/minute")
DATABASE = Guard("database", 60_000)
ERRORS = (TimeoutError, ValueError, KeyboardInterrupt)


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


def at_line(number, action, call):
    """Make `call`, and run `action` as a handler would, at the start of its nth line of ours.

    Returns whether the call had that many lines.
    """
    lines = itertools.count()
    reached = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        if event == "line" and not reached and next(lines) == number:
            reached.append(True)
            action()
        return trace

    gc.disable()  # Python itself swallows what is raised in a finalizer
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
        gc.enable()
    return bool(reached)


def assert_sound(client, pause=time.sleep):
    assert all(call(client) for call in CALLS.values())
    settle(lambda: not (client.statistics().in_flight or client.statistics().queued), pause)
    # The line of a waiter that never left would keep this one from asking.
    assert client.acquire(ROOMY, timeout=0)
    assert client._link()._lobby.hall.room.is_empty


def raise_at_every_line(runtime, name, options, fresh):
    """`fresh` gives each line a new client, so that the call binds it and looks the servers up."""
    endpoints = known_endpoints()
    options = {**options, "resolver": lambda _: endpoints}
    client = new_client(runtime, **options)
    client.warm_up()
    pause = Bystanders(runtime, client, 0).sleep
    client.close()
    pause(0.05)
    before = descriptors()
    client = new_client(runtime, **options)
    client.warm_up()
    for number in itertools.count():
        error = ERRORS[number % len(ERRORS)]("from the handler")
        if fresh:
            client.close()
            client = new_client(runtime, **options)

        def interrupt(error=error):
            raise error

        try:
            was_reached = at_line(number, interrupt, lambda client=client: CALLS[name](client))
        except ERRORS as caught:
            assert caught is error, f"line {number} gave {caught!r}"
        else:
            assert not was_reached, f"the exception at line {number} was swallowed"
            break
        assert_sound(client, pause)
    client.close()
    del error, interrupt
    gc.collect()
    settle(lambda: descriptors() <= before, pause)
    settle(lambda: threading.active_count() == 1, pause)
    print(number)


def call_at_every_line(runtime, name, options):
    client = new_client(runtime, **options)
    client.warm_up()
    others = Bystanders(runtime, client, 1)
    answers = []
    nested = itertools.cycle(CALLS.values())
    for number in itertools.count():
        outer = []
        if not at_line(
            number,
            lambda: answers.append(next(nested)(client)),
            lambda outer=outer: outer.append(CALLS[name](client)),
        ):
            break
        settle(lambda number=number: len(answers) > number, others.sleep)
        assert outer[0] and answers[number], f"line {number}"
    others.stop()
    assert_sound(client, others.sleep)
    client.close()
    print(number)


def raise_beside_a_waiting_greenlet():
    """On gevent all calls share one engine, so an exception may land in another's work."""
    import gevent

    client = new_client("gevent")
    client.warm_up()
    for number in itertools.count():
        error = ERRORS[number % len(ERRORS)]("from the handler")
        limit = Limit("once", "1/hour").per(number)
        other = gevent.spawn(client.check, limit)
        gevent.sleep(0)

        def interrupt(error=error):
            raise error

        def call(other=other):
            client.check(ROOMY)
            other.join()

        try:
            was_reached = at_line(number, interrupt, call)
        except ERRORS as caught:
            assert caught is error
        else:
            if not was_reached:
                break
            assert other.exception is error, f"the exception at line {number} was swallowed"
        # Unless it was the one interrupted. A second charge would be a denial.
        assert other.exception is error or other.get(timeout=10), f"line {number}"
    assert_sound(client, gevent.sleep)
    print(number)


def interrupt_at_random(runtime, count, options, bystanders=3):
    """A timer raises three types of exception, one at a time, at random moments."""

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
    sys.setswitchinterval(0.0002)
    warnings.simplefilter("always", ResourceWarning)  # a leaked socket shows on standard error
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
    lookups = client.statistics().lookups
    settle(lambda: client.check(ROOMY) and client.statistics().lookups > lookups + 1, others.sleep)
    assert_sound(client, others.sleep)
    client.close()
    print(*seen.values())
