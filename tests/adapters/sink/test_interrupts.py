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

from .test_users_code import PATIENCE, ends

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


@every_runtime
@every_case
def test_after_an_interrupt_the_writer_works(runtime, call, state):
    taken_at = []

    def attempt(number):
        scene, interrupts = Scene(runtime, EARLIER[state]), 0
        with scene.writer as writer:
            scene.fill()
            try:
                with at_line(number, interrupt) as reached:
                    CALLS[call](writer)
            except KeyboardInterrupt:
                interrupts = 1
            assert interrupts == len(reached)
            is_taken = "new" in writer.snapshot() + scene.delivered
            scene.gate.set()
            writer.write("next")
            writer.flush(timeout=PATIENCE)
            if runtime == "threads":
                assert ends(writer.statistics)
        assert scene.delivered == scene.earlier + ["new"] * is_taken + ["next"]
        scene.check_no_thread_stays()
        taken_at.extend(reached * is_taken)
        return reached

    for_each_line(attempt)
    # The docs allow for an interrupt just after the record was taken, and no earlier.
    # Python 3.12 traces the line of `write_now` once more after `offer` has returned.
    late = {"write_now"} if sys.version_info[:2] == (3, 12) else set()
    assert set(taken_at) <= {"offer", "_wake", "_sound_alarm", "set", "_wait"} | late


@every_runtime
@every_case
def test_an_interrupt_that_leaves_the_block_carries_every_record(runtime, call, state):
    def attempt(number):
        scene, returned = Scene(runtime, EARLIER[state]), []
        try:
            with scene.writer as writer:
                scene.fill()
                with at_line(number, interrupt) as reached:
                    CALLS[call](writer)
        except KeyboardInterrupt as error:
            returned = getattr(error, "undelivered_records", [])
        scene.gate.set()
        scene.check_no_thread_stays()
        assert returned == writer.snapshot()
        assert len(set(returned)) == len(returned)
        assert set(scene.earlier) <= {*scene.delivered, *returned}
        return reached

    for_each_line(attempt)


@every_case
def test_a_signal_handler_may_write_and_flush(call, state):
    def attempt(number):
        def handler():
            writer.write("nested", timeout=PATIENCE)
            writer.flush(timeout=PATIENCE)

        scene = Scene("threads", EARLIER[state])
        with scene.writer as writer:
            scene.fill()
            with at_line(number, handler) as reached:
                CALLS[call](writer)
            scene.gate.set()
        expected = scene.earlier + ["new"] * (call == "write") + ["nested"] * len(reached)
        assert sorted(scene.delivered, key=str) == sorted(expected, key=str)
        return reached

    for_each_line(attempt)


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
