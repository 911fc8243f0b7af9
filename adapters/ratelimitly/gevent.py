"""The client for gevent, with or without monkey-patching."""

import os
import socket
from collections.abc import Callable
from math import inf
from typing import Any

from ratelimitly_core import RCLIENT_ERR_CONFIG, Complete

from ._driver import Start, SyncDriver
from ._extras import needs_extra
from ._session import Session
from ._sync import SyncBase

with needs_extra("gevent"):
    import gevent
    import gevent.event
    import gevent.hub
    import gevent.monkey

__all__ = ["Client"]

_READ = 1


class _GeventDriver(SyncDriver):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._hub: Any = gevent.get_hub()
        self._loop = self._hub.loop
        self._timer: Any = None
        self._watchers: dict[socket.socket, Any] = {}

    def is_current(self) -> bool:
        return gevent.get_hub() is self._hub and self.pid == os.getpid()

    def call(self, start: Start) -> Complete:
        waiter: gevent.hub.Waiter[Complete] = gevent.hub.Waiter(self._hub)
        # Through the hub, so that no caller's code runs in the middle of a pump.
        handle = self.begin(start, lambda outcome: self._loop.run_callback(waiter.switch, outcome))
        try:
            return waiter.get()
        except BaseException:  # gevent.Timeout and GreenletExit are not Exceptions
            self.cancel(handle)
            raise

    def _in_hub(self, callback: Callable[..., None], *arguments: object) -> None:
        """Watchers live on in a forked child, where they would take the parent's replies."""
        if self.pid == os.getpid():
            callback(*arguments)
        else:
            self.retire()

    def watch(self, sock: socket.socket) -> None:
        watcher = self._watchers[sock] = self._loop.io(sock.fileno(), _READ, ref=False)
        watcher.start(self._in_hub, self.on_readable, sock)

    def unwatch(self, sock: socket.socket) -> None:
        watcher = self._watchers.pop(sock)
        watcher.stop()
        watcher.close()

    def arm(self, deadline_ms: float) -> None:
        if self._timer is not None:
            self._timer.stop()
            self._timer.close()
            self._timer = None
        if deadline_ms < inf:
            self._timer = self._loop.timer(max(0, deadline_ms - self.now_ms()) / 1000)
            # The loop's cached time may be old, which would fire the timer early.
            self._timer.start(self._in_hub, self.on_timer, update=True)

    def run_soon(self, callback: Callable[[], None]) -> None:
        if self._hub.loop is not None:
            self._loop.run_callback_threadsafe(self._in_hub, callback)

    def run_in_worker(self, work: Callable[[], None]) -> None:
        # A native thread even when patched. Spawning can wait for one, which the hub must not.
        gevent.spawn(self._hub.threadpool.spawn, work)

    def make_socket(self, family: int, kind: int) -> socket.socket:
        factory = self.session.socket_factory or gevent.monkey.get_original("socket", "socket")
        return factory(family, kind)

    def log(self, line: str) -> None:
        gevent.spawn(super().log, line)  # handlers may wait, which the hub must not

    def new_signal(self) -> gevent.event.Event:
        return gevent.event.Event()

    def retire(self) -> None:
        if self.pid == os.getpid() and not self.released and not self._hub.dead:
            raise RuntimeError("this client is in use on another thread's hub: make one for each")
        super().retire()

    def release_after_fork(self) -> None:
        # Unlike other loops, the hub has its own poller in the child, and its greenlets run on.
        self.waiting_room.close()
        self.fail_waiters(RCLIENT_ERR_CONFIG)
        self.release()


class Client(SyncBase):
    """A client for the greenlets of one thread. It binds to that thread's hub on first use."""

    def _make_driver(self, session: Session) -> _GeventDriver:
        return _GeventDriver(session)
