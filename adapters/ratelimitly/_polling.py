"""Waiting for sockets in a way that another thread can interrupt."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress


class Poller:
    """Uses `poll`, since `select` fails on descriptors over 1023. Windows has no such limit."""

    poll: Callable[[float], list[tuple[int, int]]]
    """Wait some milliseconds. Returns the descriptors that are ready, each with its flags."""

    def __init__(self) -> None:
        self.sockets: dict[int, socket.socket] = {}
        self._poll_object = select.poll() if hasattr(select, "poll") else None
        self.poll = self._poll_object.poll if self._poll_object else self._select
        self._nudge_in, self._nudge_out = socket.socketpair()
        self._nudge_in.setblocking(False)
        self._nudge_out.setblocking(False)
        if self._poll_object:
            self._poll_object.register(self._nudge_in.fileno(), select.POLLIN)

    def add(self, sock: socket.socket) -> None:
        self.sockets[sock.fileno()] = sock
        if self._poll_object:
            self._poll_object.register(sock.fileno(), select.POLLIN)

    def remove(self, sock: socket.socket) -> None:
        if self.sockets.pop(sock.fileno(), None) and self._poll_object:
            with suppress(KeyError):
                self._poll_object.unregister(sock.fileno())

    def nudge(self) -> None:
        with suppress(OSError):  # full, so it will wake anyway
            self._nudge_out.send(b"\0")

    def clear_nudges(self) -> None:
        with suppress(OSError):
            self._nudge_in.recv(4096)

    def close(self) -> None:
        self._nudge_in.close()
        self._nudge_out.close()

    def _select(self, timeout_ms: float) -> list[tuple[int, int]]:
        try:
            watched = [self._nudge_in.fileno(), *self.sockets]
            ready = select.select(watched, [], [], timeout_ms / 1000)[0]
        except OSError:  # another thread has just closed one of them
            return []
        return [(descriptor, 0) for descriptor in ready]
