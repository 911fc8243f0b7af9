"""An exception, or a nested call, at each line of a call in turn."""

import itertools
import sys
import threading
from contextlib import contextmanager, suppress

import gevent
import gevent.event
import pytest

from ratelimitly.sink import SinkError, SinkWriter
from tests.core.flow.helpers import configuration

from .test_users_code import PATIENCE

EARLIER = {"empty": 0, "filling a batch": 1, "full": 5}


@contextmanager
def at_line(number, action, *, in_any_greenlet=False):
    """Runs `action` before that line of this thread or greenlet. Yields whether it has."""
    reached, lines, caller = [], itertools.count(), gevent.getcurrent()

    def trace(frame, event, argument):
        is_here = in_any_greenlet or gevent.getcurrent() is caller
        is_ours = is_here and frame.f_globals["__name__"].startswith("ratelimitly")
        if event == "line" and is_ours and next(lines) == number:
            reached.append(frame.f_code.co_name)
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(previous)


class Scene:
    """A writer that holds some records, and whose destination answers once a caller waits."""

    def __init__(self, runtime, earlier):
        self.delivered, self.earlier = [], list(range(earlier))
        self.gate = gevent.event.Event() if runtime == "gevent" else threading.Event()
        self.threads_before = set(threading.enumerate())
        config = configuration(max_batch_size=2, max_buffered_requests=3)
        self.writer = SinkWriter(self.send, config, lambda _: 1, runtime=runtime)

    def send(self, batch):
        self.gate.wait(0.005)
        self.delivered += batch

    def fill(self):
        for record in self.earlier:
            self.writer.write(record)

    def check_no_thread_stays(self):
        for thread in set(threading.enumerate()) - self.threads_before:
            if thread.name == "ratelimitly-sink":
                thread.join(PATIENCE)
                assert not thread.is_alive()


def for_each_line(attempt):
    """`attempt(number)` returns where it struck, and nothing once the call has no such line."""
    places, failures = [], []

    def guarded():
        try:
            while reached := attempt(len(places)):
                places.extend(reached)
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    thread.join(6 * PATIENCE)
    assert not thread.is_alive(), f"a hang after {places[-3:]}"
    if failures:
        raise failures[0]
    assert len(places) > 15


def interrupt():
    raise KeyboardInterrupt


CALLS = {
    "write": lambda writer: writer.write("new"),
    "flush": lambda writer: writer.flush(),
}
CASES = [("write", state) for state in EARLIER] + [("flush", "filling a batch")]
every_case = pytest.mark.parametrize(("call", "state"), CASES)
every_runtime = pytest.mark.parametrize("runtime", ["threads", "gevent"])


def test_an_interrupt_in_the_writers_own_greenlets_hangs_nothing_and_loses_nothing():
    def attempt(number):
        def send(batch):
            arrived.extend(batch[1:])
            return batch[:1]

        arrived, accepted = [], []
        writer = SinkWriter(
            send,
            configuration(max_attempts=1),
            on_undelivered=lambda records, _: arrived.extend(records),
            runtime="gevent",
        )
        gevent.get_hub().exception_stream = None
        with (
            suppress(KeyboardInterrupt),
            writer,
            at_line(number, interrupt, in_any_greenlet=True) as reached,
        ):
            writer.restore("ab")
            accepted += "ab"
            writer.flush()
        assert set(accepted) <= {*arrived, *writer.snapshot()}
        return reached

    for_each_line(attempt)


def test_a_write_that_meets_a_stop_is_either_refused_or_handed_back():
    def attempt(number):
        def stop():
            writer.__exit__(KeyError, KeyError(), None)

        returned, accepted = [], ["new"]
        writer = SinkWriter(
            list, configuration(), on_undelivered=lambda records, _: returned.extend(records)
        ).__enter__()
        try:
            with at_line(number, stop) as reached:
                writer.write("new")
        except SinkError:
            accepted = []
        stop()
        assert (returned, writer.snapshot()) == (accepted, [])
        return reached

    for_each_line(attempt)
