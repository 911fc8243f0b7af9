"""Timing each endpoint on its own, however slow, without touching the user's buckets."""

import os
import selectors
import socket
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from ratelimitly_core import (
    AuthKeyInfo,
    Complete,
    Engine,
    Limit,
    Send,
    ServerEndpoint,
    default_request_policy,
)
from ratelimitly_core.testing import read_header

_PROBE_GAP_S = 0.03
_READ_SIZE = 2048


@dataclass
class Measurement:
    endpoint: ServerEndpoint
    sent: int = 0
    round_trips_ms: list[float] = field(default_factory=list)
    answered_as: int | None = None
    clock_offset_ms: float | None = None  # how far this machine is ahead of the server
    invalid_replies: int = 0
    port_closed: bool = False
    send_error: str | None = None

    @property
    def usable(self) -> bool:
        """Whether a client would get decisions here."""
        return bool(self.round_trips_ms) and self.answered_as == self.endpoint.server_id

    @property
    def median_ms(self) -> float:
        return statistics.median(self.round_trips_ms)


class _Prober:
    """One endpoint's engine. Its clock stands still, so no reply is too late to be timed."""

    def __init__(self, auth_info: AuthKeyInfo, endpoint: ServerEndpoint) -> None:
        self.measurement = Measurement(endpoint)
        window_ms = min(1000, auth_info.rate_window_size_ms_max)
        self._limit = Limit("ratelimitly.doctor", f"1/{window_ms}ms").cost(0)
        self._engine = Engine(
            auth_info,
            default_request_policy(min(20, auth_info.dedup_ttl_ms_max // 3)),
            random_bytes=os.urandom,
            unix_ms=lambda: time.time_ns() // 1_000_000,
        )
        # With no id the engine accepts any server, so a wrong id in DNS differs from silence.
        self._engine.set_endpoints([replace(endpoint, server_id=None)], now_ms=0)
        self._sent_at: dict[int, float] = {}

    @property
    def waiting(self) -> bool:
        seen = self.measurement
        return bool(self._sent_at) and (bool(seen.round_trips_ms) or not seen.port_closed)

    def open(self, selector: selectors.BaseSelector, stack: ExitStack) -> None:
        """A reply may come from any address, but only a connected socket hears of a closed port."""
        endpoint = self.measurement.endpoint
        try:
            self._socket = stack.enter_context(socket.socket(endpoint.family, socket.SOCK_DGRAM))
            connected = stack.enter_context(socket.socket(endpoint.family, socket.SOCK_DGRAM))
            connected.connect(endpoint.address)
            connected.send(self._next_probe().data)
        except OSError as error:
            self.measurement.send_error = error.strerror or str(error)
            return
        for sock in (self._socket, connected):
            sock.setblocking(False)
            selector.register(sock, selectors.EVENT_READ, partial(self._read, sock))

    def send(self) -> None:
        seen = self.measurement
        if seen.send_error:
            return
        send = self._next_probe()
        started = time.perf_counter()
        try:
            self._socket.sendto(send.data, seen.endpoint.address)
        except OSError as error:
            seen.send_error = error.strerror or str(error)
        else:
            self._sent_at[send.handle] = started
            seen.sent += 1

    def _next_probe(self) -> Send:
        self._engine.submit([self._limit], now_ms=0)
        return next(event for event in self._engine.events(now_ms=0) if isinstance(event, Send))

    def _read(self, sock: socket.socket) -> None:
        seen = self.measurement
        try:
            data = sock.recv(_READ_SIZE)
        except OSError as error:
            seen.port_closed |= isinstance(error, ConnectionError)
            return
        arrived = time.perf_counter()
        self._engine.receive_datagram(data, now_ms=0)
        done = next((e for e in self._engine.events(now_ms=0) if isinstance(e, Complete)), None)
        if done is None or done.result is None:
            seen.invalid_replies += 1
        elif done.handle in self._sent_at:
            round_trip_ms = (arrived - self._sent_at.pop(done.handle)) * 1000
            seen.round_trips_ms.append(round_trip_ms)
            seen.answered_as = done.result.server_id
            server_unix_ms = read_header(data).unix_ms
            seen.clock_offset_ms = time.time() * 1000 - round_trip_ms / 2 - server_unix_ms


def measure(
    auth_info: AuthKeyInfo, endpoints: Sequence[ServerEndpoint], probes: int, timeout_s: float
) -> list[Measurement]:
    """Send `probes` requests to each endpoint, and wait up to `timeout_s` after the last."""
    probers = [_Prober(auth_info, endpoint) for endpoint in endpoints]
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for prober in probers:
            prober.open(selector, stack)
        for _ in range(probes if selector.get_map() else 0):
            for prober in probers:
                prober.send()
                _read_ready(selector, 0)
            next_at = time.monotonic() + _PROBE_GAP_S
            while (left_s := next_at - time.monotonic()) > 0:
                _read_ready(selector, left_s)
        give_up_at = time.monotonic() + timeout_s
        while (
            any(each.waiting for each in probers) and (left_s := give_up_at - time.monotonic()) > 0
        ):
            _read_ready(selector, left_s)
    return [prober.measurement for prober in probers]


def _read_ready(selector: selectors.BaseSelector, wait_s: float) -> None:
    for key, _ in selector.select(wait_s):
        key.data()
