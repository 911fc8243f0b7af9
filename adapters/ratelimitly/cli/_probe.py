"""Timing each endpoint on its own, however slow, without touching the user's buckets."""

import os
import socket
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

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

from .._stores.service.side_by_side import Job, run_side_by_side

_PROBE_GAP_S = 0.03
_CLOSED_PORT_WAIT_S = 1.0
_READ_SIZE = 2048


@dataclass
class Measurement:
    endpoint: ServerEndpoint
    sent: int = 0
    round_trips_ms: list[float] = field(default_factory=list)
    answered_as: int | None = None
    clock_offset_ms: float = 0  # how far this machine is ahead of the server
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

    @property
    def address(self) -> str:
        host, port, *_ = self.endpoint.address
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def measure(
    auth_info: AuthKeyInfo, endpoints: Sequence[ServerEndpoint], probes: int, timeout_s: float
) -> list[Measurement]:
    """Send `probes` requests to each endpoint, and wait up to `timeout_s` after the last."""
    jobs = [Job(partial(_Prober(auth_info, it).measure, probes, timeout_s)) for it in endpoints]
    run_side_by_side(jobs, lambda: all(job.ended for job in jobs), inf)
    return [job.result or Measurement(it) for job, it in zip(jobs, endpoints, strict=True)]


class _Prober:
    """One endpoint's engine. Its clock stands still, so no reply is too late to be timed."""

    def __init__(self, auth_info: AuthKeyInfo, endpoint: ServerEndpoint) -> None:
        self._seen = Measurement(endpoint)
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

    def measure(self, probes: int, timeout_s: float) -> Measurement:
        seen, endpoint = self._seen, self._seen.endpoint
        try:
            # A reply may come from any address, but only a connected socket hears of a closed port.
            with socket.socket(endpoint.family, socket.SOCK_DGRAM) as sock, suppress(TimeoutError):
                sock.settimeout(min(timeout_s, _CLOSED_PORT_WAIT_S))
                sock.connect(endpoint.address)
                sock.send(self._next_probe().data)
                sock.recv(_READ_SIZE)
            with socket.socket(endpoint.family, socket.SOCK_DGRAM) as sock:
                while seen.sent < probes:
                    probe = self._next_probe()
                    self._sent_at[probe.handle] = time.perf_counter()
                    sock.sendto(probe.data, endpoint.address)
                    seen.sent += 1
                    self._read_replies(sock, _PROBE_GAP_S if seen.sent < probes else timeout_s)
        except ConnectionError:
            seen.port_closed = True
        except OSError as error:
            seen.send_error = error.strerror or str(error)
        return seen

    def _next_probe(self) -> Send:
        self._engine.submit([self._limit], now_ms=0)
        return next(event for event in self._engine.events(now_ms=0) if isinstance(event, Send))

    def _read_replies(self, sock: socket.socket, seconds: float) -> None:
        """Until every probe has its reply, or the time is up."""
        give_up_at = time.monotonic() + seconds
        with suppress(TimeoutError):
            while self._sent_at and (left_s := give_up_at - time.monotonic()) > 0:
                sock.settimeout(left_s)
                self._record(sock.recv(_READ_SIZE))

    def _record(self, data: bytes) -> None:
        seen, arrived = self._seen, time.perf_counter()
        self._engine.receive_datagram(data, now_ms=0)
        done = next((e for e in self._engine.events(now_ms=0) if isinstance(e, Complete)), None)
        if done is None or done.result is None or done.handle not in self._sent_at:
            seen.invalid_replies += 1
            return
        round_trip_ms = (arrived - self._sent_at.pop(done.handle)) * 1000
        seen.round_trips_ms.append(round_trip_ms)
        seen.answered_as = done.result.server_id
        seen.clock_offset_ms = time.time() * 1000 - round_trip_ms / 2 - read_header(data).unix_ms
