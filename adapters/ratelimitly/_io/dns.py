"""Finding a tenant's servers by SRV lookup. It blocks, so drivers run it in a worker thread."""

from __future__ import annotations

import ipaddress
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ratelimitly_core import ServerEndpoint
from ratelimitly_core._checks import U64_MAX
from ratelimitly_core.engine import MAX_ENDPOINTS, keep_oldest

from .._environment import DNS_SERVER_VARIABLE

if TYPE_CHECKING:
    from dns.message import Message
    from dns.name import Name
    from dns.resolver import Resolver
    from dns.rrset import RRset

# Short enough that a lost query is repeated while the first callers still wait.
_ATTEMPT_SECONDS = 0.8
_SRV_SECONDS = 4.0
_ADDRESS_SECONDS = 1.2
_LOOKUP_SECONDS = 10.0
_EDNS_PAYLOAD = 1232

_Address = tuple[str, float]  # an IP address and its TTL in seconds

# A child forked half-way through another thread's import would wait for that import for ever.
_importing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )


class LookupFailed(OSError):
    """The SRV query got no usable answer."""


@dataclass
class Lookup:
    endpoints: list[ServerEndpoint] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # target, reason


def server_id_from_target(target: str) -> int | None:
    """The id in a target whose first label is `s-<decimal id>`, or `None`."""
    label = target.partition(".")[0]
    digits = label[2:]
    if label[:2] in ("s-", "S-") and len(label) < 64 and digits.isascii() and digits.isdigit():
        return int(digits) if int(digits) <= U64_MAX else None
    return None


def parse_dns_server(text: str) -> tuple[str, int]:
    """Split `host`, `host:port`, `v6` or `[v6]:port`."""
    if not isinstance(text, str):
        raise TypeError(f"dns_server must be a str like '127.0.0.1:53', not {type(text).__name__}")
    host, port = text.strip(), "53"
    if host.startswith("["):
        host, bracket, rest = host[1:].partition("]")
        if rest or not bracket:
            port = rest[1:] if rest.startswith(":") else ""
    elif host.count(":") == 1:
        host, port = host.split(":")
    port_is_valid = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
    if not port_is_valid or len(host.split()) != 1 or "/" in host:
        raise ValueError(
            f"dns_server and {DNS_SERVER_VARIABLE} take host, host:port or [v6]:port, with a port "
            f"from 1 to 65,535, not {text[:80]!r}"
        )
    return host, int(port)


def look_up(domain: str, dns_server: str | None = None) -> Lookup:
    """Ask `dns_server`, or the one in the environment, or the system's. Raises `LookupFailed`."""
    with _importing:
        import dns.exception
        import dns.name
        import dns.rdtypes.ANY.OPT  # these four would load on first sight, outside the lock
        import dns.rdtypes.IN.A
        import dns.rdtypes.IN.AAAA
        import dns.rdtypes.IN.SRV
        import dns.resolver

    give_up_at = time.monotonic() + _LOOKUP_SECONDS
    dns_server = dns_server or os.environ.get(DNS_SERVER_VARIABLE, "").strip()
    name = f"_ratelimitly._udp.{domain}"
    try:
        resolver = _make_resolver(dns_server)
        answer = resolver.resolve(dns.name.from_text(name), "SRV", lifetime=_SRV_SECONDS)
    except (dns.exception.DNSException, OSError, ValueError) as error:
        raise LookupFailed(f"the SRV lookup of {name} failed: {error}") from error

    found = Lookup()
    # Priority and weight mean nothing here, so records that differ only in those are repeats.
    distinct = {(record.target, record.port): record for record in answer}.values()
    records = [(server_id_from_target(record.target.to_text()), record) for record in distinct]
    for server_id, record in sorted(records, key=lambda pair: pair[0] or 0):
        target = record.target.to_text(omit_final_dot=True)
        if server_id is None:
            found.skipped.append((target, "its first label is not s-<server id>"))
        elif not record.port:
            found.skipped.append((target, "its port is 0"))
        elif len(found.endpoints) >= MAX_ENDPOINTS:
            found.skipped.append((target, f"only the oldest {MAX_ENDPOINTS} endpoints are kept"))
        elif addresses := _addresses_of(
            record.target, answer.response, resolver if dns_server else None, give_up_at
        ):
            found.endpoints += [
                _endpoint(
                    host,
                    record.port,
                    server_id,
                    target,
                    min(ttl, answer.chaining_result.minimum_ttl),
                )
                for host, ttl in addresses
            ]
        else:
            found.skipped.append((target, "it has no address"))
    found.endpoints = list(keep_oldest(found.endpoints))
    return found


def _make_resolver(dns_server: str) -> Resolver:
    import dns.nameserver
    import dns.resolver

    resolver = dns.resolver.Resolver(configure=not dns_server)
    if dns_server:
        host, port = parse_dns_server(dns_server)
        try:
            hosts = [str(ipaddress.ip_address(host))]
        except ValueError:
            hosts = ["127.0.0.1"] if _is_localhost(host) else _ask_system(host)
        resolver.nameservers = [dns.nameserver.Do53Nameserver(each, port) for each in hosts]
    resolver.timeout = _ATTEMPT_SECONDS
    resolver.use_edns(0, payload=_EDNS_PAYLOAD)
    return resolver


def _addresses_of(
    target: Name, response: Message, named_server: Resolver | None, give_up_at: float
) -> list[_Address]:
    addresses = [
        address
        for records in response.additional
        if records.name == target
        for address in _addresses_in(records)
    ]
    if addresses:
        return addresses
    host = target.to_text(omit_final_dot=True)
    if _is_localhost(host):
        return [("127.0.0.1", float("inf"))]
    if time.monotonic() > give_up_at:
        return []
    if named_server:
        return _ask_server(named_server, target)
    try:
        return [(address, float("inf")) for address in _ask_system(host)]
    except (OSError, ValueError):
        return []


def _addresses_in(records: RRset) -> list[_Address]:
    from dns.rdataclass import IN
    from dns.rdatatype import AAAA, A

    if records.rdclass != IN or records.rdtype not in (A, AAAA):
        return []
    return [(record.address, records.ttl) for record in records]


def _ask_server(resolver: Resolver, target: Name) -> list[_Address]:
    import dns.exception
    import dns.resolver

    addresses: list[_Address] = []
    for kind in ("A", "AAAA"):
        try:
            answer = resolver.resolve(target, kind, lifetime=_ADDRESS_SECONDS)
        except (dns.resolver.NXDOMAIN, dns.exception.Timeout):
            break
        except (dns.exception.DNSException, OSError):
            continue
        addresses += [(record.address, answer.chaining_result.minimum_ttl) for record in answer]
    return addresses


def _ask_system(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]


def _is_localhost(host: str) -> bool:
    return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def _endpoint(host: str, port: int, server_id: int, target: str, ttl: float) -> ServerEndpoint:
    ttl_ms = int(max(1, ttl) * 1000)
    if ":" in host:
        return ServerEndpoint(socket.AF_INET6, (host, port, 0, 0), server_id, target, ttl_ms)
    return ServerEndpoint(socket.AF_INET, (host, port), server_id, target, ttl_ms)
