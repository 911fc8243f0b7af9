"""The cluster's one thread, which waits for sockets and timers.

The thread, its locks and its sockets are the operating system's own, even after gevent has patched
the standard library. So the cluster answers whatever the application's runtime is doing.
"""

import os
import select
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from heapq import heappop, heappush
from itertools import count
from math import ceil
from operator import itemgetter
from socket import AF_INET, AF_INET6, SO_RCVBUF, SOCK_DGRAM, SOL_SOCKET
from typing import TYPE_CHECKING

from .._runtimes.base import Callback
from .._unpatched import unpatched

_RECEIVE_BUFFER_SIZES = (16 << 20, 4 << 20, 1 << 20)
_MAX_WAIT_S = 1.0

if TYPE_CHECKING:
    from socket import SocketType

    RawSocket = SocketType
else:
    RawSocket = unpatched("socket", "SocketType")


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
        with suppress(OSError):
            sock.setsockopt(SOL_SOCKET, SO_RCVBUF, size)
            break
    return sock


class Loop:
    """Other threads may use it, and what its callbacks use, only inside `paused`.

    A callback's `OSError` is ignored, as it means no more than a lost datagram.
    """

    def __init__(self) -> None:
        self.running = False
        self._pid = os.getpid()
        self._turn = unpatched("_thread", "allocate_lock")()
        # Locks are not fair. Whoever holds this one has the next turn, however busy the thread is.
        self._next_turn = unpatched("_thread", "allocate_lock")()
        self._thread_alive = unpatched("_thread", "allocate_lock")()
        self._readers: dict[int, tuple[int, Callback, RawSocket]] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._timer_numbers = count()
        # select() can't take descriptors over 1,023, but Windows has nothing else.
        self._poll = unpatched("select", "poll")() if hasattr(select, "poll") else None
        self._select = unpatched("select", "select")

    def start(self) -> None:
        self._pid = os.getpid()
        self._waker = bind_udp("127.0.0.1", 0)
        self.add_reader(self._waker, lambda: self._waker.recv(1))
        self.running = True
        self._thread_alive.acquire()
        unpatched("_thread", "start_new_thread")(self._run, ())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold the thread between two turns, where it waits on no socket."""
        if os.getpid() != self._pid:
            raise RuntimeError("only the process that started a LocalCluster can control it")
        with self._next_turn:
            if self.running:
                self._waker.sendto(b"!", self._waker.getsockname())
            with self._turn:
                yield

    def close(self) -> None:
        is_child = os.getpid() != self._pid  # which has the sockets, but not the thread
        with nullcontext() if is_child else self.paused():
            self.running = False
            while self._readers:
                self._readers.popitem()[1][2].close()
            self._timers.clear()
        if not is_child:
            with self._thread_alive:  # a program that exits while the thread is in a hub can crash
                pass

    def add_reader(self, sock: RawSocket, on_readable: Callback, rank: int = 0) -> None:
        """Of the sockets that are readable together, lower ranks are served first."""
        self._readers[sock.fileno()] = rank, on_readable, sock
        if self._poll:
            self._poll.register(sock.fileno(), select.POLLIN)

    def close_reader(self, sock: RawSocket) -> None:
        if self._readers.pop(sock.fileno(), None) and self._poll:
            self._poll.unregister(sock.fileno())
        sock.close()

    def call_later(self, delay_s: float, callback: Callback) -> None:
        heappush(self._timers, (time.monotonic() + delay_s, next(self._timer_numbers), callback))

    def _run(self) -> None:
        try:
            while self.running:
                self._take_turn()
            # gevent's sockets start a hub in their thread, and nothing else closes its descriptors.
            if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("socket"):
                sys.modules["gevent"].get_hub().destroy()
        finally:
            self._thread_alive.release()

    def _take_turn(self) -> None:
        with self._next_turn:
            self._turn.acquire()
        try:
            for callback in self._wait_for_work() if self.running else ():
                with suppress(OSError):
                    callback()
        finally:
            self._turn.release()

    def _wait_for_work(self) -> Iterator[Callback]:
        """Each readable socket comes once, so that a flood at one can't starve the others."""
        timers = self._timers
        wait_s = _MAX_WAIT_S
        if timers:
            wait_s = min(wait_s, max(0, timers[0][0] - time.monotonic()))
        if self._poll:
            ready = [descriptor for descriptor, _ in self._poll.poll(ceil(wait_s * 1000))]
        else:
            ready = self._select(list(self._readers), (), (), wait_s)[0]
        for _, on_readable, _ in sorted(map(self._readers.__getitem__, ready), key=itemgetter(0)):
            yield on_readable
        while timers and timers[0][0] <= time.monotonic():
            yield heappop(timers)[2]
