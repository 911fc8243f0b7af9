"""The driver for blocking I/O: one of the waiting callers reads the sockets for all of them."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import inf
from os import getpid
from time import monotonic
from types import MethodType

from ratelimitly_core import RCLIENT_ERR_TIMEOUT, Complete

from ._driver import Start, SyncDriver
from ._interrupts import InterruptSafeLock
from ._polling import Poller
from ._session import Session

_LONGEST_POLL_MS = 60_000.0
_REENTRY_SECONDS = 0.1


# A thread in `call`, which is either the reader or a follower. The list gets its outcome.
_Caller = list[Complete]


class ThreadDriver(SyncDriver):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # Looked up now and not on import, as gevent may have patched them since.
        self._socket_class = socket.socket
        self._lock = threading.Lock()
        self._exclusive: AbstractContextManager[object] = self._lock
        self._poller = Poller()
        self._poll = self._poller.poll
        self._watched = self._poller.sockets
        self._reader: _Caller | None = None
        self._followers: dict[int, tuple[_Caller, threading.Lock]] = {}
        self._poll_is_stale = False
        self._caretaker_running = False

    def is_current(self) -> bool:
        return self.pid == getpid() and (socket.socket is self._socket_class or bool(self.waiters))

    def call(self, start: Start) -> Complete:
        caller: _Caller = []
        try:
            with self._exclusive:
                try:
                    handle = self.begin(start, caller.append)
                except (TypeError, ValueError):
                    raise  # bad arguments, which leave the engine as it was
                except BaseException:
                    self._start_afresh()
                    raise
                gate = None
                if self._reader is None:
                    self._reader = caller
                    self.armed_ms = self.engine.tick_by_ms
                else:
                    gate = self._follow(caller, handle)
            if gate is not None:
                gate.acquire()
            while not caller:
                timeout_ms = self.armed_ms - monotonic() * 1000
                if timeout_ms < 0.0:
                    timeout_ms = 0.0
                elif timeout_ms > _LONGEST_POLL_MS:
                    timeout_ms = _LONGEST_POLL_MS
                ready = self._poll(timeout_ms)
                with self._exclusive:
                    try:
                        for descriptor, _ in ready:
                            if sock := self._watched.get(descriptor):
                                self.on_readable(sock)
                            else:
                                self._poller.clear_nudges()
                        if not (ready and timeout_ms):
                            self.on_timer()
                    except BaseException:
                        self._start_afresh()
                        raise
                    if caller:
                        self._hand_over()
            if self._reader is caller:  # its call ended before it ever polled
                self._leave(caller)
        except BaseException:
            self._leave(caller)
            raise
        return caller[0]

    def _follow(self, caller: _Caller, handle: int) -> "threading.Lock | None":
        if self._exclusive is self._lock:
            # From now on there are other callers for a KeyboardInterrupt to disturb.
            self._exclusive = InterruptSafeLock(self._lock)
        self._nudge_reader()
        if caller:
            return None

        def wake(caller: _Caller, outcome: Complete) -> None:
            caller.append(outcome)
            if self._followers.pop(handle, None):
                gate.release()

        gate = threading.Lock()
        gate.acquire()
        self.waiters[handle] = MethodType(wake, caller)  # bound, like `append`, for `_leave`
        self._followers[handle] = caller, gate
        return gate

    def _hand_over(self) -> None:
        if self._followers:
            # The newest follower will wait longest, so there are fewest hand-overs.
            _, (self._reader, gate) = self._followers.popitem()
            gate.release()
            return
        self._reader = None
        if self.released:
            self._poller.close()
        elif self.session.report_delay_ms:
            self._start_caretaker()

    def _leave(self, caller: _Caller) -> None:
        with self._exclusive:
            # Found by search, since an interrupt can come before the caller has seen its handle.
            for handle, wake in list(self.waiters.items()):
                if getattr(wake, "__self__", None) is caller:
                    self._followers.pop(handle, None)
                    self.cancel(handle)
            if self._reader is caller:
                self._hand_over()
            else:
                self._nudge_reader()

    def _nudge_reader(self) -> None:
        """After work by another thread: wake the reader if that has changed what it waits for."""
        if self._reader is None:
            self._hand_over()
        elif self._poll_is_stale or self._reader:
            self._poll_is_stale = False
            self._poller.nudge()

    def _start_afresh(self) -> None:
        """An exception from a signal handler has caught the engine half-way through a step."""
        self.session.replace_engine()
        self.engine = self.session.engine
        self.lookup_running = False
        self.armed_ms = inf
        self.fail_waiters(RCLIENT_ERR_TIMEOUT)
        self.close_all_sockets()

    def _start_caretaker(self) -> None:
        """Batched reports must leave on time even when no caller is there to tick."""
        if not self._caretaker_running and self.engine.deadline_ms is not None:
            self._caretaker_running = True
            threading.Thread(
                target=self._take_care, name="ratelimitly-reports", daemon=True
            ).start()

    def _take_care(self) -> None:
        while True:
            with self._lock:
                if self._reader is None and not self.released:
                    self.on_timer()
                deadline_ms = self.engine.deadline_ms
                if deadline_ms is None or self.released or self._reader is not None:
                    self._caretaker_running = False
                    return
            pause_ms = min(deadline_ms - self.now_ms(), self.session.report_delay_ms)
            time.sleep(max(0, min(pause_ms, _LONGEST_POLL_MS)) / 1000)

    def post(self, start: Start) -> None:
        with self._exclusive:
            try:
                super().post(start)
            except (TypeError, ValueError):
                raise
            except BaseException:
                self._start_afresh()
                raise
            finally:
                self._nudge_reader()

    def run_soon(self, callback: Callable[[], None]) -> None:
        with self._exclusive:
            callback()
            self._nudge_reader()

    def abort_from_any_thread(self) -> None:
        if self._lock.acquire(timeout=_REENTRY_SECONDS):
            try:
                self.abort()
                self._nudge_reader()
            finally:
                self._lock.release()
        else:  # this is a signal handler or a finalizer, and its own thread holds the lock
            self.run_in_worker(lambda: self.run_soon(self.abort))

    abort_soon = abort_from_any_thread

    def retire(self) -> None:
        if self.pid == getpid():
            self.run_soon(super().retire)
        else:
            super().retire()
            self._poller.close()

    def watch(self, sock: socket.socket) -> None:
        self._poller.add(sock)
        self._poll_is_stale = True

    def unwatch(self, sock: socket.socket) -> None:
        self._poller.remove(sock)
        self._poll_is_stale = True

    def arm(self, deadline_ms: float) -> None:
        self._poll_is_stale = True

    def new_signal(self) -> threading.Event:
        return threading.Event()
