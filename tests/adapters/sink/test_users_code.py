"""Whatever the user's code does, and wherever it runs, the writer goes on."""

import logging
import os
import signal
import subprocess
import sys
import threading

import pytest

from ratelimitly import Limit, TimedOut
from ratelimitly.blocking import Client
from ratelimitly.sink import Quota, RetryLater, SinkWriter
from ratelimitly_core import flow
from tests.core.flow.helpers import RecordedMetrics, configuration

from . import test_async_writer
from .test_async_writer import anyio_backend  # noqa: F401
from .test_sync_writer import runtime, write_all  # noqa: F401

PATIENCE = 10


def ends(function):
    """Whether another thread gets through `function`. A deadlock leaves a daemon behind."""
    ended = []
    thread = threading.Thread(target=lambda: ended.append(function()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return bool(ended)


def test_a_log_handler_may_write_while_the_quota_is_silent():
    delivered, is_logging, is_emitting = [], threading.Event(), threading.Event()

    class SilentClient(Client):
        def check(self, limit):
            is_emitting.wait(PATIENCE)
            raise TimedOut

    class Handler(logging.Handler):
        def filter(self, record):  # runs before the handler's lock is taken
            if record.name == "ratelimitly":
                is_logging.set()
            return True

        def emit(self, record):
            is_emitting.set()
            is_logging.wait(PATIENCE)  # the writer's own line now waits for this handler
            write_all(writer, [record.getMessage()[:17]] * 150)  # more than the buffer holds

    def application():
        with writer:
            writer.restore(["first"] * 10)
            handler.handle(logging.makeLogRecord({"name": "application", "msg": "hello"}))
            writer.flush()

    quota = Quota(SilentClient("memory://"), Limit("sink", "1000/second"), on_no_decision="send")
    writer = SinkWriter(delivered.extend, configuration(), quota=quota)
    handler, logger = Handler(), logging.getLogger("ratelimitly")
    logger.addHandler(handler)
    try:
        assert ends(application)
    finally:
        logger.removeHandler(handler)
        handler.createLock()  # or a deadlock would also hang logging's shutdown
    assert (delivered.count("hello"), "no quota decision" in delivered) == (150, True)


@pytest.mark.parametrize("where", ["size_of", "on_undelivered", "answer", "listener", "restore"])
def test_other_threads_go_on_while_the_users_code_runs(where):
    outcomes, sent = [], []

    def meanwhile(here):
        if here == where and not outcomes:
            outcomes.append(None)
            outcomes.append(ends(lambda: (writer.write("other"), writer.statistics())))
            finished.set()

    def lazily(here, records):
        meanwhile(here)
        yield from records

    def send(batch):
        sent.extend(batch)
        if len(sent) == len(batch):
            raise RetryLater(lazily("answer", batch[:1]))

    finished = threading.Event()
    breaker = flow.CircuitBreakerRateLimitingStrategy(
        1, 1, 1, on_transition=lambda *_: meanwhile("listener")
    )
    with SinkWriter(
        send,
        configuration(max_attempts=1, rate_limiting_strategy=breaker),
        lambda _: meanwhile("size_of") or 1,
        on_undelivered=lambda *_: meanwhile("on_undelivered"),
    ) as writer:
        writer.restore(lazily("restore", range(10)))
        assert finished.wait(2 * PATIENCE)
    assert (outcomes, sent.count("other")) == ([None, True], 1)


class BrokenMetrics(RecordedMetrics):
    def increment(self, name):
        raise ZeroDivisionError


def failing_listeners(moves):
    def on_transition(old, new, at_ms):
        moves.append(new.value)
        raise KeyError

    breaker = flow.CircuitBreakerRateLimitingStrategy(1, 1, 1, on_transition=on_transition)
    window = flow.CongestionControlRateLimitingStrategy(1, 10, flow.AIMDScalingStrategy(10))
    tiers = flow.MultiTierRateLimitingStrategy(breaker, window)
    return flow.MetricsEnabledRateLimitingStrategy(tiers, BrokenMetrics())


def fails_once(batches):
    return lambda batch: batches.append(batch) or (batch if len(batches) == 1 else None)


def check_listeners_changed_nothing(writer, moves, caplog):
    assert (writer.statistics().delivered, moves) == (20, ["open", "half_open", "closed"])
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert {record.exc_info[0] for record in errors} == {KeyError, ZeroDivisionError}
    assert "a circuit breaker went from closed to open" in caplog.messages


def test_a_listeners_exception_is_logged_and_changes_nothing(runtime, caplog):  # noqa: F811
    moves = []
    with runtime.writer(fails_once([]), rate_limiting_strategy=failing_listeners(moves)) as writer:
        write_all(writer, range(20))
    check_listeners_changed_nothing(writer, moves, caplog)


@pytest.mark.anyio
async def test_nor_does_it_in_the_async_writer(caplog):
    moves, answer = [], fails_once([])

    async def send(batch):
        return answer(batch)

    strategy = failing_listeners(moves)
    async with test_async_writer.writer_for(send, rate_limiting_strategy=strategy) as writer:
        await test_async_writer.write_all(writer, range(20))
    check_listeners_changed_nothing(writer, moves, caplog)


def test_a_flush_waits_for_listeners_but_not_for_ever(runtime, monkeypatch):  # noqa: F811
    class SlowMetrics(RecordedMetrics):
        def observe(self, name, value):
            runtime.gate.wait() if self.histograms else runtime.sleep(0.01)
            super().observe(name, value)

    metrics = SlowMetrics()
    strategy = flow.MetricsEnabledRateLimitingStrategy(flow.NoOpRateLimitingStrategy(), metrics)
    with runtime.writer(lambda batch: None, rate_limiting_strategy=strategy) as writer:
        for wait_ms in (30_000, 10):
            monkeypatch.setattr("ratelimitly.sink._base._PATIENCE_MS", wait_ms)
            writer.write(1)
            writer.flush()
            assert len(metrics.histograms["request_latency"]) == 1
    assert writer.statistics().delivered == 2


def test_code_inside_the_bookkeeping_may_write_and_read_but_not_flush(runtime):  # noqa: F811
    """A strategy stands in for a finalizer, which can run at the same place."""
    delivered, seen = [], []

    class Meddling(flow.NoOpRateLimitingStrategy):
        def register_in_flight_request(self, request, now_ms):
            super().register_in_flight_request(request, now_ms)
            if not seen:
                write_all(writer, ["nested"] * 200)
                seen.append(writer.statistics().buffered)
                with pytest.raises(RuntimeError, match="own callbacks"):
                    writer.flush()

    with runtime.writer(delivered.extend, rate_limiting_strategy=Meddling()) as writer:
        writer.write("first")
        writer.flush()
    assert (delivered, seen) == (["first"] + ["nested"] * 200, [201])


def test_an_exit_from_a_strategy_stops_the_writer_and_loses_nothing(runtime):  # noqa: F811
    class Unusual(BaseException): ...

    class Exiting(flow.NoOpRateLimitingStrategy):
        def should_block(self, request, now_ms):
            raise Unusual

    with (
        pytest.raises(flow.SinkError, match="Unusual") as caught,
        runtime.writer(list, rate_limiting_strategy=Exiting()) as writer,
    ):
        writer.write(1)
    assert caught.value.undelivered_records == [1]


FORKING_PROGRAM = """
import os, signal
from ratelimitly.sink import AsyncSinkWriterConfiguration, SinkWriter

def attempt(call):
    try:
        call()
    except RuntimeError as error:
        print(error, flush=True)

config = AsyncSinkWriterConfiguration(5, 99, 1, 9, 60_000, 9)
with SinkWriter(print, config, on_undelivered=print) as writer:
    writer.write("parent")
    if not os.fork():
        signal.alarm(10)
        attempt(lambda: writer.write("child"))
        attempt(lambda: writer.restore(["child"]))
        attempt(writer.flush)
        attempt(lambda: writer.__exit__(None, None, None))
        writer.__exit__(SystemExit, SystemExit(), None)
        os._exit(0)
    print(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork") or not hasattr(signal, "alarm"), reason="needs fork")
def test_a_forked_child_is_told_why_it_cannot_use_the_writer():
    output = subprocess.check_output([sys.executable, "-c", FORKING_PROGRAM], text=True)
    *errors, status, batch = output.splitlines()
    assert (len(errors), status, batch) == (4, "0", "['parent']")
    assert all("fork" in error and "each process" in error for error in errors)
