"""Crowds of tasks that wait for room or for a flush, in virtual time."""

import asyncio

import anyio
import pytest
import trio
import trio.testing

from ratelimitly.sink import SinkError
from ratelimitly.testing import asyncio as virtual_asyncio
from ratelimitly_core.flow import SinkWriterMachine
from tests.core.flow.helpers import FourMethods

from .test_async_writer import writer_for


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    if request.param == "asyncio":
        return lambda main: virtual_asyncio.run(main())
    return lambda main: trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


class SlowDestination:
    def __init__(self, seconds=1):
        self.records, self.seconds = [], seconds

    async def __call__(self, batch):
        await anyio.sleep(self.seconds)
        self.records += batch


def test_records_arrive_in_the_order_of_the_calls(run):
    destination, called = SlowDestination(), []

    async def produce(writer, task):
        for number in range(3):
            called.append((task, number))
            await writer.write((task, number))

    async def main():
        async with writer_for(destination) as writer, anyio.create_task_group() as tasks:
            for task in range(300):
                tasks.start_soon(produce, writer, task)

    run(main)
    assert destination.records == called


def test_the_work_for_flushes_is_linear(run, monkeypatch):
    looks, is_flushed, count = [], SinkWriterMachine.is_flushed, 500
    monkeypatch.setattr(
        SinkWriterMachine, "is_flushed", lambda *args: looks.append(None) or is_flushed(*args)
    )
    destination = SlowDestination()

    async def produce(writer, record):
        await writer.write(record)
        await writer.flush()
        assert record in destination.records

    async def main():
        async with writer_for(destination) as writer, anyio.create_task_group() as tasks:
            for record in range(count):
                tasks.start_soon(produce, writer, record)

    run(main)
    assert count <= len(looks) < 10 * count


def test_a_strategy_that_admits_nothing_is_named_in_the_log_once(run, caplog):
    class Shut(FourMethods):
        def should_block(self, request, now_ms):
            return True

    async def main():
        async with writer_for(SlowDestination(), rate_limiting_strategy=Shut()) as writer:
            await writer.write(1)
            with anyio.fail_after(12):
                await writer.flush()

    with pytest.raises(TimeoutError):
        run(main)
    (line,) = [each for each in caplog.records if "Shut has blocked" in each.message]
    assert (line.levelname, "have should_block admit one" in line.message) == ("WARNING", True)


def test_a_write_that_is_cancelled_as_its_turn_comes_has_not_taken_its_record():
    delivered, writes = [], {}

    async def send(batch):
        await asyncio.sleep(1)
        delivered.extend(batch)
        if len(delivered) == 10:
            writes["before"].cancel()
            asyncio.get_running_loop().call_soon(writes["after"].cancel)

    async def main():
        async with writer_for(send) as writer:
            writer.restore(range(110))
            for name in ("before", "after", "kept"):
                writes[name] = asyncio.create_task(writer.write(name))
            await asyncio.wait(writes.values())

    virtual_asyncio.run(main())
    assert [task.cancelled() for task in writes.values()] == [True, True, False]
    assert delivered == [*range(110), "kept"]


def test_a_failure_reaches_every_waiter_without_a_copy_of_the_records_for_each(run):
    errors = []

    async def send(batch):
        await anyio.sleep(1)
        raise KeyError

    async def fail(call, *arguments):
        with pytest.raises(SinkError) as caught:
            await call(*arguments)
        errors.append(caught.value)

    async def main():
        async with writer_for(send) as writer, anyio.create_task_group() as tasks:
            writer.restore(range(110))
            for _ in range(20):
                tasks.start_soon(fail, writer.write, "late")
                tasks.start_soon(fail, writer.flush)

    with pytest.raises(SinkError) as caught:
        run(main)
    assert (len(errors), caught.value.undelivered_records) == (40, list(range(110)))
    assert all(each.undelivered_records is errors[0].undelivered_records for each in errors)
