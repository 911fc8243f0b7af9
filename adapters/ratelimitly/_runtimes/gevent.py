"""gevent's primitives, which work with or without monkey-patching: hub watchers and a `Waiter`."""

import os
import select
import socket
import sys
from collections.abc import Generator
from functools import partial
from math import inf
from typing import Any

import gevent
import gevent.hub
import gevent.pool
from gevent.monkey import get_original

from .base import Callback, SyncRuntime, do_nothing
from .hub_threads import is_hub_thread, start_hub_thread
from .polling import PollingRuntime

_READ = 1

_native_socket: type[socket.socket] = get_original("socket", "socket")
_native_thread = get_original("_thread", "get_ident")


class _HubSignal(gevent.hub.Waiter):  # type: ignore[type-arg]
    __slots__ = ()

    def set(self) -> None:
        # Through the hub, so that no caller's code runs in the middle of a step.
        hub: Any = self.hub
        if _native_thread() == hub.thread_ident:
            hub.loop.run_callback(self.switch, None)
        else:
            hub.loop.run_callback_threadsafe(self.switch, None)


class _NativeIO(SyncRuntime):
    def make_socket(self, family: int, kind: int) -> socket.socket:
        return _native_socket(family, kind)

    def run_in_worker(self, work: Callback) -> None:
        start_hub_thread(work)  # the hub's pool may be full, or lost to a fork


class _SpareRuntime(_NativeIO, PollingRuntime):
    """Blocks the whole thread, the hub included, for as long as its one call takes."""

    def __init__(self) -> None:
        poll = get_original("select", "poll")() if hasattr(select, "poll") else None
        super().__init__(poll, get_original("_thread", "allocate_lock"))

    def log(self, line: str) -> None:
        gevent.spawn(super().log, line)


class GeventRuntime(_NativeIO):
    batches_calls = True
    busy_message = "this client is in use on another thread's hub: make one for each"

    def __init__(self, on_fork: Callback = do_nothing) -> None:
        super().__init__()
        self._hub: Any = gevent.get_hub()
        self._loop: Any = self._hub.loop
        self._thread = _native_thread()
        self._pid = os.getpid()
        self._on_fork = on_fork
        self._timer: Any = None
        self._watchers: dict[socket.socket, Any] = {}
        self._log_lines: list[str] = []
        self._jobs: Any = gevent.pool.Group()
        self._lookups = 0
        self._awaiting_lookup = self._loop.async_()
        runner = self._run_callbacks()
        next(runner)
        self._in_hub = runner.send

    def _run_callbacks(self) -> Generator[None, Callback, None]:
        """Sends the exception of a signal handler that ran in the hub to the main greenlet.

        It is a generator so that it starts inside its `try`. A function can be interrupted on its
        way in, and gevent would then only print the exception, and stop the watcher.
        """
        callback: Callback | None = None
        while True:
            try:
                while True:
                    callback = yield
                    # In a forked child, watchers would go on to take the parent's replies.
                    (callback if self._pid == os.getpid() else self._on_fork)()
            except BaseException as error:
                if callback is None or isinstance(error, GeneratorExit):
                    raise
                self._loop.run_callback(self._in_hub, callback)  # each is safe to repeat
                # Without a context, gevent raises it in the main greenlet.
                self._hub.handle_error(None, *sys.exc_info())

    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        watcher = self._watchers[sock] = self._loop.io(sock.fileno(), _READ, ref=False)
        watcher.start(self._in_hub, on_readable)

    def unwatch(self, sock: socket.socket) -> None:
        if watcher := self._watchers.get(sock):
            watcher.stop()
            del self._watchers[sock]
            watcher.close()

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        if (timer := self._timer) is not None:
            timer.stop()
            self._timer = None
            timer.close()
        if at_ms < inf:
            self._timer = self._loop.timer(max(0, at_ms - self.now_ms()) / 1000)
            # The loop's cached time may be old, which would fire the timer early.
            self._timer.start(self._in_hub, on_due, update=True)

    def call_soon(self, callback: Callback) -> None:
        if self._hub.loop is not None:
            self._loop.run_callback_threadsafe(self._in_hub, callback)

    def new_signal(self) -> _HubSignal:
        return _HubSignal()

    def wait(self, signal: _HubSignal, seconds: float | None) -> None:
        if seconds is None:
            signal.get()
        else:
            hub: Any = signal.hub
            with hub.loop.timer(seconds) as timer:
                timer.start(signal.switch, None, update=True)
                try:
                    signal.get()
                finally:
                    timer.stop()
        if self._log_lines:
            self._write_log()  # or a program that ends with this call would lose them

    def log(self, line: str) -> None:
        self._log_lines.append(line)
        if self.can_wait():
            self._write_log()
        else:  # handlers may wait, which the hub must not
            gevent.spawn(self._write_log)

    def _write_log(self) -> None:
        while self._log_lines:
            super().log(self._log_lines.pop(0))

    def run_in_worker(self, work: Callback) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self.call_soon(self._end_lookup)

        # The hub doesn't know of the thread, and would give up if it had nothing else to wait for.
        self._lookups += 1
        self._awaiting_lookup.start(do_nothing)
        super().run_in_worker(run)

    def _end_lookup(self) -> None:
        self._lookups = max(0, self._lookups - 1)
        if not self._lookups:
            self._awaiting_lookup.stop()

    def spawn(self, job: Callback) -> Callback:
        return partial(self._jobs.spawn(job).kill, block=False)

    def close(self) -> None:
        self._awaiting_lookup.stop()
        if self._jobs:
            self._jobs.kill(block=gevent.getcurrent() not in self._jobs)

    def is_current(self) -> bool:
        thread = _native_thread()  # asked first, as `get_hub` makes a hub where there is none
        # The collector can run a finalizer on one of our lookup threads, which must get its answer.
        return (thread == self._thread and gevent.get_hub() is self._hub) or is_hub_thread(thread)

    def is_running(self) -> bool:
        return self._hub.loop is not None and not self._hub.dead

    def current_caller(self) -> object:
        return gevent.getcurrent()

    def can_wait(self) -> bool:
        if (thread := _native_thread()) == self._thread:
            return gevent.getcurrent() is not self._hub
        return not is_hub_thread(thread)

    def new_spare(self) -> SyncRuntime:
        return _SpareRuntime()

    def after_fork(self) -> bool:
        self._loop.reinit()  # in case the fork was not gevent's own
        return True
