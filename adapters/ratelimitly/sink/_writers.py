"""The two public writers. They differ only in how they wait."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from ratelimitly_core.flow import AsyncSinkWriterConfiguration, SinkError, SinkStatistics

from .._client.runners import run, run_async
from .._runtimes.base import AsyncRuntime
from .._runtimes.detection import (
    AsyncChoice,
    SyncChoice,
    new_async_runtime,
    new_sync_runtime,
    require_choice,
)
from .._runtimes.threads import ThreadRuntime
from ._coordinator import Done
from ._methods import WriterMethods
from ._quota import Quota

T = TypeVar("T")

# Yielding to the loop costs many times what a write does, so most writes don't.
_WRITES_PER_YIELD = 100


class _Writer(Generic[T]):
    _methods: WriterMethods[T]

    def snapshot(self) -> list[T]:
        """Every record not yet delivered or handed back, those in flight included, in order.

        It also works after the writer has failed or closed.
        """
        return self._methods.snapshot()

    def restore(self, records: Iterable[T]) -> None:
        """Take on an earlier writer's snapshot. It never waits, and may overfill the buffer."""
        self._methods.restore(records)

    def statistics(self) -> SinkStatistics:
        """How many records are waiting, in flight, delivered, retried and handed back."""
        return self._methods.statistics()


class AsyncSinkWriter(_Writer[T]):
    """Batches records to `await send(batch)`, on asyncio or trio. Use it with `async with`.

    `send` returns the records to retry or `None`, or raises `RetryLater`. Any other exception
    that is not in the configuration's `retry_on` stops the writer. `size_of(record)` gives the
    bytes that count towards the size limits. For another loop, `runtime` is a function that makes
    an `AsyncRuntime` of your own.

    A clean exit delivers everything. Records that can't be delivered go to
    `on_undelivered(records, error)`, a plain or an async function. Without it they stay in
    `snapshot()`, and `undelivered_records(error)` finds them on the exception that leaves.

    An async `on_undelivered` is awaited even if the block was cancelled. If it still runs
    `request_timeout_ms` after closing, it is cancelled, and the records stay in the writer.

    One coordinator keeps the writer's books. It calls the strategy, and `==` on copies of records
    that `send` returned. `size_of`, and the iterable given to `restore`, run in the caller. `send`,
    any iterable that it returns, and an async `on_undelivered` run in tasks. A plain
    `on_undelivered`, listeners and log handlers run between the coordinator's steps, in order.
    `write` yields to the event loop when it waits, and at least every 100 records.

    If a signal handler's exception lands in the coordinator, the writer stops and hands back its
    records. Those that `on_undelivered` was getting at that moment also stay in `snapshot()`.
    """

    _runtime: AsyncRuntime

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[Iterable[T] | None]],
        configuration: AsyncSinkWriterConfiguration,
        size_of: Callable[[Any], int] = len,
        *,
        quota: Quota | None = None,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
        runtime: AsyncChoice = None,
    ) -> None:
        self._methods = WriterMethods(send, configuration, size_of, quota, on_undelivered)
        require_choice(runtime)
        self._choice = runtime
        self._hand_back_timeout = configuration.request_timeout_ms / 1000
        self._writes_until_yield = 0
        self._writes_per_yield = min(_WRITES_PER_YIELD, configuration.max_batch_size)

    async def __aenter__(self) -> Self:
        self._methods.check_unused()
        self._runtime = new_async_runtime(self._choice)
        self._jobs = self._runtime.running_jobs()
        await self._jobs.__aenter__()
        self._methods.open(self._runtime, self._run).start()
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
                await run_async(self._methods.flush(closing=True))
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            await self._close(error)

    async def _close(self, error: BaseException | None) -> None:
        cancellation: BaseException | None = None

        async def sleep(signal: object, seconds: float) -> None:
            """An async `on_undelivered` matters most when the block was cancelled."""
            nonlocal cancellation
            cancellation = await self._runtime.wait_shielded(signal, seconds) or cancellation

        try:
            try:
                await run_async(self._methods.close(error, self._hand_back_timeout, sleep))
            finally:
                await self._jobs.__aexit__(None, None, None)
            if cancellation is not None and not isinstance(error, type(cancellation)):
                raise cancellation
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._methods.leave_records_on(error)

    async def write(self, record: T) -> None:
        """Buffer a record, waiting while the buffer is full.

        A call that is cancelled has not taken its record, nor has one that raises `ValueError`
        for an oversized record, or `SinkError` once the writer has failed.
        """
        if self._writes_until_yield > 0:
            self._writes_until_yield -= 1
        else:
            await self._checkpoint()
        size = self._methods.measure(record)
        if not self._methods.write_now(record, size):
            await run_async(self._methods.write(record, size))

    async def flush(self) -> None:
        """Wait until every record written so far is delivered or handed back."""
        await self._checkpoint()
        await run_async(self._methods.flush())

    async def _checkpoint(self) -> None:
        if hasattr(self, "_runtime"):
            await self._runtime.checkpoint()
            self._writes_until_yield = self._writes_per_yield - 1

    @staticmethod
    async def _run(call: Callable[[], Any], done: Done) -> None:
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
    is entered in a `gevent.Greenlet`. `runtime` may also be a function that makes your own.

    A thread can't be stopped, so a `send` that has timed out runs on beside its retry, and its
    result is ignored. Threads that write at the same instant can each overfill the buffer by one
    record. In a forked child, `write`, `flush` and `restore` raise `RuntimeError`.

    Listeners and log handlers run in the background too, in order. `flush` and the end of the
    block wait up to a second for them. If they fall 10,000 calls behind, the oldest are dropped.

    A signal handler or a finalizer may call the writer, even during another call. A handler's
    exception, such as `KeyboardInterrupt`, reaches the caller and leaves the writer working. An
    interrupted `write` may have taken its record, so write it again only if a duplicate is better
    than a gap. On gevent the exception can also land in the coordinator, as on a loop.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Iterable[T] | None],
        configuration: AsyncSinkWriterConfiguration,
        size_of: Callable[[Any], int] = len,
        *,
        quota: Quota | None = None,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
        runtime: SyncChoice = None,
    ) -> None:
        self._methods = WriterMethods(send, configuration, size_of, quota, on_undelivered)
        if inspect.iscoroutinefunction(send):
            raise TypeError("send is async: use AsyncSinkWriter")
        if inspect.iscoroutinefunction(on_undelivered):
            raise TypeError("on_undelivered is async: use a plain function, or AsyncSinkWriter")
        if quota is not None and inspect.iscoroutinefunction(quota.client.check):
            raise TypeError("quota has an async client: use AsyncSinkWriter, or a blocking client")
        require_choice(runtime, "threads", "gevent")
        self._choice = runtime

    def __enter__(self) -> Self:
        self._methods.check_unused()
        self._runtime = new_sync_runtime(self._choice)
        coordinator = self._methods.open(self._runtime, self._run)
        try:
            coordinator.start()
        except BaseException as error:
            coordinator.close(error)
            raise
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._methods.is_forked():  # the records, and the threads, are the parent's
            if error is None and self.snapshot():
                self._methods.check_open()
            return
        try:
            if error is None:
                run(self._methods.flush(closing=True))
            run(self._methods.close(error))
        except BaseException as interruption:
            error = interruption
            run(self._methods.close(error))  # also if the first close was cut short
            raise
        finally:
            if not isinstance(self._runtime, ThreadRuntime):  # whose threads end by themselves
                self._runtime.close()
            self._methods.leave_records_on(error)

    def write(self, record: T, *, timeout: float | None = None) -> None:
        """Buffer a record, waiting up to `timeout` seconds while the buffer is full.

        A call that fails has not taken its record. The error is `ValueError` for an oversized
        record, `TimeoutError`, or `SinkError` once the writer has failed. An exception from a
        signal handler, such as `KeyboardInterrupt`, can also come just after the record was taken.
        """
        size = self._methods.measure(record)
        if timeout is not None or not self._methods.write_now(record, size):
            run(self._methods.write(record, size, timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until every record written so far is delivered or handed back.

        After `timeout` seconds it raises `TimeoutError`, and the writer carries on.
        """
        run(self._methods.flush(timeout))

    @staticmethod
    def _run(call: Callable[[], Any], done: Done) -> None:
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
            if isinstance(error, KeyboardInterrupt):  # gevent passes it on to the main greenlet
                raise
        else:
            done(result, None)
