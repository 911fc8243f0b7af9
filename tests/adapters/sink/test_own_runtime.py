"""A user's own runtime serves a writer, through the public interface alone."""

import asyncio
import math
import threading
from contextlib import asynccontextmanager, suppress

import pytest

from ratelimitly.embedding import AsyncRuntime, SyncRuntime
from ratelimitly.sink import AsyncSinkWriter, SinkError, SinkWriter
from tests.core.flow.helpers import configuration

CONFIG = configuration(retry_backoff_ms=1, max_buffered_requests=11, max_time_in_buffer_ms=1)


def unused(*arguments):
    raise AssertionError("a writer has no use for this")


class Threads(SyncRuntime):
    watch = unwatch = set_timer = call_soon = unused
    new_signal = threading.Event

    def __init__(self):
        self.closed = threading.Event()

    def wait(self, signal, seconds):
        signal.wait(seconds)

    def spawn(self, job):
        threading.Thread(target=job, daemon=True).start()
        return lambda: None

    def close(self):
        self.closed.set()


class Loop(AsyncRuntime):
    watch = unwatch = call_soon = unused
    new_signal = asyncio.Event
    timer = None

    def set_timer(self, at_ms, on_due):
        if self.timer is not None:
            self.timer.cancel()
        delay = (at_ms - self.now_ms()) / 1000
        self.timer = (
            asyncio.get_running_loop().call_later(delay, on_due) if at_ms < math.inf else None
        )

    async def wait(self, signal, seconds):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await signal.wait()


class LoopWithJobs(Loop):
    def spawn(self, job):
        return self.tasks.create_task(job()).cancel

    @asynccontextmanager
    async def running_jobs(self):
        async with asyncio.TaskGroup() as self.tasks:
            yield


def accept_seven(delivered, batch):
    delivered.extend(batch[:7])
    return batch[7:]


def test_a_sync_runtime_batches_waits_retries_and_is_closed():
    delivered, runtime = [], Threads()
    with SinkWriter(
        lambda batch: accept_seven(delivered, batch), CONFIG, int, runtime=lambda: runtime
    ) as writer:
        for record in range(30):
            writer.write(record)
        writer.flush()
        assert (delivered, writer.snapshot()) == (list(range(30)), [])
    assert runtime.closed.wait(30)


def test_an_async_runtime_batches_waits_retries_and_is_left_with_no_timer():
    delivered, runtime = [], LoopWithJobs()

    async def send(batch):
        return accept_seven(delivered, batch)

    async def main():
        async with AsyncSinkWriter(send, CONFIG, int, runtime=lambda: runtime) as writer:
            for record in range(30):
                await writer.write(record)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    assert (delivered, runtime.timer) == (list(range(30)), None)


def test_an_async_runtime_cancels_a_hung_send():
    async def main():
        config = configuration(request_timeout_ms=10, max_attempts=1)
        async with AsyncSinkWriter(
            lambda batch: asyncio.sleep(999), config, runtime=LoopWithJobs
        ) as writer:
            await writer.write("a")

    with pytest.raises(SinkError, match="request_timeout_ms") as caught:
        asyncio.run(main())
    assert caught.value.undelivered_records == ["a"]


def test_a_runtime_without_spawn_is_refused_on_entry():
    with pytest.raises(NotImplementedError, match=r"give Loop a spawn"):
        asyncio.run(AsyncSinkWriter(asyncio.sleep, runtime=Loop).__aenter__())
