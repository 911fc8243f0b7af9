"""The one driver: it moves bytes and time between the engine and a runtime's primitives."""

from __future__ import annotations

import os
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from ratelimitly_core import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_TIMEOUT,
    ChangePort,
    Complete,
    Engine,
    Resolve,
    Send,
    ServerEndpoint,
    steering_ports,
)
from ratelimitly_core.errors import ERROR_FOR_STATUS
from ratelimitly_core.wire._client import Guards, Label, Resources

from ._log import Throttle, logger
from ._session import Session
from ._sockets import is_loss, open_socket, receive_buffer_size
from ._waiting import Signal, WaitingRoom

# What begins a call: a function that gives the engine one input at the time given and returns its
# handle, or, since a closure is slow to make, just a request's arguments and its timeout.
Start = Callable[[Engine, float], int] | tuple[Resources | None, Guards | None, Label, float | None]

_READ_SIZE = 2048  # over the protocol's limit, so that an oversized datagram shows as one
_SMALLEST_BUFFERED_DATAGRAM = 512
_NOTABLE_DELAY_MS = 2.0
_WARNINGS = {
    status: f"no decision: {error()}"
    for status, error in ERROR_FOR_STATUS.items()
    if status != RCLIENT_ERR_CONFIG
}
_CROWD = 16
_BATCH_SIZE = 31


class Driver(ABC):
    """Binds one session to one process and loop. Its methods run one at a time."""

    batches_calls = False
    """Whether `run_soon` queues its callback behind the callers that have been woken."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.engine = session.engine
        self.pid = os.getpid()
        self.waiters: dict[int, Callable[[Complete], object]] = {}
        self.waiting_room = WaitingRoom(self.now_ms, self.new_signal, session.random_bytes)
        self.armed_ms = inf
        self.lookup_running = False
        self.released = False
        self._sockets: dict[int, socket.socket] = {}
        self._old_sockets: list[socket.socket] = []
        self._reads_per_pass = 0
        self._batch_room = self._batch_size = 0
        self._throttle = Throttle()

    # What a runtime supplies

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the caller is in the process and loop that this driver was made for."""

    @abstractmethod
    def watch(self, sock: socket.socket) -> None:
        """Call `on_readable(sock)` whenever it is readable."""

    @abstractmethod
    def unwatch(self, sock: socket.socket) -> None:
        """Stop that: the socket is about to be closed."""

    @abstractmethod
    def arm(self, deadline_ms: float) -> None:
        """Set the one timer, which calls `on_timer`. Infinity clears it."""

    @abstractmethod
    def run_soon(self, callback: Callable[[], None]) -> None:
        """From any thread: run `callback` where the driver's methods may run."""

    @abstractmethod
    def new_signal(self) -> Signal:
        """An event for `wait_for`."""

    def now_ms(self) -> float:
        return monotonic() * 1000

    def run_in_worker(self, work: Callable[[], None]) -> None:
        # A daemon, so that a lookup that hangs can't hold up the interpreter's exit.
        threading.Thread(target=work, name="ratelimitly-lookup", daemon=True).start()

    def make_socket(self, family: int, kind: int) -> socket.socket:
        return self.session.make_socket(family, kind)

    def log(self, line: str) -> None:
        logger.warning("%s", line)

    # What a runtime calls

    def begin(self, start: Start, wake: Callable[[Complete], object]) -> int:
        """Start a call. `wake` gets its outcome, perhaps before this returns."""
        now_ms = self.now_ms()
        if isinstance(start, tuple):
            resources, guards, label, timeout_ms = start
            handle = self.engine.submit(
                resources, guards, label, now_ms=now_ms, timeout_ms=timeout_ms
            )
        else:
            handle = start(self.engine, now_ms)
        self.waiters[handle] = wake
        if self._batch_room:
            self._batch_room -= 1
        else:
            self._batch_room = self._batch_size
            self.pump(now_ms)
        return handle

    def post(self, start: Start) -> None:
        """Start a call that nobody waits for."""
        self.begin(start, _ignore)

    def cancel(self, handle: int) -> None:
        if self.waiters.pop(handle, None) is None:
            return
        self.engine.cancel(handle)
        # No pump here: it would send for queued callers that are being cancelled along with this.
        if self.engine.has_events and not self.released:
            self.armed_ms = self.now_ms()
            self.arm(self.armed_ms)

    def on_readable(self, sock: socket.socket) -> None:
        now_ms = self.now_ms()
        try:
            if self.engine.receive_datagram(sock.recv(_READ_SIZE), now_ms=now_ms):
                self._read_more(sock, now_ms)
                return
        except OSError:
            pass  # nothing there after all, or an ICMP error, which is only loss
        self.pump(now_ms)

    def _read_more(self, sock: socket.socket, now_ms: float) -> None:
        self._read(sock, now_ms, False)
        waiting = len(self.waiters)
        self.pump(self.now_ms())
        if self.batches_calls and waiting - len(self.waiters) >= _CROWD and not self._batch_size:
            # A crowd has just been woken. Calls made in its turn share pumps, the last of which
            # is queued right behind it.
            self._batch_room = self._batch_size = _BATCH_SIZE
            self.run_soon(self._end_batching)

    def _end_batching(self) -> None:
        self._batch_room = self._batch_size = 0
        if not self.released:
            self.pump(self.now_ms())

    def on_timer(self) -> None:
        self.armed_ms = inf
        self._batch_room = self._batch_size = 0  # in case an interrupt lost `_end_batching`
        # Taken before reading, so that whatever had arrived by this time is read before the tick.
        now_ms = self.now_ms()
        for sock in (*self._old_sockets, *self._sockets.values()):
            self._read(sock, now_ms, True)
        self.engine.tick(now_ms=now_ms)
        self.pump(self.now_ms())

    def pump(self, now_ms: float) -> None:
        """Do what the engine asks, then see to the timer."""
        engine = self.engine
        while engine.has_events:
            for event in engine.events(now_ms=now_ms):
                if type(event) is Complete:
                    if event.status in _WARNINGS:
                        self.warn(event.status, _WARNINGS[event.status])
                    wake = self.waiters.get(event.handle)
                    if wake is not None:
                        wake(event)
                        del self.waiters[event.handle]  # last, or an interrupt could strand it
                elif type(event) is Send:
                    self._send(event, now_ms)
                elif isinstance(event, Resolve):
                    self.start_lookup()
                elif isinstance(event, ChangePort):
                    engine.port_changed(self._change_port(), now_ms=now_ms)
                else:
                    self._close_sockets(self._old_sockets)
        # A timer that is set too early is left alone: it costs less to fire than to move.
        if engine.tick_by_ms < self.armed_ms:
            self.armed_ms = engine.tick_by_ms
            self.arm(self.armed_ms)

    def warn(self, topic: object, message: str) -> None:
        if line := self._throttle.admit(topic, message, self.now_ms()):
            self.log(line)

    # Closing

    def start_closing(self, engine: Engine, now_ms: float) -> int:
        """The `Start` of a graceful close."""
        self.session.closed = True
        self.waiting_room.close()
        return engine.close(now_ms=now_ms)

    def abort(self) -> None:
        """End every call and give everything back. It may be repeated."""
        self.session.closed = True
        self.waiting_room.close()
        now_ms = self.now_ms()
        self.engine.abort(now_ms=now_ms)
        self.pump(now_ms)
        self.release()

    def abort_soon(self) -> None:
        self.run_soon(self.abort)

    def abort_from_any_thread(self) -> None:
        if self.is_current():
            self.abort()
        else:
            self.abort_soon()

    def retire(self) -> None:
        """Make way for the driver of another process or loop."""
        if self.pid == os.getpid():
            for handle in self.waiters:
                self.engine.cancel(handle)
            self.fail_waiters(RCLIENT_ERR_CONFIG)
            self.release()
        elif self.engine is self.session.engine:
            self.session.replace_engine()
            self.release_after_fork()

    def fail_waiters(self, status: int) -> None:
        while self.waiters:
            handle, wake = self.waiters.popitem()
            wake(Complete(handle, status, None, may_have_charged=True))

    def release(self) -> None:
        self.released = True
        self._batch_room = self._batch_size = 0
        self.armed_ms = inf
        self.arm(inf)
        self.close_all_sockets()

    def release_after_fork(self) -> None:
        # The poller is shared with the parent, so unwatching here would deafen it.
        self.released = True
        for sock in (*self._old_sockets, *self._sockets.values()):
            sock.close()

    def close_all_sockets(self) -> None:
        self._old_sockets += self._sockets.values()
        self._sockets.clear()
        self._close_sockets(self._old_sockets)

    # Sockets

    def _send(self, send: Send, emitted_ms: float) -> None:
        first = True
        for endpoint in send.endpoints:
            try:
                sock = self._sockets.get(endpoint.family) or self._open_first(endpoint.family)
                now_ms = self.now_ms()
                if now_ms - emitted_ms > _NOTABLE_DELAY_MS and first:
                    send = self.engine.send_delayed(send, now_ms=now_ms)
                if now_ms >= send.not_after_ms:
                    return
                first = False
                sock.sendto(send.data, endpoint.address)
            except Exception as error:  # not only OSError: a user's resolver made the address
                if not is_loss(error):
                    self.engine.send_failed(send, endpoint, now_ms=self.now_ms())
                    self.warn("send", f"can't send to {endpoint.address}: {error}")

    def _read(self, sock: socket.socket, now_ms: float, until_empty: bool) -> None:
        receive_datagram = self.engine.receive_datagram
        for _ in range(self._reads_per_pass):
            try:
                data = sock.recv(_READ_SIZE)
            except BlockingIOError:
                return
            except OSError:
                continue  # an ICMP error about some earlier datagram, which is only loss
            if not receive_datagram(data, now_ms=now_ms) and not until_empty:
                return

    def _open_first(self, family: int) -> socket.socket:
        sock = open_socket(self.make_socket, family, [0])
        self._use({family: sock})
        return sock

    def _change_port(self) -> bool:
        fresh: dict[int, socket.socket] = {}
        try:
            for family, old in self._sockets.items():
                ports = steering_ports(old.getsockname()[1])
                fresh[family] = open_socket(self.make_socket, family, ports)
        except Exception as error:
            for sock in fresh.values():
                sock.close()
            self.warn("steering", f"keeping the source port, as no other can be bound: {error}")
            return False
        self._old_sockets += self._sockets.values()
        self._use(fresh)
        return True

    def _use(self, sockets: dict[int, socket.socket]) -> None:
        self._sockets.update(sockets)
        for sock in sockets.values():
            self.watch(sock)
        if sizes := [receive_buffer_size(sock) for sock in self._sockets.values()]:
            self.engine.set_receive_buffer(min(sizes))
            # No more than the buffer can hold, so that a flood can't starve the loop.
            self._reads_per_pass = max(sizes) // _SMALLEST_BUFFERED_DATAGRAM + 1

    def _close_sockets(self, sockets: list[socket.socket]) -> None:
        while sockets:
            sock = sockets.pop()
            self.unwatch(sock)
            sock.close()

    # Discovery

    def start_lookup(self) -> None:
        engine = self.engine

        def look_up() -> None:
            found = self.session.find_servers()
            self.run_soon(lambda: self._on_lookup_done(engine, found))

        self.lookup_running = True
        try:
            self.run_in_worker(look_up)
        except RuntimeError as error:  # no thread can be started
            self._use_lookup(error)

    def _on_lookup_done(self, engine: Engine, found: list[ServerEndpoint] | Exception) -> None:
        if engine is self.engine and not self.released:
            self._use_lookup(found)
            self.pump(self.now_ms())

    def _use_lookup(self, found: list[ServerEndpoint] | Exception) -> None:
        self.lookup_running = False
        if found and not isinstance(found, Exception):
            try:
                self.engine.set_endpoints(found, now_ms=self.now_ms())
                return
            except (TypeError, ValueError) as error:
                found = error
        self.engine.resolve_failed(now_ms=self.now_ms())
        cause = f"{type(found).__name__}: {found}" if found else "the resolver returned none"
        self.warn("lookup", f"found no servers for {self.session.dns_srv}: {cause}")


class SyncDriver(Driver):
    @abstractmethod
    def call(self, start: Start) -> Complete:
        """Start a call and wait for its outcome. Any exception meanwhile cancels it."""

    def wait_for(self, signal: Any, seconds: float) -> None:
        """Sleep until the signal is set, or for `seconds`."""
        signal.wait(seconds)

    def start_afresh(self) -> None:
        """An exception from a signal handler has caught the engine half-way through a step."""
        self.session.replace_engine()
        self.engine = self.session.engine
        self.lookup_running = False
        self.armed_ms = inf
        self.arm(inf)
        self.fail_waiters(RCLIENT_ERR_TIMEOUT)
        self.close_all_sockets()


class AsyncDriver(Driver):
    @abstractmethod
    async def call(self, start: Start) -> Complete:
        """Start a call and wait for its outcome. It is a checkpoint."""

    @abstractmethod
    async def wait_for(self, signal: Any, seconds: float) -> None:
        """Sleep until the signal is set, or for `seconds`."""

    async def checkpoint(self) -> None:
        """Let other tasks run, for a call that ends without asking the engine."""
        await self.wait_for(self.new_signal(), 0)


def _ignore(outcome: Complete) -> None:
    pass
