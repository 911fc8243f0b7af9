"""The two public writers. They differ only in how they wait."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from functools import partial
from types import TracebackType
from typing import Any, Generic, Literal, Self, TypeVar

from ratelimitly_core.flow import AsyncSinkWriterConfiguration, SinkError, SinkStatistics

from ._driver import Driver, Runtime, Waits
from ._quota import Quota

T = TypeVar("T")
_Done = Callable[[Any, BaseException | None], None]

# Yielding to the loop costs many times what a write does, so most writes don't.
_WRITES_PER_YIELD = 100


class _Writer(Generic[T]):
    _driver: Driver[T]
    _runtime: Runtime

    def snapshot(self) -> list[T]:
        """Every record not yet delivered or handed back, those in flight included, in order.

        It also works after the writer has failed or closed.
        """
        return self._driver.snapshot()

    def restore(self, records: Iterable[T]) -> None:
        """Take on an earlier writer's snapshot. It never waits, and may overfill the buffer."""
        self._driver.restore(records)

    def statistics(self) -> SinkStatistics:
        """How many records are waiting, in flight, delivered, retried and handed back."""
        return self._driver.statistics()


class AsyncSinkWriter(_Writer[T]):
    """Batches records to `await send(batch)`, on asyncio or trio. Use it with `async with`.

    `send` returns the records to retry or `None`, or raises `RetryLater`. Any other exception
    that is not in the configuration's `retry_on` stops the writer. `size_of(record)` gives the
    bytes that count towards the size limits.

    A clean exit delivers everything. Records that can't be delivered go to
    `on_undelivered(records, error)`, a plain function. Without it they stay in `snapshot()`, and
    are the `undelivered_records` of the exception that leaves the block.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[Iterable[T] | None]],
        configuration: AsyncSinkWriterConfiguration,
        size_of: Callable[[Any], int] = len,
        *,
        quota: Quota | None = None,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
    ) -> None:
        self._driver = Driver(send, configuration, size_of, quota, on_undelivered)
        self._writes_until_yield = 0
        self._writes_per_yield = min(_WRITES_PER_YIELD, configuration.max_batch_size)

    async def __aenter__(self) -> Self:
        self._driver.check_unused()
        trio = sys.modules.get("trio")
        if trio is not None and trio.lowlevel.in_trio_task():
            from ._trio import TrioRuntime

            self._runtime = await TrioRuntime.start()
            self._driver.open(self._runtime, self._run)
            self._runtime.spawn(partial(self._wait, self._driver.keep_time()))
        else:
            from ._asyncio import AsyncioRuntime

            self._runtime = runtime = AsyncioRuntime()
            self._driver.open(runtime, self._run)
            runtime.keep_time(self._driver.keep_time())
        self._writes_until_yield = self._writes_per_yield
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                await self._wait(self._driver.flush(closing=True))
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            try:
                self._driver.close(error)
            finally:
                await self._runtime.close()

    async def write(self, record: T) -> None:
        """Buffer a record, waiting while the buffer is full.

        A call that raises or is cancelled has not taken its record. The error is `ValueError`
        for an oversized record, and `SinkError` once the writer has failed.
        """
        if self._writes_until_yield > 0 and self._driver.write_now(record):
            self._writes_until_yield -= 1
            return
        await self._checkpoint()
        await self._wait(self._driver.write(record))

    async def flush(self) -> None:
        """Wait until every record written so far is delivered or handed back."""
        await self._checkpoint()
        await self._wait(self._driver.flush())

    async def _checkpoint(self) -> None:
        if hasattr(self, "_runtime"):
            await self._runtime.wait(None, 0)
            self._writes_until_yield = self._writes_per_yield - 1

    async def _wait(self, waits: Waits) -> None:
        with closing(waits):
            for event, timeout in waits:
                await self._runtime.wait(event, timeout)

    @staticmethod
    async def _run(call: Callable[[], Any], done: _Done) -> None:
        try:
            awaitable = call()
            if not inspect.isawaitable(awaitable):
                raise TypeError(
                    "AsyncSinkWriter needs an async send and an async quota client: "
                    "use SinkWriter with blocking ones"
                )
            result = await awaitable
        except BaseException as error:
            done(None, error)
            if not isinstance(error, Exception):
                raise
        else:
            done(result, None)


class SinkWriter(_Writer[T]):
    """`AsyncSinkWriter` for blocking code. Use it with `with`; any thread may write.

    `send` and `on_undelivered` run in background threads, or in greenlets with
    `runtime="gevent"`. That is the default if gevent has patched `threading`, or if the block
    is entered in a `gevent.Greenlet`.

    A thread can't be stopped, so a `send` that has timed out runs on beside its retry.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Iterable[T] | None],
        configuration: AsyncSinkWriterConfiguration,
        size_of: Callable[[Any], int] = len,
        *,
        quota: Quota | None = None,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
        runtime: Literal["threads", "gevent"] | None = None,
    ) -> None:
        self._driver = Driver(send, configuration, size_of, quota, on_undelivered)
        if inspect.iscoroutinefunction(send):
            raise TypeError("send is async: use AsyncSinkWriter")
        if quota is not None and inspect.iscoroutinefunction(quota.client.check):
            raise TypeError("quota has an async client: use AsyncSinkWriter, or a blocking client")
        if runtime not in (None, "threads", "gevent"):
            raise ValueError(f"runtime must be 'threads', 'gevent' or None, not {runtime!r}")
        self._runtime_name = runtime

    def __enter__(self) -> Self:
        self._driver.check_unused()
        if self._runtime_name == "gevent" or (self._runtime_name is None and _gevent_is_in_use()):
            from ._gevent import GeventRuntime

            self._runtime = GeventRuntime()
        else:
            from ._threads import ThreadRuntime

            self._runtime = ThreadRuntime()
        self._driver.open(self._runtime, self._run)
        self._runtime.spawn(partial(self._wait, self._driver.keep_time()))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self._wait(self._driver.flush(closing=True))
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            try:
                self._driver.close(error)
            finally:
                self._runtime.close()

    def write(self, record: T, *, timeout: float | None = None) -> None:
        """Buffer a record, waiting up to `timeout` seconds while the buffer is full.

        A call that raises has not taken its record. The error is `ValueError` for an oversized
        record, `TimeoutError`, or `SinkError` once the writer has failed.
        """
        if timeout is not None or not self._driver.write_now(record):
            self._wait(self._driver.write(record, timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until every record written so far is delivered or handed back.

        After `timeout` seconds it raises `TimeoutError`, and the writer carries on.
        """
        self._wait(self._driver.flush(timeout))

    def _wait(self, waits: Waits) -> None:
        with closing(waits):
            for event, timeout in waits:
                self._runtime.wait(event, timeout)

    @staticmethod
    def _run(call: Callable[[], Any], done: _Done) -> None:
        try:
            result = call()
            if inspect.iscoroutine(result):
                result.close()
                raise TypeError(
                    "SinkWriter needs a blocking send and a blocking quota client: "
                    "use AsyncSinkWriter with async ones"
                )
        except BaseException as error:  # SystemExit and gevent.Timeout, too, would go unseen here
            done(None, error)
        else:
            done(result, None)


def _gevent_is_in_use() -> bool:
    monkey, gevent = sys.modules.get("gevent.monkey"), sys.modules.get("gevent")
    if monkey is not None and monkey.is_module_patched("threading"):
        return True
    return gevent is not None and isinstance(gevent.getcurrent(), gevent.Greenlet)
