"""trio's primitives: a task for each socket, one for the timer, and direct wake-ups."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

import trio
from trio import lowlevel

from .base import AsyncRuntime, Callback, do_nothing

# So that rounding can't leave a mock clock just short of a deadline.
TIMER_LATENESS_MS = 0.001


class _TaskSignal:
    """A `trio.Event` for one task, at a fraction of its cost."""

    __slots__ = ("is_set", "task")

    def __init__(self) -> None:
        self.is_set = False
        self.task: lowlevel.Task | None = None

    def set(self) -> None:
        self.is_set = True
        task, self.task = self.task, None
        if task is not None:
            lowlevel.reschedule(task)

    def give_up(self, raise_cancel: object) -> lowlevel.Abort:
        self.task = None
        return lowlevel.Abort.SUCCEEDED


class TrioRuntime(AsyncRuntime):
    """It watches sockets and keeps time only inside `run` or `running_jobs`."""

    batches_calls = True
    busy_message = "this client is in use in another trio.run: make one for each"

    def __init__(self) -> None:
        super().__init__()
        self._token = lowlevel.current_trio_token()
        self._clock = lowlevel.current_clock()
        self._timer = trio.CancelScope()
        self._timer_seconds = inf
        self._on_due: Callback = do_nothing
        self._nursery: trio.Nursery | None = None
        self._job_scopes: set[trio.CancelScope] = set()
        self._closed = False

    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        if self._nursery is not None:
            self._nursery.start_soon(self._keep_reading, sock, on_readable)

    def unwatch(self, sock: socket.socket) -> None:
        if self.is_current():
            lowlevel.notify_closing(sock)

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        self._timer_seconds = (at_ms + TIMER_LATENESS_MS) / 1000
        self._on_due = on_due
        if self._nursery is not None:
            self._timer.deadline = self._timer_seconds

    def call_soon(self, callback: Callback) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def new_signal(self) -> _TaskSignal:
        return _TaskSignal()

    def wait(self, signal: _TaskSignal, seconds: float | None) -> Awaitable[object]:
        if signal.is_set:
            return lowlevel.checkpoint()
        if seconds is not None:
            return self._sleep(signal, seconds)
        signal.task = lowlevel.current_task()
        return lowlevel.wait_task_rescheduled(signal.give_up)

    @lowlevel.enable_ki_protection
    async def _sleep(self, signal: _TaskSignal, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self.wait(signal, None)

    async def wait_shielded(self, signal: _TaskSignal, seconds: float) -> None:
        with trio.CancelScope(shield=True):  # trio delivers the cancellation again afterwards
            await self.wait(signal, seconds)

    def spawn(self, job: Callable[[], Any]) -> Callback:
        # Shielded, so that a writer outlives a cancellation until its block is left, as on
        # asyncio, and a shielded flush in the user's clean-up still works.
        assert self._nursery is not None
        self._job_scopes.add(scope := trio.CancelScope(shield=True))
        self._nursery.start_soon(self._run_job, scope, job)
        return scope.cancel

    async def _run_job(self, scope: trio.CancelScope, job: Callable[[], Any]) -> None:
        try:
            with scope:
                if not scope.cancel_called:
                    await job()
        finally:
            self._job_scopes.discard(scope)

    @asynccontextmanager
    async def running_jobs(self) -> AsyncIterator[None]:
        try:
            async with trio.open_nursery() as self._nursery:
                self.spawn(self._keep_time)
                yield
                for scope in self._job_scopes:
                    scope.cancel()
                self._nursery.cancel_scope.shield = True  # or it could replace the user's error
        except BaseExceptionGroup as group:  # KeyboardInterrupt or SystemExit in a job
            if len(group.exceptions) > 1:
                raise
            raise group.exceptions[0] from None

    def current_caller(self) -> object:
        return lowlevel.current_task()

    def before_call(self) -> Awaitable[None]:
        return lowlevel.checkpoint_if_cancelled()

    def yield_to_others(self) -> Awaitable[None]:
        return lowlevel.cancel_shielded_checkpoint()

    def now_ms(self) -> float:
        return self._clock.current_time() * 1000

    def is_current(self) -> bool:
        try:
            return lowlevel.current_trio_token() is self._token
        except RuntimeError:
            return False

    def protect(self, function: Callable[..., Any]) -> None:
        lowlevel.enable_ki_protection(function)  # which marks the function's code

    def close(self) -> None:
        self._closed = True
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()

    @lowlevel.enable_ki_protection
    async def run(self, started: Callback) -> None:
        """Serve until the client lets go."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._keep_time)
                started()
                if self._closed:
                    self._nursery.cancel_scope.cancel()
        finally:
            self._nursery = None

    @lowlevel.enable_ki_protection
    async def _keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=self._timer_seconds) as self._timer:
                await trio.sleep_forever()
            self._timer_seconds = inf
            self._on_due()

    @lowlevel.enable_ki_protection
    async def _keep_reading(self, sock: socket.socket, on_readable: Callback) -> None:
        with suppress(trio.ClosedResourceError):
            while sock.fileno() != -1:
                await lowlevel.wait_readable(sock)
                if sock.fileno() != -1:
                    on_readable()


class BackgroundRun:
    """Serves a client for the length of an `async with` block.

    A nursery around the user's block would wrap their exception in a group, and would stop the
    client before their shielded clean-up. So this is a system task, which `join` waits for.
    """

    def __init__(self, serve: Callable[[Callback], Awaitable[None]]) -> None:
        self._serve = serve
        self._started = trio.Event()
        self._finished = trio.Event()
        self._crash: Exception | None = None

    async def start(self, abort: Callback) -> None:
        lowlevel.spawn_system_task(self._run, name="ratelimitly")
        try:
            await self._started.wait()
        except BaseException:
            abort()
            await self.join()
            raise

    async def _run(self) -> None:
        try:
            await self._serve(self._started.set)
        except Exception as error:  # out of a system task, it would end the whole program
            self._crash = error
        finally:
            self._finished.set()

    async def join(self) -> None:
        with trio.CancelScope(shield=True):
            await self._finished.wait()
        if self._crash is not None:
            raise self._crash
