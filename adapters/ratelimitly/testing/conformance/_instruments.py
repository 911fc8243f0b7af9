"""Ways to time a client, and to watch and disturb its sockets and lookups."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ratelimitly_core.testing import read_header

from ..._unpatched import unpatched


def native_sleep(seconds: float) -> None:
    """Blocks the whole thread, even when gevent has patched `time`."""
    unpatched("time", "sleep")(seconds)


def in_native_thread(function: Callable[[], object], *, after: float) -> None:
    def wait_and_call() -> None:
        native_sleep(after)
        function()

    unpatched("_thread", "start_new_thread")(wait_and_call, ())


class Stopwatch:
    def __init__(self) -> None:
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started


@dataclass(frozen=True)
class Sent:
    data: bytes
    address: tuple[Any, ...]
    source_port: int
    at: float

    @property
    def request_id(self) -> bytes:
        return read_header(self.data).request_id


class Tap:
    """A `socket_factory` that records each send. `on_send` may raise, stall, or return "lose"."""

    def __init__(self, on_send: Callable[[Sent], str | None] = lambda sent: None) -> None:
        self.sent: list[Sent] = []
        self.sockets: list[socket.socket] = []
        self.on_send = on_send
        self.on_recv: Callable[[], bytes | None] = lambda: None
        self.on_bind: Callable[[int], None] = lambda port: None

    def __call__(self, family: int, kind: int) -> socket.socket:
        tap = self

        class Tapped(socket.socket):  # made here, since gevent may replace its base
            def sendto(self, data: bytes, address: Any) -> int:  # type: ignore[override]
                sent = Sent(data, address, self.getsockname()[1], time.monotonic())
                tap.sent.append(sent)
                if tap.on_send(sent) != "lose":
                    super().sendto(data, address)
                return len(data)

            def recv(self, size: int, flags: int = 0) -> bytes:
                return tap.on_recv() or super().recv(size, flags)

            def bind(self, address: Any) -> None:
                tap.on_bind(address[1])
                super().bind(address)

        self.sockets.append(Tapped(family, kind))
        return self.sockets[-1]

    @property
    def open_count(self) -> int:
        return sum(sock.fileno() != -1 for sock in self.sockets)


class Resolver:
    """Gives `answer`, or raises it. While `hung`, it blocks its thread as a real lookup would."""

    def __init__(self, answer: object, *, hung: bool = False) -> None:
        self.answer = answer
        self.hung = hung
        self.calls = 0
        self.returned = 0
        self.sleep: Callable[[float], None] = native_sleep

    def __call__(self, dns_srv: str) -> object:
        self.calls += 1
        waited = Stopwatch()
        while self.hung and waited.seconds < 10:
            self.sleep(0.005)
        self.returned += 1
        if isinstance(self.answer, BaseException):
            raise self.answer
        return self.answer
