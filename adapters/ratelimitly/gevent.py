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
_REPEAT = 0.1  # seconds until the timer fires again, should an interrupt swallow its callback


class _GeventDriver(SyncDriver):
    batches_calls = True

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
        try:
            # Through the hub, so that no caller's code runs in the middle of a pump.
            handle = self.begin(start, lambda done: self._loop.run_callback(waiter.switch, done))
        except (KeyboardInterrupt, SystemExit):
            self.start_afresh()
            raise
        try:
            return waiter.get()
        except BaseException:  # gevent.Timeout and GreenletExit are not Exceptions
            self.cancel(handle)
            raise

    def _in_hub(self, callback: Callable[..., None], *arguments: object) -> None:
        """Watchers live on in a forked child, where they would take the parent's replies."""
        try:
            if self.pid == os.getpid():
                callback(*arguments)
            else:
                self.retire()
        except (KeyboardInterrupt, SystemExit):
            self.start_afresh()
            raise

    def _on_timer(self) -> None:
        self.arm(inf)
        for sock, watcher in self._watchers.items():
            if not watcher.active:  # gevent stops one whose callback an interrupt has kept out
                watcher.start(self._in_hub, self.on_readable, sock)
        self.on_timer()

    def watch(self, sock: socket.socket) -> None:
        watcher = self._watchers[sock] = self._loop.io(sock.fileno(), _READ, ref=False)
        watcher.start(self._in_hub, self.on_readable, sock)

    def unwatch(self, sock: socket.socket) -> None:
        if watcher := self._watchers.pop(sock, None):
            watcher.stop()
            watcher.close()

    def arm(self, deadline_ms: float) -> None:
        if (timer := self._timer) is not None:
            timer.stop()
            self._timer = None
            timer.close()
        if deadline_ms < inf:
            self._timer = self._loop.timer(max(0, deadline_ms - self.now_ms()) / 1000, _REPEAT)
            # The loop's cached time may be old, which would fire the timer early.
            self._timer.start(self._in_hub, self._on_timer, update=True)

    def run_soon(self, callback: Callable[[], None]) -> None:
        if self._hub.loop is not None:
            self._loop.run_callback_threadsafe(self._in_hub, callback)

    def run_in_worker(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                gevent.get_hub().destroy()  # this thread's own, which patched sockets make

        # A native thread even when patched. The hub's pool may be full, or lost to a fork.
        gevent.monkey.get_original("_thread", "start_new_thread")(run, ())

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
        self._loop.reinit()  # in case the fork was not gevent's own
        self.waiting_room.close()
        self.fail_waiters(RCLIENT_ERR_CONFIG)
        self.release()


class Client(SyncBase):
    """A client for the greenlets of one thread. It binds to that thread's hub on first use."""

    def _make_driver(self, session: Session) -> _GeventDriver:
        return _GeventDriver(session)
