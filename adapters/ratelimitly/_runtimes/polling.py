"""A runtime without a loop: the thread that waits polls the sockets itself."""

import select
import socket
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from .base import Callback, Flag, SyncRuntime, do_nothing
from .threads import Latch

_LONGEST_POLL_MS = 60_000.0


class Waker:
    """A descriptor that any thread can make readable, to end another's poll."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.descriptor = self._reader.fileno()

    def wake(self) -> None:
        _unless_refused(self._writer.send, b"\0")  # it is full and so readable anyway, or closed

    def clear(self) -> None:
        _unless_refused(self._reader.recv, 4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def _unless_refused(call: Callable[[Any], object], argument: object) -> None:
    try:
        call(argument)
    except OSError as error:
        if error.errno is None:
            raise


class _Select:
    """`select.poll` for Windows. Elsewhere `select` would fail on descriptors over 1023."""

    def __init__(self) -> None:
        self._descriptors: set[int] = set()

    def register(self, descriptor: int, flags: int) -> None:
        self._descriptors.add(descriptor)

    def unregister(self, descriptor: int) -> None:
        self._descriptors.remove(descriptor)

    def poll(self, timeout_ms: float) -> list[tuple[int, int]]:
        ready = select.select(list(self._descriptors), [], [], timeout_ms / 1000)[0]
        return [(descriptor, 0) for descriptor in ready]


def new_poll() -> Any:
    return select.poll() if hasattr(select, "poll") else _Select()


READABLE = getattr(select, "POLLIN", 1)


class PollingRuntime(SyncRuntime):
    """One thread at a time waits in it.

    With no socket to watch, as during the first lookup, that thread sleeps at a latch which
    `call_soon` sets. Otherwise only a waker can end its poll early.
    """

    def __init__(self, poll: Any = None, new_lock: Callable[[], Any] | None = None) -> None:
        super().__init__()
        self._poll = poll or new_poll()
        self._new_lock = new_lock
        self._latch = Latch(new_lock)
        self._watched: dict[int, Callback] = {}
        self._wakers: dict[int, Callback] = {}
        self._soon: dict[Callback, None] = {}
        self._timer_ms = inf
        self._on_due: Callback = do_nothing

    def listen(self, waker: Waker, on_wake: Callback) -> None:
        self._wakers[waker.descriptor] = on_wake
        self._poll.register(waker.descriptor, READABLE)

    def watch(self, sock: socket.socket, on_readable: Callback) -> None:
        self._watched[sock.fileno()] = on_readable
        self._poll.register(sock.fileno(), READABLE)

    def unwatch(self, sock: socket.socket) -> None:
        self._poll.register(sock.fileno(), READABLE)  # as an interrupt may have left it either way
        self._poll.unregister(sock.fileno())
        self._watched.pop(sock.fileno(), None)

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        self._on_due = on_due
        self._timer_ms = at_ms

    def call_soon(self, callback: Callback) -> None:
        self._soon[callback] = None
        self._latch.set()

    def new_signal(self) -> Flag:
        return Flag()

    def wait(self, signal: Flag, seconds: float | None) -> None:
        if seconds is None:
            while not signal.is_set:
                self.run_once()
            return
        until_ms = self.now_ms() + seconds * 1000
        while not signal.is_set and (left_ms := until_ms - self.now_ms()) > 0:
            self.run_once(min(left_ms, _LONGEST_POLL_MS))

    def read_without_polling(self) -> None:
        for on_readable in list(self._watched.values()):
            on_readable()

    def run_once(self, longest_ms: float = _LONGEST_POLL_MS) -> None:
        if self._soon:
            for callback in list(self._soon):
                del self._soon[callback]
                callback()
            return
        timeout_ms = self._timer_ms - monotonic() * 1000.0
        if timeout_ms <= 0.0:
            self._timer_ms = inf
            self._on_due()
            return
        if timeout_ms > longest_ms:
            timeout_ms = longest_ms
        if not self._watched:
            latch = self._latch = Latch(self._new_lock)
            if not self._soon:
                latch.wait(timeout_ms / 1000)
            return
        for descriptor, _ in self._poll.poll(timeout_ms):
            if on_readable := self._watched.get(descriptor) or self._wakers.get(descriptor):
                on_readable()
