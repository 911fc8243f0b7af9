"""The cluster's one thread: it waits for sockets and timers, and runs other threads' commands.

Its thread, locks and sockets are the operating system's own, even after gevent has patched the
standard library. So the cluster answers whatever the application's runtime is doing.
"""

import os
import select
import sys
import time
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import ceil
from socket import AF_INET, AF_INET6, SO_RCVBUF, SOCK_DGRAM, SOL_SOCKET
from typing import TYPE_CHECKING, Any, TypeVar

from .._unpatched import unpatched

_T = TypeVar("_T")

_RECEIVE_BUFFER_SIZES = (16 << 20, 4 << 20, 1 << 20)
_MAX_TIMERS = 100_000
_MAX_WAIT_S = 1.0


if TYPE_CHECKING:
    from socket import SocketType, socket

    RawSocket = SocketType
    Listener = socket
else:
    RawSocket = unpatched("socket", "SocketType")
    Listener = unpatched("socket", "socket")


def accept(listener: Listener) -> RawSocket:
    """Once gevent has patched, even an unpatched listener returns one of gevent's sockets."""
    connection = RawSocket(fileno=listener.accept()[0].detach())
    connection.setblocking(False)
    return connection


def _destroy_hub() -> None:
    """gevent's sockets start a hub in their thread, and nothing else closes its descriptors."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("socket"):
        sys.modules["gevent"].get_hub().destroy()


def family_of(host: str) -> int:
    return AF_INET6 if ":" in host else AF_INET


def bind_udp(host: str, port: int) -> RawSocket:
    sock = RawSocket(family_of(host), SOCK_DGRAM)
    try:
        sock.bind((host, port))
    except OSError:
        sock.close()
        raise
    sock.setblocking(False)
    for size in _RECEIVE_BUFFER_SIZES:  # Linux caps the size by itself; the BSDs refuse
        try:
            sock.setsockopt(SOL_SOCKET, SO_RCVBUF, size)
        except OSError:
            continue
        break
    return sock


def send_or_lose(sock: RawSocket, data: bytes, address: Any) -> None:
    try:  # noqa: SIM105 - suppress() is slow for a line that runs for every reply
        sock.sendto(data, address)
    except OSError:
        pass


class Loop:
    """Only `start`, `call` and `close` are for other threads."""

    def __init__(self) -> None:
        self.running = False
        self._pid = os.getpid()
        self._new_lock = unpatched("_thread", "allocate_lock")
        self._one_caller = self._new_lock()
        self._thread_alive = self._new_lock()
        self._commands: list[Callable[[], None]] = []
        self._readers: dict[int, tuple[int, Callable[[], None], RawSocket]] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = count()
        # select() can't take descriptors over 1,023, but Windows has nothing else.
        self._poll = unpatched("select", "poll")() if hasattr(select, "poll") else None
        self._select = unpatched("select", "select")

    def start(self) -> None:
        self._pid = os.getpid()
        self._doorbell = bind_udp("127.0.0.1", 0)
        self.add_reader(self._doorbell, self._answer_doorbell)
        self.running = True
        self._thread_alive.acquire()
        unpatched("_thread", "start_new_thread")(self._run, ())

    def call(self, function: Callable[[], _T]) -> _T:
        """Run `function` between datagrams, or right here when the thread is not running."""
        if os.getpid() != self._pid:
            raise RuntimeError("only the process that started a LocalCluster can control it")
        with self._one_caller:
            return self._call_in_thread(function) if self.running else function()

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child has the sockets, but not the thread
            self.call(lambda: setattr(self, "running", False))
            with self._thread_alive:
                pass
        self.running = False
        while self._readers:
            self._readers.popitem()[1][2].close()
        self._timers.clear()

    def add_reader(self, sock: RawSocket, on_readable: Callable[[], None], rank: int = 0) -> None:
        """Of the sockets that are readable together, lower ranks are served first."""
        self._readers[sock.fileno()] = rank, on_readable, sock
        if self._poll:
            self._poll.register(sock.fileno(), select.POLLIN)

    def close_reader(self, sock: RawSocket) -> None:
        if self._readers.pop(sock.fileno(), None) and self._poll:
            self._poll.unregister(sock.fileno())
        sock.close()

    def call_later(self, delay_s: float, function: Callable[[], None]) -> None:
        """Beyond a bound the call is dropped, as a full link would drop a datagram."""
        if len(self._timers) < _MAX_TIMERS:
            heappush(
                self._timers, (time.monotonic() + delay_s, next(self._timer_numbers), function)
            )

    def _call_in_thread(self, function: Callable[[], _T]) -> _T:
        results: list[_T] = []
        errors: list[Exception] = []
        done = self._new_lock()

        def command() -> None:
            try:
                results.append(function())
            except Exception as error:
                errors.append(error)
            done.release()

        done.acquire()
        self._commands.append(command)
        send_or_lose(self._doorbell, b"!", self._doorbell.getsockname())
        while not done.acquire(timeout=_MAX_WAIT_S):
            if not self._thread_alive.locked() and not results and not errors:
                raise RuntimeError("the LocalCluster's thread has crashed: see standard error")
        if errors:
            raise errors[0]
        return results[0]

    def _answer_doorbell(self) -> None:
        self._doorbell.recv(1)

    def _run(self) -> None:
        try:
            while self.running:
                self._serve_once()
            _destroy_hub()
        finally:
            self.running = False
            self._thread_alive.release()

    def _serve_once(self) -> None:
        """Give each readable socket one turn, so that a flood at one can't starve the others."""
        timers = self._timers
        wait_s = _MAX_WAIT_S
        if timers:
            wait_s = min(wait_s, max(0, timers[0][0] - time.monotonic()))
        if self._poll:
            ready = [descriptor for descriptor, _ in self._poll.poll(ceil(wait_s * 1000))]
        else:
            ready = self._select(list(self._readers), (), (), wait_s)[0]
        for _, on_readable, _ in sorted(map(self._readers.__getitem__, ready), key=_rank):
            try:  # noqa: SIM105
                on_readable()
            except OSError:
                pass  # nothing to read after all, or Windows reporting an ICMP error
        while timers and timers[0][0] <= time.monotonic():
            heappop(timers)[2]()
        while self._commands:
            self._commands.pop(0)()


def _rank(reader: tuple[int, Callable[[], None], RawSocket]) -> int:
    return reader[0]
