"""Judges a driver: what it does on its host, against what its engine asked and was told.

The host reports each send and read here, and the engine's monitor each input and event. A fault
that is found inside a send or a read is kept until the driver's next input or wait, since a
driver would take an exception there for a failure of the network.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from math import inf
from typing import Any

from .._values import ServerEndpoint
from ..engine import Send
from ._network import Network

JUNK = b"junk".ljust(1201, b".")
"""One byte over the protocol's limit, so that a short read cuts it."""

DEFAULT_SLACK_MS = 1.0  # real timers round up to a whole millisecond
# Over twice what a socket buffer of 4 MB holds.
_MOST_READS_IN_A_PASS = 20_000
_MOST_SPINS = 1000

_Route = tuple[bytes, tuple[Any, ...]]


@dataclass(slots=True)
class _DueSend:
    handle: int
    taken_ms: float
    not_after_ms: float


class Conduct:
    def __init__(self, network: Network, client: int) -> None:
        self.inbox: deque[tuple[float, bytes]] = deque()
        """The datagrams that wait in the host's socket, each with its time of arrival."""

        self.slack_ms: float | None = None
        """How late the driver may be. It is `None` until the host has an engine to judge by."""

        self.reads_in_pass = 0
        self.spins = 0
        """The waits in a row that were for a time already come, with no event between them."""

        self._network = network
        self._client = client
        self._found: tuple[str, str] | None = None
        self._due_sends: dict[_Route, _DueSend] = {}
        self._asked_routes: set[_Route] = set()
        self._last_icmp_route: _Route | None = None
        self._unpassed: list[bytes] = []
        self._read: set[bytes] = {JUNK}

    # From the host

    def sent(self, data: bytes, address: tuple[Any, ...], *, met_icmp_error: bool) -> None:
        route = data, address
        self._due_sends.pop(route, None)
        self._last_icmp_route = route if met_icmp_error else None
        if self.slack_ms is not None and route not in self._asked_routes:
            self._found = "same-bytes", f"no Send asked for these {len(data)} bytes to {address}"

    def read(self, data: bytes) -> None:
        self.reads_in_pass += 1
        if self.slack_ms is None:
            return
        if self.reads_in_pass > _MOST_READS_IN_A_PASS:
            raise self._violation(
                "bounded-reads", f"a flood holds the driver for {_MOST_READS_IN_A_PASS:,} reads"
            )
        if data and data is not JUNK:  # a driver may drop what can't be a reply
            self._unpassed.append(data)
            self._read.add(data)

    def waits(self, until_ms: float | None) -> None:
        """A driver that spins lets no virtual time pass, so it would never be found late."""
        self.spins = self.spins + 1 if until_ms is not None and until_ms <= self.now_ms else 0
        if self.spins > _MOST_SPINS and self.slack_ms not in (None, inf):
            raise self._violation(
                "ticks-on-time",
                f"the driver has waited {_MOST_SPINS:,} times for a time that has come already: "
                "it must tick then, and take the engine's events",
            )

    def raise_if_found(self) -> None:
        if self._found:
            found, self._found = self._found, None
            raise self._violation(*found)

    # From the engine

    def input_at(self, now_ms: float) -> None:
        self.raise_if_found()
        if now_ms > self.now_ms + DEFAULT_SLACK_MS:
            raise self._violation(
                "monotonic-clock", f"now_ms is {now_ms}, ahead of the host's {self.now_ms:g}"
            )
        for route, send in list(self._due_sends.items()):
            if self._is_late(send.taken_ms, min(self.now_ms, send.not_after_ms)):
                raise self._never_sent(route)
            if self.now_ms >= send.not_after_ms:
                del self._due_sends[route]

    def require_on_time(self, what: str, due_ms: float) -> None:
        if self._is_late(due_ms, self.now_ms):
            raise self._violation(
                "ticks-on-time", f"{what} due at {due_ms:g} ms, and it is now {self.now_ms:g} ms"
            )

    def asked(self, send: Send) -> None:
        for endpoint in send.endpoints:
            route = send.data, endpoint.address
            self._asked_routes.add(route)
            self._due_sends[route] = _DueSend(send.handle, self.now_ms, send.not_after_ms)

    def send_failed(self, send: Send, endpoint: ServerEndpoint) -> None:
        route = send.data, endpoint.address
        self._due_sends.pop(route, None)
        if route == self._last_icmp_route:
            raise self._violation(
                "icmp-is-loss", f"an ICMP error is reported as a failed send of #{send.handle}"
            )

    def excuse(self, handles: Collection[int] | None) -> None:
        """These calls need no more sends. `None` is for an interrupt, which can lose anything."""
        if handles is None:
            self._unpassed.clear()
        self._due_sends = {
            route: send
            for route, send in self._due_sends.items()
            if handles is not None and send.handle not in handles
        }

    def passed_on(self, data: bytes) -> None:
        if data in self._unpassed:
            self._unpassed.remove(data)
        elif data not in self._read and JUNK.startswith(data) and data:
            raise self._violation(
                "whole-datagrams", f"a datagram of {len(JUNK):,} bytes is cut to {len(data):,}"
            )
        elif data not in self._read and self._unpassed:
            raise self._violation(
                "same-bytes", f"the engine is given {len(data)} bytes that the host never received"
            )

    def ticked(self, now_ms: float, *, has_calls: bool) -> None:
        self.reads_in_pass = 0
        self._require_all_passed_on()
        if has_calls and self.inbox and self.inbox[0][0] <= now_ms:
            raise self._violation(
                "reads-first",
                f"the tick is for {now_ms:g} ms, and a datagram has waited unread since "
                f"{self.inbox[0][0]:g} ms",
            )

    def require_nothing_left(self) -> None:
        self.input_at(self.now_ms)
        self._require_all_passed_on()
        if self._due_sends:
            raise self._never_sent(next(iter(self._due_sends)))

    @property
    def now_ms(self) -> float:
        return self._network.scheduler.now_ms

    def _require_all_passed_on(self) -> None:
        if self._unpassed:
            raise self._violation("passes-on", "a datagram was read, and not given to the engine")

    def _never_sent(self, route: _Route) -> BaseException:
        send, node = self._due_sends[route], self._network.servers.by_address.get(route[1])
        return self._violation(
            "sends-made",
            f"#{send.handle} was to go to {node.name if node else route[1]} at "
            f"{send.taken_ms:g} ms, and has not been sent",
        )

    def _is_late(self, due_ms: float, now_ms: float) -> bool:
        """What falls due in a stall, or just before one, is due when that ends."""
        slack_ms = (self.slack_ms or 0) + 1e-6
        if now_ms <= due_ms + slack_ms:
            return False
        for start_ms, stall in self._network.stalls:
            if start_ms <= due_ms + slack_ms and stall.concerns(self._client):
                due_ms = max(due_ms, stall.end_ms)
        return now_ms > due_ms + slack_ms

    def _violation(self, invariant: str, detail: str) -> BaseException:
        return self._network.timeline._violation(invariant, detail)
