"""The driver for blocking I/O: one of the waiting callers reads the sockets for all of them."""

import socket
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from os import getpid
from time import monotonic
from types import MethodType

from ratelimitly_core import RCLIENT_ERR_TIMEOUT, Complete

from ._driver import Start, SyncDriver
from ._interrupts import InterruptShield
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
        self._shield: InterruptShield | None = None  # a lone caller needs none
        self._poller = Poller()
        self._poll = self._poller.poll
        self._watched = self._poller.sockets
        self._reader: _Caller | None = None
        self._followers: dict[int, tuple[_Caller, threading.Lock]] = {}
        self._poll_is_stale = False
        self._caretaker_gate: threading.Lock | None = None
        self._log_lines: list[str] = []

    def is_current(self) -> bool:
        return self.pid == getpid() and (socket.socket is self._socket_class or bool(self.waiters))

    def call(self, start: Start) -> Complete:
        caller: _Caller = []
        try:
            if self._shield is None:
                gate = self._enter(caller, start)
            else:
                with self._shield:
                    gate = self._enter(caller, start)
            if gate is not None:
                gate.acquire()
            while not caller:
                timeout_ms = self.armed_ms - monotonic() * 1000
                if timeout_ms < 0.0:
                    timeout_ms = 0.0
                elif timeout_ms > _LONGEST_POLL_MS:
                    timeout_ms = _LONGEST_POLL_MS
                ready = self._poll(timeout_ms)
                if self._shield is None:
                    self._serve(caller, ready, timeout_ms)
                else:
                    with self._shield:
                        self._serve(caller, ready, timeout_ms)
            if self._reader is caller:  # its call ended before it ever polled
                self._leave(caller)
        except BaseException:
            self._leave(caller)
            raise
        if self._log_lines:
            self._write_log()
        return caller[0]

    def _enter(self, caller: _Caller, start: Start) -> "threading.Lock | None":
        """Start the call. Returns the gate to sleep at, unless the caller is to be the reader."""
        with self._lock:
            try:
                handle = self.begin(start, caller.append)
                if self._reader is not None:
                    return self._follow(caller, handle)
                self._reader = caller
                self.armed_ms = self.engine.tick_by_ms
                return None
            except (TypeError, ValueError):
                raise  # bad arguments, which leave the engine as it was
            except BaseException:
                # So does whatever a caller's own iterable raises.
                if self.engine.has_events or caller or self._handles_of(caller):
                    self.start_afresh()
                raise

    def _serve(self, caller: _Caller, ready: list[tuple[int, int]], waited_ms: float) -> None:
        with self._lock:
            try:
                for descriptor, _ in ready:
                    if sock := self._watched.get(descriptor):
                        self.on_readable(sock)
                    else:
                        self._poller.clear_nudges()
                if not (ready and waited_ms):
                    self.on_timer()
                if caller:
                    self._hand_over()
            except BaseException:
                self.start_afresh()
                raise

    def _follow(self, caller: _Caller, handle: int) -> "threading.Lock | None":
        if self._shield is None:
            # From now on there are other callers for a KeyboardInterrupt to disturb.
            self._shield = InterruptShield()
        self._nudge_reader()
        if caller:
            return None

        def wake(caller: _Caller, outcome: Complete) -> None:
            caller.append(outcome)
            if handle in self._followers:
                gate.release()
                del self._followers[handle]  # last, so that `start_afresh` finds every sleeper

        gate = threading.Lock()
        gate.acquire()
        self.waiters[handle] = MethodType(wake, caller)  # bound, like `append`, for `_leave`
        self._followers[handle] = caller, gate
        return gate

    def _hand_over(self) -> None:
        if self._followers:
            # The newest follower will wait longest, so there are fewest hand-overs.
            handle = next(reversed(self._followers))
            self._reader, gate = self._followers[handle]
            gate.release()
            del self._followers[handle]
            return
        self._reader = None
        if self.released:
            self._poller.close()
            _open(self._caretaker_gate)
        elif self.session.report_delay_ms:
            self._start_caretaker()

    def _leave(self, caller: _Caller) -> None:
        with self._shield or nullcontext(), self._lock:
            try:
                for handle in self._handles_of(caller):
                    self._followers.pop(handle, None)
                    self.cancel(handle)
                if self._reader is caller:
                    self._hand_over()
                else:
                    self._nudge_reader()
            except BaseException:
                self.start_afresh()
                raise

    def _handles_of(self, caller: _Caller) -> list[int]:
        # Found by search, since an interrupt can come before the caller has seen its handle.
        waiters = self.waiters.items()
        return [handle for handle, wake in waiters if getattr(wake, "__self__", None) is caller]

    def _nudge_reader(self) -> None:
        """After work by another thread: wake the reader if that has changed what it waits for."""
        if self._reader is None:
            self._hand_over()
        elif self._poll_is_stale or self._reader:
            self._poll_is_stale = False
            self._poller.nudge()

    def start_afresh(self) -> None:
        # Not through `waiters`, as the step may have stopped inside a wake-up.
        self.waiters.clear()
        for caller, gate in [(self._reader, None), *self._followers.values()]:
            if caller is not None:
                caller.append(Complete(0, RCLIENT_ERR_TIMEOUT, None, may_have_charged=True))
            _open(gate)
        self._followers.clear()
        super().start_afresh()

    def _start_caretaker(self) -> None:
        """Batched reports must leave on time even when no caller is there to tick."""
        if self._caretaker_gate is None and self.engine.deadline_ms is not None:
            gate = threading.Lock()
            gate.acquire()
            with suppress(RuntimeError):  # no thread can start: the next call sends the batch
                threading.Thread(
                    target=self._take_care, args=[gate], name="ratelimitly-reports", daemon=True
                ).start()
                self._caretaker_gate = gate

    def _take_care(self, gate: "threading.Lock") -> None:
        while True:
            with self._lock:
                if self._reader is None and not self.released:
                    self.on_timer()
                deadline_ms = self.engine.deadline_ms
                if deadline_ms is None or self.released:
                    self._caretaker_gate = None
                    break
            pause_ms = min(deadline_ms - self.now_ms(), self.session.report_delay_ms)
            # At least 1 ms, since a deadline stays due until the reader, if there is one, ticks.
            gate.acquire(timeout=max(1, min(pause_ms, _LONGEST_POLL_MS)) / 1000)
        self._write_log()

    def post(self, start: Start) -> None:
        with self._shield or nullcontext(), self._lock:
            try:
                super().post(start)
            except (TypeError, ValueError):
                raise
            except BaseException:
                self.start_afresh()
                raise
            finally:
                self._nudge_reader()
        self._write_log()

    def run_soon(self, callback: Callable[[], None]) -> None:
        with self._shield or nullcontext(), self._lock:
            callback()
            self._nudge_reader()
            if self._reader is not None:
                return  # it writes the log before its call returns
        self._write_log()

    def log(self, line: str) -> None:
        self._log_lines.append(line)
        if not self._lock.locked():
            self._write_log()

    def _write_log(self) -> None:
        """Never by the reader or under the lock: a handler may be slow, or use this client."""
        with suppress(IndexError):
            while self._log_lines:
                super().log(self._log_lines.pop(0))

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


def _open(gate: "threading.Lock | None") -> None:
    if gate is not None and gate.locked():
        gate.release()
