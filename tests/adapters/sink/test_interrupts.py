"""Real signals, and threads that race a writer's end."""

import random
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from ratelimitly.sink import SinkError, SinkWriter, undelivered_records
from ratelimitly_core.flow import NoOpRateLimitingStrategy
from tests.core.flow.helpers import configuration

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs setitimer")


class Interrupt(BaseException):
    pass


@contextmanager
def handling(handler):
    """Yields a function that has `handler` run after some seconds."""
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    timer = signal.getitimer(signal.ITIMER_REAL)  # a test runner's own
    try:
        yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, previous)


@needs_timers
def test_interrupted_calls_leave_the_writer_working():
    def interrupt():
        raise Interrupt

    def keep_writing():  # a function, as CPython 3.14 can leave a loop's jump outside its `with`
        for record in records:
            writer.write(record)
            accepted.append(record)
            if record % 150 == 0:
                writer.flush()

    delivered, accepted, chance, records = [], [], random.Random(0), count(1)
    with (
        SinkWriter(delivered.extend, configuration(), lambda _: 1) as writer,
        handling(interrupt) as arm,
    ):
        for _ in range(200):
            with suppress(Interrupt):
                arm(chance.uniform(1e-5, 1e-3))
                keep_writing()
    assert delivered == sorted(set(delivered))
    assert set(accepted) <= set(delivered)


@needs_timers
def test_a_handler_may_write_and_flush_while_its_thread_waits_for_room():
    delivered, gate = [], threading.Event()

    def send(batch):
        gate.wait(30)
        delivered.extend(batch)

    def handler():
        gate.set()
        writer.write("nested", timeout=30)
        writer.flush(timeout=30)

    with SinkWriter(send, configuration(), lambda _: 1) as writer, handling(handler) as arm:
        writer.restore(range(110))
        arm(0.02)
        writer.write("waiting")
    assert Counter(delivered) == Counter([*range(110), "waiting", "nested"])


def test_an_interrupt_in_the_writers_own_greenlet_reaches_the_caller_with_the_records():
    class Interrupted(NoOpRateLimitingStrategy):
        def should_block(self, request, now_ms):
            raise KeyboardInterrupt

    config = configuration(rate_limiting_strategy=Interrupted())
    with (
        pytest.raises(KeyboardInterrupt) as caught,
        SinkWriter(list, config, runtime="gevent") as writer,
    ):
        writer.write("a")
    assert undelivered_records(caught.value) == ["a"]


@pytest.mark.parametrize("error", [None, KeyError()])
def test_a_write_that_races_the_end_is_either_refused_or_accounted_for(error):
    def attempt():
        arrived, accepted, started = [], [], threading.Semaphore(0)
        writer = SinkWriter(
            arrived.extend,
            configuration(max_buffered_requests=10**6),
            lambda _: 1,
            on_undelivered=lambda records, _: arrived.extend(records),
        ).__enter__()

        def produce(first):
            with suppress(SinkError, RuntimeError):
                for record in range(first, first + 300):
                    writer.write(record)
                    accepted.append(record)
                    started.release()

        threads = [threading.Thread(target=produce, args=[n * 1000]) for n in range(3)]
        for thread in threads:
            thread.start()
        started.acquire()
        writer.__exit__(None, error, None)
        for thread in threads:
            thread.join()
        assert (set(arrived), writer.snapshot()) == (set(accepted), [])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(10):
            attempt()
    finally:
        sys.setswitchinterval(interval)
