"""SinkWriter on threads and on gevent."""

import io
import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gevent
import gevent.event
import gevent.pool
import pytest
import requests
import urllib3

from ratelimitly.sink import SinkError, SinkWriter, undelivered_records
from ratelimitly_core.flow import NoOpRateLimitingStrategy
from tests.core.flow.helpers import configuration


def in_threads(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        list(pool.map(function, items))


@pytest.fixture(params=["threads", "gevent"])
def runtime(request):
    if request.param == "threads":
        kit = SimpleNamespace(Event=threading.Event, sleep=time.sleep, each=in_threads)
    else:
        kit = SimpleNamespace(
            Event=gevent.event.Event, sleep=gevent.sleep, each=gevent.pool.Group().map
        )
    kit.gate = kit.Event()

    def writer(send, on_undelivered=None, **changes):
        config = configuration(**{"retry_backoff_ms": 1} | changes)
        return SinkWriter(
            send, config, lambda _: 4, on_undelivered=on_undelivered, runtime=request.param
        )

    def hang(batch):
        kit.gate.wait()

    kit.writer, kit.hang = writer, hang
    yield kit
    kit.gate.set()


def write_all(writer, records):
    for record in records:
        writer.write(record)


def test_flushes_and_drains_on_exit(runtime):
    delivered = []
    with runtime.writer(delivered.extend) as writer:
        write_all(writer, range(23))
        writer.flush()
        assert delivered == list(range(23))
        writer.write(23)
    assert delivered == list(range(24))
    with pytest.raises(RuntimeError, match="closed"):
        writer.write(24)


def test_the_timer_runs_while_nobody_calls(runtime):
    with runtime.writer(lambda batch: runtime.gate.set(), max_time_in_buffer_ms=10) as writer:
        runtime.sleep(0.01)
        writer.write(1)
        assert runtime.gate.wait(30)


def test_many_writers_and_requests_lose_and_repeat_nothing(runtime):
    delivered, sending, most = [], [], []

    def send(batch):
        sending.append(None)
        most.append(len(sending))
        runtime.sleep(0.001)
        sending.pop()
        delivered.extend(batch[:9])
        return batch[9:]

    options = {"max_attempts": 1000, "rate_limiting_strategy": NoOpRateLimitingStrategy()}
    with runtime.writer(send, max_in_flight_requests=4, **options) as writer:
        runtime.each(lambda first: write_all(writer, range(first, 1200, 8)), range(8))
    assert sorted(delivered) == list(range(1200))
    assert 1 < max(most) <= 4


def test_write_and_flush_time_out_and_the_writer_carries_on(runtime):
    with runtime.writer(runtime.hang) as writer:
        write_all(writer, range(110))
        with pytest.raises(TimeoutError, match="full"):
            writer.write("late", timeout=0.01)
        with pytest.raises(TimeoutError, match="undelivered"):
            writer.flush(timeout=0.01)
        with pytest.raises(ValueError, match="timeout"):
            writer.flush(timeout=-1)
        with pytest.raises(TypeError, match="timeout"):
            writer.flush(timeout="1")
        assert writer.snapshot() == list(range(110))
        runtime.gate.set()
    assert writer.statistics().delivered == 110


def test_a_timeout_of_zero_takes_the_room_that_a_ready_batch_is_about_to_leave(runtime):
    for _ in range(20):
        with runtime.writer(lambda batch: None, max_buffered_requests=11) as writer:
            writer.flush(timeout=0)
            writer.restore(range(11))
            writer.write(11, timeout=0)
        assert writer.statistics().delivered == 12


def test_writes_that_wait_are_served_in_order(runtime):
    delivered, called = [], []

    def send(batch):
        runtime.gate.wait()
        delivered.extend(batch)

    def write_in_turn(number):
        # There is no public sign that a call has joined the line.
        while len(writer._coordinator.inbox._writes) < number:
            runtime.sleep(0.001)
        called.append(number)
        runtime.gate.set() if number == 15 else writer.write(number)

    with runtime.writer(send) as writer:
        writer.restore([None] * 110)
        runtime.each(write_in_turn, range(15, -1, -1))
    assert delivered[110:] == called[:-1] == list(range(15))


def test_it_needs_no_configuration():
    delivered, records = [], [{"id": 1}, 2, object()]
    with SinkWriter(delivered.extend) as writer:
        write_all(writer, records)
    assert delivered == records


def test_a_huge_timeout_just_waits(runtime):
    with runtime.writer(lambda batch: runtime.sleep(0.02)) as writer:
        writer.write(1)
        writer.flush(timeout=1e300)
        assert writer.snapshot() == []


def test_a_hung_send_does_not_hold_up_the_exit(runtime):
    with (
        pytest.raises(SinkError, match="request_timeout_ms") as caught,
        runtime.writer(runtime.hang, request_timeout_ms=20, max_attempts=2) as writer,
    ):
        writer.write(1)
    assert caught.value.undelivered_records == [1]


@pytest.mark.parametrize("error", [KeyError("boom"), SystemExit("boom"), gevent.Timeout()])
def test_any_exception_from_send_is_reported_with_every_record(runtime, error):
    accepted = []

    def send(batch):
        raise error

    with pytest.raises(SinkError) as caught, runtime.writer(send) as writer:
        for record in range(1000):
            writer.write(record)
            accepted.append(record)
    assert caught.value.__cause__ is error
    assert caught.value.undelivered_records == accepted


def test_an_interrupt_carries_the_records(runtime):
    with pytest.raises(KeyboardInterrupt) as caught, runtime.writer(runtime.hang) as writer:
        write_all(writer, range(15))
        raise KeyboardInterrupt
    assert undelivered_records(caught.value) == list(range(15))


def test_the_callback_gets_what_keeps_failing_and_may_wait(runtime):
    taken = []

    def take(records, error):
        runtime.sleep(0.001)
        taken.extend(records)

    def send(batch):
        return [record for record in batch if record % 10 == 3]

    with runtime.writer(send, take, max_attempts=2, max_in_flight_requests=3) as writer:
        write_all(writer, range(50))
    assert sorted(taken) == [3, 13, 23, 33, 43]


def test_a_callback_that_writes_gets_an_error_not_a_deadlock(runtime):
    writer = runtime.writer(list, lambda records, error: writer.write(2), max_attempts=1)
    with pytest.raises(SinkError, match="own callbacks") as caught, writer:
        writer.write(1)
    assert caught.value.undelivered_records == [1]


@pytest.mark.parametrize("error", [SystemExit(1), gevent.Timeout()])
def test_any_exception_from_the_callback_stops_the_writer(runtime, error):
    def take(records, _):
        raise error

    with pytest.raises(SinkError) as caught, runtime.writer(list, take, max_attempts=1) as writer:
        writer.write(1)
        writer.flush(timeout=10)
    assert (caught.value.__cause__, caught.value.undelivered_records) == (error, [1])


def test_a_lazy_answer_is_worked_out_as_part_of_the_request(runtime):
    calls = []

    def send(batch):
        calls.append(batch)
        if len(calls) == 1:
            raise ConnectionResetError
        if len(calls) == 2:
            runtime.gate.wait(10)
        if len(calls) == 3:
            yield batch[1]

    with runtime.writer(send, retry_on=(OSError,), request_timeout_ms=300) as writer:
        writer.restore([1, 2])
    assert calls == [[1, 2], [1, 2], [1, 2], [2]]


def test_an_endless_answer_is_refused(runtime):
    with (
        pytest.raises(SinkError, match="more copies"),
        runtime.writer(itertools.cycle) as writer,
    ):
        writer.write(1)


def empty_503():
    response = requests.Response()
    response.status_code, response.raw = 503, io.BytesIO()
    return response


@pytest.mark.parametrize(
    "answer", [empty_503, lambda: urllib3.HTTPResponse(io.BytesIO(), status=503), bytearray]
)
def test_an_empty_response_is_not_taken_for_a_delivery(answer):
    with (
        pytest.raises(SinkError, match="raise_for_status") as caught,
        SinkWriter(lambda batch: answer()) as writer,
    ):
        writer.write(1)
    assert (caught.value.undelivered_records, writer.statistics().delivered) == ([1], 0)


def test_records_that_another_writers_error_cannot_carry_are_pointed_out(runtime, caplog):
    outer, inner = runtime.writer(runtime.hang), runtime.writer(lambda batch: 1 / 0)
    with pytest.raises(SinkError) as caught, outer, inner:
        outer.restore([1, 2])
        inner.write(3)
    assert (caught.value.undelivered_records, outer.snapshot()) == ([3], [1, 2])
    assert sorted(undelivered_records(caught.value)) == [1, 2, 3]
    (line,) = caplog.messages
    assert "undelivered_records(error) has 2 records" in line


def test_closing_releases_a_waiting_writer(runtime):
    writer, outcomes = runtime.writer(runtime.hang).__enter__(), []
    write_all(writer, range(110))

    def write_late():
        with pytest.raises(RuntimeError, match="closed"):
            writer.write("late")
        outcomes.append("refused")
        runtime.gate.set()

    def close():
        runtime.sleep(0.02)
        writer.__exit__(None, None, None)

    runtime.each(lambda call: call(), [write_late, close])
    assert (outcomes, writer.statistics().delivered) == (["refused"], 110)


def test_bad_arguments_are_refused_at_construction():
    async def send(batch): ...

    for arguments, message in [
        ({"send": send}, "AsyncSinkWriter"),
        ({"send": None}, "send must be callable"),
        ({"configuration": {}}, "configuration"),
        ({"quota": "100/second"}, "quota"),
        ({"runtime": "eventlet"}, "runtime"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            SinkWriter(**{"send": print, "configuration": configuration()} | arguments)
    with (
        pytest.raises(SinkError, match="AsyncSinkWriter"),
        SinkWriter(lambda batch: send(batch), configuration()) as writer,
    ):
        writer.write("a")


def test_threads_end_with_the_writer():
    before = set(threading.enumerate())
    with SinkWriter(lambda batch: None, configuration(max_in_flight_requests=4)) as writer:
        write_all(writer, "a" * 500)
        started = set(threading.enumerate()) - before
    assert started
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def test_stuck_threads_are_bounded(monkeypatch):
    monkeypatch.setattr("ratelimitly._runtimes.threads._MAX_STUCK_THREADS", 3)
    gate = threading.Event()
    config = configuration(request_timeout_ms=20, retry_backoff_ms=1, max_attempts=1000)
    with (
        pytest.raises(SinkError, match="3 calls of send") as caught,
        SinkWriter(lambda batch: gate.wait(), config) as writer,
    ):
        writer.write("a")
    gate.set()
    assert caught.value.undelivered_records == ["a"]


GEVENT_PROGRAM = """
import gevent, gevent.monkey
from ratelimitly.sink import AsyncSinkWriterConfiguration, SinkWriter

delivered, ticks = [], []
def send(batch):
    seen = len(ticks)
    while len(ticks) == seen:  # ends only if the hub runs while the writer waits
        gevent.sleep(0.001)
    delivered.extend(batch)
    assert isinstance(gevent.getcurrent(), gevent.Greenlet)
def tick():
    while True:
        ticks.append(gevent.sleep(0.001))
config = AsyncSinkWriterConfiguration(5, 99, 1, 6, 99, 9, request_timeout_ms=20_000, max_attempts=1)
writer = SinkWriter(send, config)
def main():
    with writer:
        for record in "abcdefghijklmnopqrstuvwxyz":
            writer.write(record)
gevent.spawn(tick)
{run}
print("".join(delivered))
"""


@pytest.mark.parametrize(
    "run", ["gevent.monkey.patch_all(); main()", "gevent.spawn(main).get()"], ids=["patched", "not"]
)
def test_gevent_is_detected_and_its_hub_never_blocks(run):
    program = GEVENT_PROGRAM.format(run=run)
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "abcdefghijklmnopqrstuvwxyz\n"


def test_missing_gevent_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "ratelimitly._runtimes.gevent", raising=False)
    monkeypatch.setitem(sys.modules, "gevent.pool", None)
    with pytest.raises(ImportError, match=r"ratelimitly-core\[gevent\]"):
        SinkWriter(print, configuration(), runtime="gevent").__enter__()
