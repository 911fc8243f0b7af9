"""AsyncSinkWriter on asyncio and trio. anyio only lets each test be written once."""

import asyncio
import contextvars
import subprocess
import sys

import anyio
import pytest
import trio
import trio.testing

from ratelimitly.sink import AsyncSinkWriter, RetryLater, SinkError, undelivered_records
from tests.core.flow.helpers import configuration

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def writer_for(send, on_undelivered=None, **changes):
    config = configuration(**{"retry_backoff_ms": 1} | changes)
    return AsyncSinkWriter(send, config, lambda _: 4, on_undelivered=on_undelivered)


async def write_all(writer, records):
    for record in records:
        await writer.write(record)


class Destination:
    def __init__(self, *, is_open=True):
        self.records, self.gate = [], anyio.Event()
        if is_open:
            self.gate.set()

    async def __call__(self, batch):
        await self.gate.wait()
        self.records += batch


async def test_sends_full_batches_and_drains_on_exit():
    destination = Destination()
    async with writer_for(destination, max_time_in_buffer_ms=10**6) as writer:
        await write_all(writer, range(23))
        await anyio.wait_all_tasks_blocked()
        assert (destination.records, writer.snapshot()) == (list(range(20)), [20, 21, 22])
        await writer.flush()
        assert writer.statistics().delivered == 23
        await writer.write(23)
    assert destination.records == list(range(24))
    await writer.flush()
    with pytest.raises(RuntimeError, match="closed"):
        await writer.write(24)


async def test_the_timer_sends_a_restored_partial_batch():
    arrived = anyio.Event()

    async def send(batch):
        arrived.set()

    async with writer_for(send, max_time_in_buffer_ms=10) as writer:
        await anyio.wait_all_tasks_blocked()
        writer.restore([1, 2])
        await arrived.wait()
        assert writer.snapshot() == []


async def test_write_waits_only_while_the_buffer_is_full():
    destination = Destination(is_open=False)
    async with writer_for(destination) as writer, anyio.create_task_group() as tasks:
        await write_all(writer, range(110))
        with anyio.move_on_after(0.01) as scope:
            await writer.write("cancelled")
        assert scope.cancelled_caught
        for record in range(110, 400):
            tasks.start_soon(writer.write, record)
        await anyio.wait_all_tasks_blocked()
        assert writer.snapshot() == list(range(110))
        destination.gate.set()
    assert sorted(destination.records) == list(range(400))


async def test_a_busy_producer_lets_other_tasks_run():
    destination = Destination()
    async with writer_for(destination, max_buffered_requests=10**6) as writer:
        await write_all(writer, range(500))
        assert len(destination.records) > 100


async def test_retries_keep_their_order():
    delivered, calls = [], 0

    async def send(batch):
        nonlocal calls
        calls += 1
        if calls % 3 == 0:
            raise RetryLater(retry_after=0.001)
        delivered.extend(batch[:6])
        return batch[6:]

    async with writer_for(send) as writer:
        await write_all(writer, range(60))
    assert delivered == list(range(60))


async def test_a_hung_send_is_cancelled_and_its_records_come_back():
    ended = []

    async def hang(batch):
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(batch)

    with pytest.raises(SinkError, match="request_timeout_ms") as caught:
        async with writer_for(hang, request_timeout_ms=20, max_attempts=2) as writer:
            await writer.write(1)
    assert (caught.value.undelivered_records, ended) == ([1], [[1], [1]])


async def test_a_fatal_error_reaches_a_waiting_writer_with_every_record():
    async def send(batch):
        await anyio.wait_all_tasks_blocked()
        raise KeyError("boom")

    with pytest.raises(SinkError, match="boom") as caught:
        async with writer_for(send) as writer:
            await write_all(writer, range(1000))
    assert isinstance(caught.value.__cause__, KeyError)
    assert caught.value.undelivered_records == list(range(110))


async def test_a_blocking_send_is_refused_clearly():
    with pytest.raises(SinkError, match="use SinkWriter"):
        async with writer_for(lambda batch: None) as writer:
            await writer.write(1)


async def test_the_bodys_exception_is_not_wrapped_and_carries_the_records():
    with pytest.raises(ZeroDivisionError) as caught:
        async with writer_for(Destination(is_open=False)) as writer:
            await write_all(writer, range(15))
            raise ZeroDivisionError
    assert undelivered_records(caught.value) == list(range(15))


async def test_an_error_inside_a_task_group_is_retried():
    delivered, errors = [], [ConnectionResetError()]

    async def post(batch):
        if errors:
            raise errors.pop()
        delivered.extend(batch)

    async def send(batch):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(post, batch)

    async with writer_for(send, retry_on=(OSError,)) as writer:
        await writer.write(1)
    assert (delivered, errors) == ([1], [])


async def test_it_needs_no_configuration():
    destination, records = Destination(), [{"id": 1}, 2, object()]
    async with AsyncSinkWriter(destination) as writer:
        await write_all(writer, records)
    assert destination.records == records


async def test_a_shielded_flush_still_delivers_after_cancellation():
    destination = Destination()
    with anyio.CancelScope() as scope:
        async with writer_for(destination) as writer:
            await writer.write(1)
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await writer.flush()
    assert destination.records == [1]


async def test_send_sees_the_context_of_the_block_not_of_a_writer():
    variable, seen = contextvars.ContextVar("variable"), []

    async def send(batch):
        seen.append(variable.get())

    variable.set("block")
    async with writer_for(send) as writer:
        variable.set("request")
        await write_all(writer, range(10))
    assert seen == ["block"]


async def test_it_must_be_entered_exactly_once():
    writer = writer_for(Destination())
    with pytest.raises(RuntimeError, match="not started"):
        await writer.write(1)
    async with writer:
        pass
    with pytest.raises(RuntimeError, match="only once"):
        await writer.__aenter__()


def test_timers_follow_trios_virtual_clock():
    times = []

    async def send(batch):
        times.append(trio.current_time())
        if len(times) == 1:
            raise RetryLater(retry_after=600)

    async def main():
        async with writer_for(send, max_time_in_buffer_ms=7000) as writer:
            await writer.write(1)
            await trio.sleep(3600)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert times == pytest.approx([7, 607], abs=0.01)


def test_an_interrupt_inside_send_is_not_wrapped_on_trio():
    async def send(batch):
        raise KeyboardInterrupt

    async def main():
        async with writer:
            await writer.write(1)

    writer = writer_for(send)
    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert writer.snapshot() == [1]


def test_a_send_that_is_always_cancelled_from_elsewhere_runs_out_of_attempts():
    async def send(batch):
        raise asyncio.CancelledError

    async def main():
        async with writer_for(send, max_attempts=2) as writer:
            await writer.write(1)

    with pytest.raises(SinkError, match=r"max_attempts.*CancelledError"):
        asyncio.run(main())


def test_a_shutdown_that_cancels_every_other_task_leaves_the_timer_running():
    calls = []

    async def send(batch):
        calls.append(batch)
        return batch if len(calls) == 1 else None

    async def main():
        async with asyncio.timeout(10), writer_for(send) as writer:
            await asyncio.sleep(0)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            await writer.write(1)

    asyncio.run(main())
    assert calls == [[1], [1]]


@pytest.mark.parametrize(
    ("runtime", "run"), [("asyncio", "asyncio.run(main())"), ("trio", "trio.run(main)")]
)
def test_needs_no_other_runtime(runtime, run):
    program = f"""
import sys, {runtime}
from ratelimitly.sink import AsyncSinkWriter
async def send(batch):
    print(batch)
async def main():
    async with AsyncSinkWriter(send) as writer:
        await writer.write("a")
{run}
print(sorted(sys.modules.keys() & {{"anyio", "asyncio", "gevent", "trio"}}))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == f"['a']\n['{runtime}']\n"
