"""The driver for asyncio: `add_reader`, a drain loop and one timer."""

import asyncio
import contextvars
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf

from ratelimitly_core import Complete

from ._driver import AsyncDriver, Start
from ._polling import Poller
from ._session import Session

# uvloop rounds delays to whole milliseconds, so a shorter one would spin.
_SHORTEST_DELAY = 0.001


class AsyncioDriver(AsyncDriver):
    batches_calls = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._loop = asyncio.get_running_loop()
        # Else the loop would keep the first caller's context variables alive, and log in them.
        self._context = contextvars.Context()
        self._timer: asyncio.TimerHandle | None = None
        self._watchers: dict[socket.socket, _WatcherThread] = {}

    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self._loop and self.pid == os.getpid()

    async def call(self, start: Start) -> Complete:
        future: asyncio.Future[Complete] = self._loop.create_future()

        def wake(outcome: Complete) -> None:
            if not future.done():
                try:  # noqa: SIM105 - `suppress` is slow for the hot path
                    future.set_result(outcome)
                except RuntimeError:
                    pass  # the loop was closed on this task

        handle = self.begin(start, wake)
        if future.done():
            await asyncio.sleep(0)  # else a caller that retries in a loop would starve the others
        try:
            return await future
        except BaseException:
            self.cancel(handle)
            raise

    async def wait_for(self, signal: asyncio.Event, seconds: float) -> None:
        timer = self._loop.call_later(seconds and max(seconds, _SHORTEST_DELAY), signal.set)
        try:
            await signal.wait()
        finally:
            timer.cancel()

    async def checkpoint(self) -> None:
        await asyncio.sleep(0)

    def new_signal(self) -> asyncio.Event:
        return asyncio.Event()

    def watch(self, sock: socket.socket) -> None:
        if self._loop.is_closed():
            return
        try:
            contextvars.Context().run(self._loop.add_reader, sock.fileno(), self.on_readable, sock)
        except NotImplementedError:
            self._watchers[sock] = _WatcherThread(self, sock)

    def unwatch(self, sock: socket.socket) -> None:
        if watcher := self._watchers.pop(sock, None):
            watcher.stop()
        elif not self._loop.is_closed():
            self._loop.remove_reader(sock.fileno())

    def arm(self, deadline_ms: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if deadline_ms < inf and not self._loop.is_closed():
            delay = (deadline_ms - self.now_ms()) / 1000
            delay = max(delay, _SHORTEST_DELAY) if delay > 0 else 0
            self._timer = self._loop.call_later(delay, self.on_timer, context=self._context)

    def run_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback, context=self._context)

    def abort_soon(self) -> None:
        if self._loop.is_running():
            super().abort_soon()
        else:
            self.abort()

    def retire(self) -> None:
        if self.pid == os.getpid() and self._loop.is_running():
            raise RuntimeError(
                "this client is in use on another running event loop: make one for each loop"
            )
        super().retire()


class _WatcherThread:
    """Stands in for `add_reader`, which Windows' proactor loop lacks. The loop still does the
    reading, so a reply that is waiting is always seen before a tick."""

    def __init__(self, driver: AsyncioDriver, sock: socket.socket) -> None:
        self._driver = driver
        self._sock = sock
        self._poller = Poller()
        self._poller.add(sock)
        self._has_read = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._watch, name="ratelimitly-watcher", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._stopped:
            if self._poller.poll(60_000):
                self._has_read.clear()
                if not self._stopped:
                    self._driver.run_soon(self._read)
                    self._has_read.wait()

    def _read(self) -> None:
        try:
            if not self._stopped:
                self._driver.on_readable(self._sock)
        finally:
            self._has_read.set()

    def stop(self) -> None:
        self._stopped = True
        self._poller.nudge()
        self._has_read.set()
        self._thread.join()  # prompt, as both of its waits have just been ended
        self._poller.close()
