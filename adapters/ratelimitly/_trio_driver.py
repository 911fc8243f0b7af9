"""The driver for trio: a task for each socket, one for the timer, and direct wake-ups."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress

import trio
from trio import lowlevel

from ratelimitly_core import Complete

from ._driver import AsyncDriver, Start
from ._session import Session


class TrioDriver(AsyncDriver):
    batches_calls = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._token = lowlevel.current_trio_token()
        self._clock = lowlevel.current_clock()
        self._timer = trio.CancelScope()
        self._nursery: trio.Nursery | None = None

    def is_current(self) -> bool:
        try:
            return lowlevel.current_trio_token() is self._token and self.pid == os.getpid()
        except RuntimeError:
            return False

    def now_ms(self) -> float:
        return self._clock.current_time() * 1000

    @lowlevel.enable_ki_protection
    async def call(self, start: Start) -> Complete:
        await lowlevel.checkpoint_if_cancelled()
        task = lowlevel.current_task()
        early: list[Complete] = []
        handle = self.begin(start, early.append)
        if early:
            await lowlevel.cancel_shielded_checkpoint()
            return early[0]
        outcome: Complete

        def wake(completed: Complete) -> None:
            nonlocal outcome
            outcome = completed
            lowlevel.reschedule(task)

        def give_up(raise_cancel: object) -> lowlevel.Abort:
            self.cancel(handle)
            return lowlevel.Abort.SUCCEEDED

        self.waiters[handle] = wake
        await lowlevel.wait_task_rescheduled(give_up)
        return outcome

    @lowlevel.enable_ki_protection
    def post(self, start: Start) -> None:
        super().post(start)

    @lowlevel.enable_ki_protection
    def abort(self) -> None:
        super().abort()

    async def wait_for(self, signal: trio.Event, seconds: float) -> None:
        with trio.move_on_after(seconds):
            await signal.wait()

    def new_signal(self) -> trio.Event:
        return trio.Event()

    @lowlevel.enable_ki_protection
    async def run(self, started: Callable[[], object]) -> None:
        """Serve until the driver is released. Cancelling this aborts it."""
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._keep_time)
                started()
                if self.released:
                    self._nursery.cancel_scope.cancel()
        finally:
            self._nursery = None
            self.abort()

    @lowlevel.enable_ki_protection
    async def _keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=_seconds(self.armed_ms)) as self._timer:
                await trio.sleep_forever()
            self.on_timer()

    @lowlevel.enable_ki_protection
    async def _keep_reading(self, sock: socket.socket) -> None:
        with suppress(trio.ClosedResourceError):
            while sock.fileno() != -1:
                await lowlevel.wait_readable(sock)
                if sock.fileno() != -1:
                    self.on_readable(sock)

    def watch(self, sock: socket.socket) -> None:
        if self._nursery is not None:
            self._nursery.start_soon(self._keep_reading, sock)

    def unwatch(self, sock: socket.socket) -> None:
        if self.is_current():
            lowlevel.notify_closing(sock)

    def arm(self, deadline_ms: float) -> None:
        if self._nursery is not None:
            self._timer.deadline = _seconds(deadline_ms)

    def release(self) -> None:
        super().release()
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()

    def run_soon(self, callback: Callable[[], None]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def retire(self) -> None:
        if self.pid == os.getpid() and not self.released:
            raise RuntimeError("this client is in use in another trio.run: make one for each")
        super().retire()


def _seconds(deadline_ms: float) -> float:
    # A microsecond late, so that rounding can't leave a mock clock just short of the deadline.
    return (deadline_ms + 0.001) / 1000


class BackgroundRun:
    """Runs a driver for the length of an `async with` block.

    A nursery around the user's block would wrap their exception in a group, and would stop the
    client before their shielded clean-up. So this is a system task, which `join` waits for.
    """

    def __init__(self, driver: TrioDriver) -> None:
        self._driver = driver
        self._started = trio.Event()
        self._finished = trio.Event()
        self._crash: Exception | None = None

    async def start(self) -> None:
        lowlevel.spawn_system_task(self._run, name="ratelimitly")
        try:
            await self._started.wait()
        except BaseException:
            self._driver.abort()
            await self.join()
            raise

    async def _run(self) -> None:
        try:
            await self._driver.run(self._started.set)
        except Exception as error:  # out of a system task, it would end the whole program
            self._crash = error
        finally:
            self._finished.set()

    async def join(self) -> None:
        with trio.CancelScope(shield=True):
            await self._finished.wait()
        if self._crash is not None:
            raise self._crash
