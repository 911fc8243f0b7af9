"""asyncio's primitives: `add_reader`, one timer, and a future for each caller."""

import asyncio
import contextvars
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from math import inf
from time import monotonic
from typing import Any

from .base import AsyncRuntime, Callback
from .polling import READABLE, Waker, new_poll

# uvloop rounds delays to whole milliseconds, so a shorter one would spin.
_SHORTEST_DELAY = 0.001


def keeps_virtual_time(loop: asyncio.AbstractEventLoop) -> bool:
    """A subclass may. uvloop is none, and its clock stops while it idles."""
    base = asyncio.BaseEventLoop
    return isinstance(loop, base) and type(loop).time is not base.time


class _FutureSignal:
    __slots__ = ("future",)

    def __init__(self, future: "asyncio.Future[None]") -> None:
        self.future = future

    def set(self) -> None:
        if not self.future.done():
            try:  # noqa: SIM105 - `suppress` is slow for the hot path
                self.future.set_result(None)
            except RuntimeError:
                pass  # the loop was closed on this task


class AsyncioRuntime(AsyncRuntime):
    batches_calls = True

    def __init__(self) -> None:
        super().__init__()
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "no asyncio loop is running: under another loop use its own client, such as "
                "ratelimitly.trio.Client"
            ) from None
        # Else the loop would keep the first caller's context variables alive, and log in them.
        self._context = contextvars.Context()
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: dict[socket.socket, _WatcherThread] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._seconds = self._loop.time if keeps_virtual_time(self._loop) else monotonic

    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        if self._loop.is_closed():
            return
        try:
            contextvars.Context().run(self._loop.add_reader, sock.fileno(), on_readable)
        except NotImplementedError:
            self._watchers[sock] = _WatcherThread(self, sock, on_readable)

    def unwatch(self, sock: socket.socket) -> None:
        if watcher := self._watchers.pop(sock, None):
            watcher.stop()
        elif not self._loop.is_closed():
            with suppress(NotImplementedError):
                self._loop.remove_reader(sock.fileno())

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if at_ms < inf and not self._loop.is_closed():
            delay = _delay((at_ms - self.now_ms()) / 1000)
            self._timer = self._loop.call_later(delay, on_due, context=self._context)

    def call_soon(self, callback: Callback) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback, context=self._context)

    def new_signal(self) -> _FutureSignal:
        return _FutureSignal(self._loop.create_future())

    def wait(self, signal: _FutureSignal, seconds: float | None) -> Awaitable[None]:
        return signal.future if seconds is None else self._sleep(signal, seconds)

    async def _sleep(self, signal: _FutureSignal, seconds: float) -> None:
        timer = self._loop.call_later(_delay(seconds), signal.set)
        try:
            await signal.future
        finally:
            timer.cancel()

    def yield_to_others(self) -> Awaitable[None]:
        return asyncio.sleep(0)

    async def wait_shielded(self, signal: _FutureSignal, seconds: float) -> BaseException | None:
        # A cancelled scope of anyio's would cancel this task again at every turn of the loop.
        anyio = sys.modules.get("anyio")
        with anyio.CancelScope(shield=True) if anyio else nullcontext():
            try:
                await self._sleep(signal, seconds)
            except asyncio.CancelledError as cancellation:
                return cancellation
        return None

    def spawn(self, job: Callable[[], Any]) -> Callback:
        is_withdrawn = False

        async def run() -> None:
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                if is_withdrawn:
                    raise
                task.uncancel()  # a shutdown's, which the job would never have heard of
            await job()

        def cancel() -> None:
            nonlocal is_withdrawn
            is_withdrawn = True
            task.cancel()

        coroutine = run()
        coroutine.send(None)  # into its `try`, as a task can be cancelled before its first step
        # Not create_task: an eager task factory would run the job inside its spawner's own step.
        task = asyncio.Task(coroutine, loop=self._loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return cancel

    @asynccontextmanager
    async def running_jobs(self) -> AsyncIterator[None]:
        yield
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def now_ms(self) -> float:
        return self._seconds() * 1000.0

    def current_caller(self) -> object:
        return asyncio.current_task()

    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def is_running(self) -> bool:
        return self._loop.is_running()


def _delay(seconds: float) -> float:
    return max(seconds, _SHORTEST_DELAY) if seconds > 0 else 0


class _WatcherThread:
    """Stands in for `add_reader`, which Windows' proactor loop lacks. The loop still does the
    reading, so a reply that is waiting is always seen before a tick."""

    def __init__(self, runtime: AsyncioRuntime, sock: socket.socket, on_readable: Callback) -> None:
        self._runtime = runtime
        self._on_readable = on_readable
        self._waker = Waker()
        self._poll = new_poll()
        self._poll.register(sock.fileno(), READABLE)
        self._poll.register(self._waker.descriptor, READABLE)
        self._has_read = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._watch, name="ratelimitly-watcher", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._stopped:
            if self._poll.poll(60_000):
                self._has_read.clear()
                if not self._stopped:
                    self._runtime.call_soon(self._read)
                    self._has_read.wait()

    def _read(self) -> None:
        try:
            if not self._stopped:
                self._on_readable()
        finally:
            self._has_read.set()

    def stop(self) -> None:
        self._stopped = True
        self._waker.wake()
        self._has_read.set()
        self._thread.join()  # prompt, as both of its waits have just been ended
        self._waker.close()
