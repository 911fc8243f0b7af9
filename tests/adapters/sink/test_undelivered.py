"""Undelivered records can be found, and a destination's values never stop the writer."""

import asyncio
import time
from contextlib import suppress
from email.utils import formatdate

import anyio
import pytest
import trio
import trio.testing

from ratelimitly import sink
from ratelimitly.sink import AsyncSinkWriter, RetryLater, SinkError, SinkWriter
from tests.core.flow.helpers import configuration

from .test_async_writer import anyio_backend, write_all, writer_for  # noqa: F401

pytestmark = pytest.mark.anyio


async def hang(batch):
    await anyio.sleep_forever()


async def refuse(batch):
    raise PermissionError


async def throw(error):
    raise error


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_records_survive_nested_nurseries(kind):
    async def main():
        async with trio.open_nursery(), writer_for(hang) as writer, trio.open_nursery() as inner:
            await write_all(writer, range(15))
            inner.start_soon(throw, kind())
            await trio.sleep_forever()

    with pytest.raises(BaseExceptionGroup) as caught:
        trio.run(main)
    assert caught.value.exceptions[0].exceptions[0].undelivered_records == list(range(15))
    assert sink.undelivered_records(caught.value) == list(range(15))


async def test_each_part_that_except_star_catches_has_the_records():
    caught = []
    try:
        async with writer_for(hang) as writer:
            await write_all(writer, [1, 1, 2])
            raise ExceptionGroup("both", [KeyError(), OSError()])
    except* KeyError as group:
        caught.append(group)
    except* OSError as group:
        caught.append(group)
    assert [group.exceptions[0].undelivered_records for group in caught] == [[1, 1, 2]] * 2
    assert [sink.undelivered_records(group) for group in caught] == [[1, 1, 2]] * 2


async def test_many_tasks_errors_give_the_records_once():
    errors = []
    with pytest.raises(ExceptionGroup) as caught:
        async with writer_for(refuse) as writer:
            await writer.write(1)
            for _ in range(3):
                with pytest.raises(SinkError) as failed:
                    await writer.flush()
                errors.append(failed.value)
            raise ExceptionGroup("tasks", errors)
    assert sink.undelivered_records(caught.value) == [1]


def test_several_writers_records_are_found_behind_a_timeout():
    async def main():
        async with writer_for(hang) as outer, asyncio.timeout(0.01), writer_for(hang) as inner:
            await outer.write("outer")
            await inner.write("inner")

    with pytest.raises(SinkError) as caught:
        asyncio.run(main())
    assert sorted(sink.undelivered_records(caught.value)) == ["inner", "outer"]


def test_other_exceptions():
    circular = KeyError()
    circular.__cause__ = circular
    assert sink.undelivered_records(circular) == []
    assert sink.undelivered_records(ExceptionGroup("", [SinkError("bare", [1])])) == [1]


class TestAsyncCallback:
    @pytest.mark.parametrize("wrap", [lambda take: take, lambda take: lambda *args: take(*args)])
    async def test_it_is_awaited_one_call_at_a_time(self, wrap):
        taken, running = [], []

        async def take(records, error):
            running.append(None)
            await anyio.sleep(0.001)
            assert len(running) == 1
            running.pop()
            taken.extend(records)

        async def send(batch):
            return [record for record in batch if record % 10 == 3]

        async with writer_for(send, wrap(take), max_attempts=1, max_in_flight_requests=3) as writer:
            await write_all(writer, range(50))
            await writer.flush()
            assert sorted(taken) == [3, 13, 23, 33, 43]

    async def test_it_finishes_although_the_block_is_cancelled(self):
        taken = []

        async def take(records, error):
            await anyio.sleep(0.01)
            taken.extend(records)

        with anyio.CancelScope() as scope:
            async with writer_for(hang, take) as writer:
                await write_all(writer, range(15))
                scope.cancel()
        assert (scope.cancelled_caught, taken, writer.snapshot()) == (True, list(range(15)), [])

    def test_a_cancellation_while_it_runs_is_not_swallowed(self):
        taken = []

        async def main():
            async def take(records, error):
                task.cancel()
                await asyncio.sleep(0.001)
                taken.extend(records)

            task = asyncio.current_task()
            with suppress(KeyError):
                async with writer_for(hang, take) as writer:
                    await writer.write(1)
                    raise KeyError

        with pytest.raises(asyncio.CancelledError):
            asyncio.run(main())
        assert taken == [1]

    async def test_one_that_hangs_cannot_keep_the_block_from_ending(self):
        async def take(records, error):
            await anyio.sleep_forever()

        with pytest.raises(KeyError) as caught:
            async with writer_for(hang, take, request_timeout_ms=20) as writer:
                await writer.write(1)
                raise KeyError
        assert caught.value.undelivered_records == [1]

    async def test_one_that_raises_leaves_the_records_on_the_error(self):
        async def take(records, error):
            await writer.write(2)

        with pytest.raises(SinkError, match="PermissionError") as caught:
            async with writer_for(refuse, take) as writer:
                await writer.write(1)
        assert caught.value.undelivered_records == [1]
        assert "own callbacks" in caught.value.__notes__[0]

    def test_the_blocking_writer_refuses_one(self):
        async def take(records, error): ...

        with pytest.raises(TypeError, match="plain function"):
            SinkWriter(list, configuration(), on_undelivered=take)
        config = configuration(max_attempts=1)
        with (
            pytest.raises(SinkError, match="plain function") as caught,
            SinkWriter(list, config, on_undelivered=lambda *args: take(*args)) as writer,
        ):
            writer.write("a")
        assert caught.value.undelivered_records == ["a"]


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        (lambda now: -0.3, 0),
        (lambda now: "600", 600),
        (lambda now: formatdate(now + 600, usegmt=True), 600),
        (lambda now: formatdate(now + 600, usegmt=True).encode(), 600),
        (lambda now: time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(now + 600)), 600),
        (lambda now: time.asctime(time.gmtime(now + 600)), 600),
        (lambda now: formatdate(now - 1, usegmt=True), 0),
        (lambda now: "Fri, 31 Dec 9999 23:59:59 GMT", 86_400),
        (lambda now: "Fri, 31 Dec 99999999999999999999 23:59:59 GMT", 0),
        (lambda now: "Mon, 32 Foo", 0),
        (lambda now: "", 0),
    ],
)
def test_retry_after_takes_whatever_the_header_held(header, seconds):
    times = []

    async def send(batch):
        times.append(trio.current_time())
        if len(times) == 1:
            raise RetryLater(retry_after=header(time.time()))

    async def main():
        async with AsyncSinkWriter(send, configuration()) as writer:
            await writer.write("a")

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert times == pytest.approx([0, seconds], abs=30)
