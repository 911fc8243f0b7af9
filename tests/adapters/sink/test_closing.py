"""However a writer ends, its records are delivered, handed back or raised."""

import asyncio
import subprocess
import sys

import anyio
import gevent
import pytest
import trio
import trio.testing

from ratelimitly.sink import AsyncSinkWriter, SinkError, SinkWriter, undelivered_records
from ratelimitly.testing import asyncio as virtual_asyncio

from .test_async_writer import anyio_backend, write_all, writer_for  # noqa: F401
from .test_sync_writer import runtime  # noqa: F401
from .test_waiting import SlowDestination


async def time_out_on_asyncio(block):
    try:
        async with asyncio.timeout(0.1):
            await block()
    except TimeoutError:
        return


async def cancel_a_task(block):
    task = asyncio.create_task(block())
    await asyncio.sleep(0.1)
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled() or task.result()


async def move_on(block):
    with trio.move_on_after(0.1):
        await block()


async def move_on_around_a_nursery(block):
    with trio.move_on_after(0.1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(block)


@pytest.fixture(params=[time_out_on_asyncio, cancel_a_task, move_on, move_on_around_a_nursery])
def cancel(request):
    """Runs a function in virtual time, and cancels it after 0.1 s."""
    if request.param in (time_out_on_asyncio, cancel_a_task):
        return lambda block: virtual_asyncio.run(request.param(block))
    clock = trio.testing.MockClock(autojump_threshold=0)
    return lambda block: trio.run(request.param, block, clock=clock)


@pytest.mark.parametrize("linger", [0, 99], ids=["while draining", "in the block"])
def test_a_cancelled_block_still_delivers(cancel, linger, caplog):
    destination, went_on = SlowDestination(), []

    async def block():
        async with AsyncSinkWriter(destination) as writer:
            await write_all(writer, range(1200))
            await anyio.sleep(linger)
        went_on.append(True)

    cancel(block)
    assert (destination.records, went_on, caplog.text) == (list(range(1200)), [], "")


@pytest.mark.parametrize("has_callback", [False, True])
def test_what_five_seconds_leave_is_raised_or_handed_back(cancel, has_callback):
    destination, taken, raised, seconds = SlowDestination(2), [], [], []
    callback = (lambda records, error: taken.extend(records)) if has_callback else None

    async def block():
        started = anyio.current_time()
        try:
            async with AsyncSinkWriter(destination, on_undelivered=callback) as writer:
                await write_all(writer, range(1200))
        finally:
            seconds.append(anyio.current_time() - started)

    try:
        cancel(block)
    except* SinkError as errors:
        raised = undelivered_records(errors)
    rest = list(range(1000, 1200))
    assert (taken, raised) == ((rest, []) if has_callback else ([], rest))
    assert (destination.records, seconds) == (list(range(1000)), [pytest.approx(5.1, abs=0.05)])


@pytest.mark.anyio
async def test_an_anyio_scope_delivers_and_raises_too():
    async def send(batch):
        await anyio.sleep(0.001 if batch[0] == 0 else 99)

    with pytest.raises(SinkError) as caught, anyio.CancelScope() as scope:
        async with writer_for(send, close_timeout_ms=300) as writer:
            writer.restore(range(15))
            scope.cancel()
    assert caught.value.undelivered_records == list(range(10, 15))


@pytest.mark.parametrize("turns", [0, 3], ids=["before send starts", "during send"])
def test_the_end_of_asyncio_run_cancels_every_task_and_loses_nothing(turns):
    destination, tasks = SlowDestination(0.01), []

    async def background():
        async with AsyncSinkWriter(destination) as writer:
            writer.restore(range(600))
            await asyncio.sleep(99)

    async def main():
        tasks.append(asyncio.create_task(background()))
        for _ in range(turns):
            await asyncio.sleep(0)

    asyncio.run(main())
    assert (destination.records, tasks[0].cancelled()) == (list(range(600)), True)


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt, SystemExit, gevent.GreenletExit])
def test_an_exception_in_a_blocking_block_still_delivers(runtime, kind):  # noqa: F811
    delivered = []
    with pytest.raises(kind), runtime.writer(delivered.extend, close_timeout_ms=30_000) as writer:
        writer.restore(range(15))
        raise kind
    assert delivered == list(range(15))


def test_a_silent_gevent_timeout_cannot_swallow_records():
    writer = SinkWriter(lambda batch: 1 / 0, runtime="gevent")
    with pytest.raises(SinkError, match="ZeroDivision") as caught:  # noqa: SIM117
        with gevent.Timeout(0.01, False), writer:
            writer.write(1)
            gevent.sleep(99)
    assert caught.value.undelivered_records == [1]


LEFT_OPEN = """
import atexit, os, time
from functools import partial
from ratelimitly.sink import AsyncSinkWriterConfiguration, SinkWriter

def leave_open(send, record, close_timeout_ms=30_000, **options):
    config = AsyncSinkWriterConfiguration(
        max_time_in_buffer_ms=99_000, close_timeout_ms=close_timeout_ms
    )
    writer = SinkWriter(send, config, **options).__enter__()
    writer.write(record)
    return writer

hang = lambda batch: time.sleep(99)
leave_open(print, "gevent", runtime="gevent")
leave_open(hang, "handed back", 10, on_undelivered=lambda records, error: print(records))
leave_open(hang, "raised", 10)
atexit.register(leave_open(print, "threads").write, "from an exit handler")
"""


def test_a_writer_that_is_still_open_at_exit_is_closed():
    done = subprocess.run([sys.executable, "-c", LEFT_OPEN], capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "['threads', 'from an exit handler']",
        "['handed back']",
        "['gevent']",
    ]
    assert "SinkError" in done.stderr
    assert "has 1 records" in done.stderr
