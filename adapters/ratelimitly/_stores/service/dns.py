"""Finding a tenant's servers by SRV lookup. It blocks, so drivers run it in a worker thread."""

from __future__ import annotations

import os
import re
import socket
import time
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from ratelimitly_core import ServerEndpoint
from ratelimitly_core.checks import U64_MAX
from ratelimitly_core.engine import MAX_ENDPOINTS, keep_oldest

from ..._environment import DNS_SERVER_VARIABLE, parse_dns_server
from .side_by_side import Job, run_side_by_side

if TYPE_CHECKING:
    from .dns_queries import Address, DnsResolver, Service

_SRV_SECONDS = 5.0
_ADDRESS_SECONDS = 3.0
_LOOKUP_SECONDS = 10.0
# Once there is a server to use, a lookup ends after this long: within a first call's default wait.
_HURRY_SECONDS = 1.5
# Unless the resolver is slow: the other answers get this many times what earlier ones took.
_SLOWNESS_FACTOR = 1.5

NO_ANSWER = "its address lookup got no answer"


class LookupFailed(OSError):
    """The SRV query got no usable answer."""


@dataclass
class Lookup:
    endpoints: list[ServerEndpoint] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # target, reason
    # The ids of listed servers for which an address query got no answer, oldest first. Such a
    # server is in `endpoints` too if another of its queries gave an address.
    unresolved: list[int] = field(default_factory=list)


def server_id_from_target(target: str) -> int | None:
    """The id in a target whose first label is `s-<decimal id>`, or `None`."""
    label = target.partition(".")[0]
    digits = label[2:]
    if label[:2] in ("s-", "S-") and len(label) < 64 and digits.isascii() and digits.isdigit():
        return int(digits) if int(digits) <= U64_MAX else None
    return None


def look_up(domain: str, dns_server: str | None = None, *, patient: bool = False) -> Lookup:
    """Ask `dns_server`, or the one in the environment, or the system's. Raises `LookupFailed`.

    Targets that are much slower than the others are left unresolved, unless it is `patient`.
    """
    started = time.monotonic()
    from .dns_queries import DnsError, DnsResolver

    asked = time.monotonic()
    dns_server = dns_server or os.environ.get(DNS_SERVER_VARIABLE, "").strip()
    name = f"_ratelimitly._udp.{domain}"
    try:
        resolver = DnsResolver(parse_dns_server(dns_server) if dns_server else None)
        services = resolver.services(name, _SRV_SECONDS)
    except (DnsError, OSError, ValueError) as error:
        causes = re.sub(r"(Server [^;]+)(; \1)+", r"\1", str(error))  # dnspython lists each attempt
        raise LookupFailed(f"the SRV lookup of {name} failed: {causes}") from error

    targets = _Targets(services, resolver if dns_server else None)
    listed = time.monotonic()
    stop_at = inf

    def enough() -> bool:
        nonlocal stop_at
        now = time.monotonic()
        if stop_at == inf and not patient and targets.any_has_an_address():
            slowest = max(listed - asked, now - listed)
            stop_at = max(started + _HURRY_SECONDS, listed + _SLOWNESS_FACTOR * slowest)
        return now >= stop_at or targets.are_settled()

    if not targets.are_settled():
        run_side_by_side(targets.queries, enough, asked + _LOOKUP_SECONDS - listed)
    return targets.as_lookup()


class _Targets:
    """An SRV answer's targets, oldest first, and what is known of their addresses so far."""

    def __init__(self, services: list[Service], named_server: DnsResolver | None) -> None:
        self._skipped: list[tuple[str, str]] = []
        self._usable: list[tuple[int, Service]] = []
        for service in services:
            if (server_id := server_id_from_target(service.target)) is None:
                self._skipped.append((service.target, "its first label is not s-<server id>"))
            elif not service.port:
                self._skipped.append((service.target, "its port is 0"))
            else:
                self._usable.append((server_id, service))
        self._usable.sort(key=lambda pair: pair[0])
        self._queries_of = {
            service.target: _address_queries(service, named_server) for _, service in self._usable
        }
        self.queries = [query for each in self._queries_of.values() for query in each]

    def any_has_an_address(self) -> bool:
        return any(self._addresses_of(service) for _, service in self._usable)

    def are_settled(self) -> bool:
        """Whether no further answer could change the endpoints that are kept."""
        count = 0
        for _, service in self._usable:
            if count >= MAX_ENDPOINTS:
                break
            if not all(query.ended for query in self._queries_of[service.target]):
                return False
            count += len(set(self._addresses_of(service)))
        return True

    def as_lookup(self) -> Lookup:
        found = Lookup(skipped=self._skipped.copy())
        for server_id, service in self._usable:
            target = service.target
            if len(found.endpoints) >= MAX_ENDPOINTS:
                reason = f"only the oldest {MAX_ENDPOINTS} endpoints are kept"
                found.skipped.append((target, reason))
                continue
            # Read before the addresses, so that an answer that comes just now is not lost to both.
            unanswered = any(query.result is None for query in self._queries_of[target])
            if unanswered and server_id not in found.unresolved:
                found.unresolved.append(server_id)
            if not (addresses := self._addresses_of(service)):
                found.skipped.append((target, NO_ANSWER if unanswered else "it has no address"))
            found.endpoints += [
                _endpoint(host, service.port, server_id, target, min(ttl, service.ttl))
                for host, ttl in dict.fromkeys(addresses)
            ]
        found.endpoints = list(keep_oldest(found.endpoints))
        return found

    def _addresses_of(self, service: Service) -> list[Address]:
        queries = self._queries_of[service.target]
        return service.addresses or [each for query in queries for each in query.result or ()]


def _address_queries(
    service: Service, named_server: DnsResolver | None
) -> list[Job[list[Address]]]:
    from .dns_queries import system_addresses

    if service.addresses:
        return []
    if named_server is None:
        return [Job(partial(system_addresses, service.target))]
    ask = partial(named_server.addresses, service.target, seconds=_ADDRESS_SECONDS)
    return [Job(partial(ask, kind)) for kind in ("A", "AAAA")]


def _endpoint(host: str, port: int, server_id: int, target: str, ttl: float) -> ServerEndpoint:
    ttl_ms = int(max(1, ttl) * 1000)
    if ":" in host:
        return ServerEndpoint(socket.AF_INET6, (host, port, 0, 0), server_id, target, ttl_ms)
    return ServerEndpoint(socket.AF_INET, (host, port), server_id, target, ttl_ms)
