"""The two public writers. They differ only in how they wait."""

import atexit
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from ratelimitly_core.flow import AsyncSinkWriterConfiguration, SinkError

from .._client.asynchronous import AsyncClient
from .._client.runners import run, run_async
from .._runtimes.detection import (
    AsyncChoice,
    SyncChoice,
    new_async_runtime,
    new_sync_runtime,
    require_choice,
)
from ._base import BaseWriter
from ._quota import Quota

T = TypeVar("T")

# Yielding to the loop costs many times what a write does, so most writes don't.
_WRITES_PER_YIELD = 100

# The blocking writers that are open, oldest first, each with the process that entered it.
_open_writers: "dict[SinkWriter[Any], int]" = {}


class _ProgramExit(BaseException):
    """Stands for the exception that closes a writer which the program has left open."""


class AsyncSinkWriter(BaseWriter[T]):
    """Batches records to `await send(batch)`, on asyncio or trio. Use it with `async with`.

    The end of the block delivers everything. After an exception or a cancellation, it delivers
    for `close_timeout_ms`, shielded. What remains goes to `on_undelivered`, or else stays in
    `snapshot()` and goes on the exception. A cancellation can't carry it: `SinkError` is raised.

    Args:
        send: Gets a list, and returns the records to retry or `None`, or raises `RetryLater`.
            Any other exception that is not in the configuration's `retry_on` stops the writer.
        configuration: Without one, every setting has its default.
        size_of: Gives a record's size, if the configuration limits bytes. The default, `len`,
            takes only bytes and text, and counts text in characters.
        quota: A limit to share with other writers.
        on_undelivered: A plain or an async function, called as `on_undelivered(records, error)`,
            one call at a time. If it raises, or still runs `request_timeout_ms` after the writer
            has closed, the records stay in the writer.
        runtime: For another loop, a function that makes an `AsyncRuntime` with a `spawn`.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[Iterable[T] | None]],
        configuration: AsyncSinkWriterConfiguration | None = None,
        size_of: Callable[[Any], int] = len,
        *,
        quota: Quota | None = None,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
        runtime: AsyncChoice = None,
    ) -> None:
        super().__init__(send, configuration, size_of, quota, on_undelivered)
        if quota is not None and not isinstance(quota.client, AsyncClient):
            raise TypeError("quota has a blocking client: use SinkWriter, or an async client")
        require_choice(runtime)
        self._choice = runtime
        self._writes_per_yield = min(_WRITES_PER_YIELD, self._config.max_batch_size)
        self._writes = 0

    async def __aenter__(self) -> Self:
        self._open(new_async_runtime(self._choice))
        self._jobs = self._runtime.running_jobs()
        await self._jobs.__aenter__()
        self._start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await run_async(self._drain())
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            await self._finish(error)

    async def _finish(self, error: BaseException | None) -> None:
        config = self._config
        cancellation: BaseException | None = None

        async def sleep(signal: object, seconds: float) -> None:
            nonlocal cancellation
            cancellation = await self._runtime.wait_shielded(signal, seconds) or cancellation

        try:
            try:
                await run_async(self._drain(config.close_timeout_ms / 1000, sleep))
            finally:
                try:
                    await run_async(self._close(error, config.request_timeout_ms / 1000, sleep))
                finally:
                    await self._jobs.__aexit__(None, None, None)
                    self._runtime.close()
            if cancellation is not None and not isinstance(error, type(cancellation)):
                raise cancellation
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._leave_records_on(error)

    async def write(self, record: T) -> None:
        """Buffer a record, waiting in line while the buffer is full.

        A call that fails or is cancelled has not taken its record. It yields to the event loop
        when it waits, and at least every 100 records.

        Raises:
            ValueError: The record is too large.
            SinkError: The writer has stopped.
        """
        size = self._machine.measure(record)
        self._writes += 1
        must_yield = self._writes % self._writes_per_yield == 0
        if must_yield or not self._write_now(record, size):
            await run_async(self._write(record, size))

    async def flush(self) -> None:
        """Wait until every record written so far is delivered or handed back."""
        await run_async(self._flush())


class SinkWriter(BaseWriter[T]):
    """`AsyncSinkWriter` for blocking code. Use it with `with`; any thread may write.

    `send`, `on_undelivered` and listeners run in background threads, or greenlets. Those don't
    survive a fork, so in a child `write`, `flush` and `restore` raise `RuntimeError`. A writer
    that is still open when the program exits is closed as if by an exception.

    `flush` and the end of the block wait up to a second for listeners and log handlers. If those
    fall 10,000 calls behind, the oldest calls are dropped.

    A signal handler or a finalizer may call the writer. A handler's exception reaches the caller
    and leaves the writer working. On gevent it can land in the writer's own greenlet instead,
    which stops the writer.

    The arguments are those of `AsyncSinkWriter`, with plain functions. `runtime` is "threads",
    "gevent", or a function that makes a `SyncRuntime` with a `spawn`. The default is gevent if it
    has patched `threading`, or if the block is entered in a `gevent.Greenlet`.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Iterable[T] | None],
        configuration: AsyncSinkWriterConfiguration | None = None,
        size_of: Callable[[Any], int] = len,
        *,
        quota: Quota | None = None,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
        runtime: SyncChoice = None,
    ) -> None:
        super().__init__(send, configuration, size_of, quota, on_undelivered)
        if inspect.iscoroutinefunction(send):
            raise TypeError("send is async: use AsyncSinkWriter")
        if inspect.iscoroutinefunction(on_undelivered):
            raise TypeError("on_undelivered is async: use a plain function, or AsyncSinkWriter")
        if quota is not None and isinstance(quota.client, AsyncClient):
            raise TypeError("quota has an async client: use AsyncSinkWriter, or a blocking client")
        require_choice(runtime, "threads", "gevent")
        self._choice = runtime

    def __enter__(self) -> Self:
        self._open(new_sync_runtime(self._choice))
        self._start()
        _open_writers[self] = os.getpid()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_forked():  # the records, and the threads, are the parent's
            if error is None and self.snapshot():
                self._check_open()
            return
        try:
            if error is None:
                run(self._drain())
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        _open_writers.pop(self, None)
        try:
            try:
                run(self._drain(self._config.close_timeout_ms / 1000))
            finally:
                run(self._close(error))
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._leave_records_on(error)

    def write(self, record: T, *, timeout: float | None = None) -> None:
        """Buffer a record, waiting in line while the buffer is full.

        A call that fails has not taken its record. Only an exception from a signal handler, such
        as `KeyboardInterrupt`, can come just after the record was taken.

        Raises:
            ValueError: The record is too large.
            TimeoutError: The buffer stayed full for `timeout` seconds. The writer carries on.
            SinkError: The writer has stopped.
        """
        if timeout is not None:
            _check_timeout(timeout)
        size = self._machine.measure(record)
        if not self._write_now(record, size):
            run(self._write(record, size, timeout))

    def flush(self, *, timeout: float | None = None) -> None:
        """Wait until every record written so far is delivered or handed back.

        After `timeout` seconds it raises `TimeoutError`, and the writer carries on.
        """
        _check_timeout(timeout)
        run(self._flush(timeout))


def _check_timeout(timeout: float | None) -> None:
    if not isinstance(timeout, int | float | None):
        raise TypeError(f"timeout must be seconds, or None, not {type(timeout).__name__}")
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}")


@atexit.register
def _close_open_writers() -> None:
    """Newest first, and after any exit handler that was registered since this import."""
    with ExitStack() as stack:
        for writer, pid in _open_writers.copy().items():
            if pid == os.getpid() and writer._runtime.is_current():
                writer._coordinator.program_is_exiting = True
                stack.callback(writer._finish, _ProgramExit())
