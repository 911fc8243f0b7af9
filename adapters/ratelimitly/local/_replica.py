"""The server model behind a UDP socket, with the faults that a test can switch on."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from ratelimitly_core import AuthKeyInfo, ServerEndpoint
from ratelimitly_core.checks import require_number
from ratelimitly_core.server import Charge, Replica, ReplicaStatistics

from ._loop import Loop, bind_udp, family_of
from ._responder import NO_FAULT, AddressFault, DnsFailure

_READ_SIZE = 2048  # over the protocol's limit, so that an oversized datagram is seen as one


@dataclass(frozen=True)
class Site:
    """What the replicas of one cluster have in common."""

    loop: Loop
    auth_info: AuthKeyInfo
    host: str
    dns_ttl_ms: int
    record_charges: bool
    dns_faults: bool
    next_server_id: Callable[[], int]


class LocalReplica:
    """One member of `LocalCluster.replicas`. Its methods take effect before they return."""

    _model: Replica
    _dns_fault: AddressFault

    def __init__(self, site: Site, port: int = 0) -> None:
        self._site = site
        self._port = port
        self._has_fixed_port = port != 0
        self._charges: list[Charge] = []
        self._start()

    @property
    def server_id(self) -> int:
        return self._model.server_id

    @property
    def endpoint(self) -> ServerEndpoint:
        return self._endpoint

    @property
    def running(self) -> bool:
        return self._socket.fileno() != -1

    @property
    def charges(self) -> tuple[Charge, ...]:
        """Each request granted, in order and across restarts. It needs `record_charges=True`."""
        if not self._site.record_charges:
            raise RuntimeError("charges are kept only by a LocalCluster(record_charges=True)")
        return tuple(self._charges)

    def statistics(self) -> ReplicaStatistics:
        """An immutable snapshot of the counters since the last start."""
        with self._site.loop.paused():
            return self._model.statistics()

    def stop(self, *, unlist: bool = False) -> None:
        """Close the port, as a crash would. DNS still names the replica unless `unlist` is set."""
        with self._site.loop.paused():
            self._listed = not unlist
            self._site.loop.close_reader(self._socket)

    def restart(self) -> None:
        """Start afresh, stopped or not: a new id (the youngest), empty buckets and no faults."""
        with self._site.loop.paused():
            if not self._site.loop.running:
                raise RuntimeError("the LocalCluster is closed: make a new one")
            self._site.loop.close_reader(self._socket)
            self._start()

    def delay(self, delay_ms: float) -> None:
        """Decide each request on arrival, but hold its reply for `delay_ms`. 0 ends that."""
        self._delay_s = require_number("delay_ms", delay_ms, zero_allowed=True) / 1000

    def mute(self, muted: bool = True) -> None:
        """Go on deciding and charging, but lose every reply. `mute(False)` ends that."""
        self._muted = muted

    def advise_new_port(self, advise: bool = True) -> None:
        """Ask, in every reply, for another source port. `advise_new_port(False)` ends that."""
        self._model.keep_port = not advise

    def fail_dns(self, failure: DnsFailure | None = "timeout") -> None:
        """Fail its address lookups with "timeout", "servfail" or "nxdomain". `None` ends that.

        SRV answers still name the replica. It needs `LocalCluster(dns_faults=True)`.
        """
        self._require_dns_faults()
        if failure is not None and failure not in get_args(DnsFailure):
            raise ValueError(
                f"failure must be 'timeout', 'servfail', 'nxdomain' or None, not {failure!r:.80}"
            )
        self._dns_fault = replace(self._dns_fault, failure=failure)

    def delay_dns(self, delay_ms: float) -> None:
        """Hold the answers to the queries for this replica's address. 0 ends that.

        It needs `LocalCluster(dns_faults=True)`.
        """
        self._require_dns_faults()
        delay_s = require_number("delay_ms", delay_ms, zero_allowed=True) / 1000
        self._dns_fault = replace(self._dns_fault, delay_s=delay_s)

    def __repr__(self) -> str:
        state = "running" if self.running else "stopped"
        return f"<LocalReplica {self.server_id} on port {self._port}, {state}>"

    def _require_dns_faults(self) -> None:
        if not self._site.dns_faults:
            raise RuntimeError("faults in DNS need a LocalCluster(dns_faults=True)")

    def _start(self) -> None:
        site = self._site
        try:
            sock = bind_udp(site.host, self._port)
        except OSError as error:
            if self._has_fixed_port:
                raise OSError(
                    error.errno,
                    f"a replica can't listen on {site.host}, port {self._port} ({error.strerror}): "
                    "start at a port that has a free one for each replica, or at 0",
                ) from None
            sock = bind_udp(site.host, 0)  # the old port was taken while the replica was stopped
        self._socket = sock
        self._port = sock.getsockname()[1]
        self._delay_s = 0.0
        self._muted = False
        self._listed = True
        self._dns_fault = NO_FAULT
        server_id = site.next_server_id()
        self._model = self._new_model(server_id)
        # Both suffixes are reserved, and `localhost` suits clients that ignore our address records.
        # But nobody asks DNS for a name under it, so no fault there would be felt.
        on_localhost = site.host == "127.0.0.1" and not site.dns_faults
        suffix = "localhost" if on_localhost else "ratelimitly.test"
        self._endpoint = ServerEndpoint(
            family_of(site.host),
            sock.getsockname(),
            server_id,
            f"s-{server_id}.{suffix}",
            site.dns_ttl_ms,
        )
        site.loop.add_reader(sock, self._serve_datagram, rank=server_id)

    def _new_model(self, server_id: int) -> Replica:
        return Replica(
            self._site.auth_info,
            server_id,
            random_bytes=os.urandom,
            on_charge=self._charges.append if self._site.record_charges else None,
        )

    def _empty(self) -> None:
        model = self._new_model(self.server_id)
        model.keep_port = self._model.keep_port
        self._model = model
        self._charges.clear()

    def _serve_datagram(self) -> None:
        data, sender = self._socket.recvfrom(_READ_SIZE)
        reply = self._model.receive_datagram(
            data, now_ms=time.monotonic() * 1000, unix_ms=time.time_ns() // 1_000_000
        )
        if reply is None or self._muted:
            return
        if self._delay_s:
            self._site.loop.call_later(self._delay_s, partial(self._socket.sendto, reply, sender))
        else:
            self._socket.sendto(reply, sender)
