"""Replicas and a DNS server, started and closed together."""

import ipaddress
import time
from typing import Literal, Self

from ratelimitly_core import InvalidKey, ServerEndpoint, encode_auth_key, parse_auth_key
from ratelimitly_core.checks import U16_MAX, require_int
from ratelimitly_core.engine import MAX_ENDPOINTS

from .._environment import DNS_SERVER_VARIABLE, KEY_VARIABLE, MEMORY, names_memory
from ._keys import new_auth_key
from ._loop import Loop
from ._replica import LocalReplica, Site
from ._responder import Responder

_SERVER_ID_EPOCH_S = 1_735_689_600  # 2025-01-01 UTC
_SERVER_ID_SHIFT = 23


class LocalCluster:
    """Model servers on UDP sockets, which clients find by SRV lookup as they would real ones.

    Use it in `with`, or call `start` and `close`. One native thread serves the replicas and DNS,
    which answers for any domain and forwards no query. Forked children can use a cluster, but only
    the process that started it can control it.

    Args:
        replicas: 1 to 64 servers.
        auth_key: The one key that it serves. The default is a new one.
        auth_type: "aes" or "cookie", for a new key.
        host: One address of this machine. DNS hands it to clients, so it can't be a wildcard.
        port: The first replica's UDP port, and the others take the next ones. 0 picks free ports.
        dns_port: The DNS server's UDP and TCP port.
        dns_ttl_s: The TTL of its records.
        record_charges: Keep every grant for `LocalReplica.charges`. Memory grows with each.
        dns_faults: Allow `LocalReplica.fail_dns` and `delay_dns`. The replicas' names then end in
            `.ratelimitly.test` and not `.localhost`, so only this DNS server knows them.
    """

    def __init__(
        self,
        replicas: int = 3,
        *,
        auth_key: str | None = None,
        auth_type: Literal["aes", "cookie"] | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        dns_port: int = 0,
        dns_ttl_s: int = 1,
        record_charges: bool = False,
        dns_faults: bool = False,
    ) -> None:
        self._replica_count = require_int("replicas", replicas, 1, MAX_ENDPOINTS)
        require_int("port", port, 0, U16_MAX + 1 - replicas)
        self._ports = range(port, port + replicas) if port else [0] * replicas
        self._dns_port = require_int("dns_port", dns_port, 0, U16_MAX)
        try:
            if names_memory(auth_key):
                raise InvalidKey(
                    f"{MEMORY} needs no cluster, and other processes can't reach it. Leave the "
                    "key out to have one made."
                )
            auth_info = parse_auth_key(
                new_auth_key(auth_type or "aes") if auth_key is None else auth_key
            )
        finally:
            del auth_key  # or a traceback's locals would show it
        self._auth_key = encode_auth_key(auth_info)  # without a file's newline or quotes
        if auth_type not in (None, auth_info.auth_type):
            raise ValueError(f"auth_key is of type {auth_info.auth_type!r}: leave auth_type out")
        self._loop = Loop()
        self._site = Site(
            loop=self._loop,
            auth_info=auth_info,
            host=_require_own_address(host),
            dns_ttl_ms=1000 * require_int("dns_ttl_s", dns_ttl_s, 0, 86_400),
            record_charges=record_charges,
            dns_faults=dns_faults,
            next_server_id=self._next_server_id,
        )
        self._last_server_id = 0
        self._replicas: list[LocalReplica] = []

    def start(self) -> Self:
        """Bind the sockets and start answering. A cluster starts once."""
        if self._replicas:
            raise RuntimeError("the LocalCluster has been started before: make a new one")
        try:
            responder = Responder(
                self._loop,
                self._site.host,
                self._dns_port,
                lambda: self.endpoints,
                lambda: {each.endpoint.target: each._dns_fault for each in self._replicas},
            )
            self._replicas = [LocalReplica(self._site, port) for port in self._ports]
            self._loop.start()
        except BaseException:
            self._loop.close()
            raise
        self._dns_port = responder.port
        return self

    def reset(self) -> None:
        """Empty every replica's buckets, trackers, statistics and charges.

        The key, the ports, the ids and any faults stay, so clients go on without a new lookup.
        """
        self._require_started()
        with self._loop.paused():
            for replica in self._replicas:
                replica._empty()

    def close(self) -> None:
        """End the thread and free every port. Statistics and charges stay readable."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self if self._loop.running else self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def auth_key(self) -> str:
        """The key, for `Client(auth_key)`."""
        return self._auth_key

    @property
    def dns_server(self) -> str:
        """The host and port, as `Client(dns_server=)` and `RCLIENT_DNS_SERVER` take it."""
        self._require_started()
        host = self._site.host
        return f"[{host}]:{self._dns_port}" if ":" in host else f"{host}:{self._dns_port}"

    @property
    def environ(self) -> dict[str, str]:
        """The two environment variables that point a client here."""
        return {KEY_VARIABLE: self._auth_key, DNS_SERVER_VARIABLE: self.dns_server}

    @property
    def replicas(self) -> tuple[LocalReplica, ...]:
        """Every replica, running or not, oldest first. A restart moves one to the end."""
        self._require_started()
        return tuple(sorted(self._replicas, key=lambda replica: replica.server_id))

    @property
    def endpoints(self) -> list[ServerEndpoint]:
        """What a lookup finds now, oldest first. A `resolver` that returns it skips DNS."""
        return [replica.endpoint for replica in self.replicas if replica._listed]

    def __repr__(self) -> str:
        state = f"DNS at {self.dns_server}" if self._loop.running else "not running"
        return f"<LocalCluster of {self._replica_count}, {state}>"

    def _require_started(self) -> None:
        if not self._replicas:
            raise RuntimeError("the LocalCluster has not started: use `with`, or call start()")

    def _next_server_id(self) -> int:
        """An id holds the start time. Its low bits keep starts within one second in order."""
        started = int((time.time() - _SERVER_ID_EPOCH_S) * (1 << _SERVER_ID_SHIFT))
        self._last_server_id = max(started, self._last_server_id + 1)
        return self._last_server_id


def _require_own_address(host: str) -> str:
    """DNS hands the address to clients, so a wildcard or a name won't do."""
    if not isinstance(host, str):
        raise TypeError(f"host must be a str, not {type(host).__name__}")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if address is None or address.is_unspecified or address.is_multicast or "%" in host:
        raise ValueError(
            f"host must be one IP address of this machine, such as 127.0.0.1 or ::1, not {host!r}"
        )
    return str(address)
