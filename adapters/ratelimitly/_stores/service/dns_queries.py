"""One DNS question at a time, through dnspython, which is slow to load.

A service client imports this file when it is made, and everything that a question needs loads here.
An import during a lookup would use up the first call's time, and a fork could catch it half done.
"""

from __future__ import annotations

import copy
import encodings.idna  # noqa: F401  (getaddrinfo would load it)
import ipaddress
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf

import dns.exception
import dns.inet
import dns.message
import dns.name
import dns.nameserver
import dns.query
import dns.rcode
import dns.rdata
import dns.rdataclass
import dns.rdatatype
import dns.resolver

DnsError = dns.exception.DNSException
Address = tuple[str, float]  # an IP address and its TTL in seconds

# Short enough that a lost query is repeated while the first callers still wait.
_ATTEMPT_SECONDS = 0.8
_ATTEMPTS_FOR_TCP = 3  # it can't hear a late answer, so it gets this many attempts' time
_EDNS_PAYLOAD = 1232
_OLD_SERVERS_REFUSALS = (dns.rcode.FORMERR, dns.rcode.NOTIMP, dns.rcode.SERVFAIL)
_NO_SUCH_HOST = {
    getattr(socket, name, None) for name in ("EAI_NONAME", "EAI_NODATA", "EAI_ADDRFAMILY")
} - {None}

# dnspython would import each type's module on first sight.
for _kind in ("A", "AAAA", "CNAME", "DNAME", "NS", "OPT", "SOA", "SRV"):
    dns.rdata.get_rdata_class(dns.rdataclass.IN, dns.rdatatype.from_text(_kind))  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Service:
    """An SRV record, with those of its target's addresses that need no further question."""

    target: str
    port: int
    ttl: float
    addresses: list[Address]


class DnsResolver:
    """Asks `server`, a host and a port, or else the system's. Threads may share one."""

    def __init__(self, server: tuple[str, int] | None) -> None:
        self._settings = settings = dns.resolver.Resolver(configure=server is None)
        settings.timeout = _ATTEMPT_SECONDS
        if server:
            self._servers = [(address, server[1]) for address in _addresses_of_server(server[0])]
        else:
            self._servers = [
                (each, settings.port)
                if isinstance(each, str)
                else (each.answer_nameserver(), each.answer_port())
                for each in settings.nameservers
            ]

    def services(self, name: str, seconds: float) -> list[Service]:
        answer = self._resolve(name, "SRV", seconds)
        known: dict[dns.name.Name, list[Address]] = {}
        for records in answer.response.additional:
            if records.rdclass == dns.rdataclass.IN and records.rdtype.name in ("A", "AAAA"):
                addresses = known.setdefault(records.name, [])
                addresses += [(record.address, records.ttl) for record in records]
        # Priority and weight mean nothing here, so records that differ only in those are repeats.
        distinct = dict.fromkeys((record.target, record.port) for record in answer)
        ttl = answer.chaining_result.minimum_ttl
        services = []
        for target, port in distinct:
            host = target.to_text(omit_final_dot=True)
            implied = [("127.0.0.1", inf)] if _is_localhost(host) else []
            services.append(Service(host, port, ttl, known.get(target) or implied))
        return services

    def addresses(self, host: str, kind: str, seconds: float) -> list[Address]:
        """Empty if the server says that there are none. Raises if it doesn't say."""
        try:
            answer = self._resolve(host, kind, seconds)
        except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
            return []
        return [(record.address, answer.chaining_result.minimum_ttl) for record in answer]

    def _resolve(self, name: str, kind: str, seconds: float) -> dns.resolver.Answer:
        resolver = copy.copy(self._settings)
        with ExitStack() as sockets:
            resolver.nameservers = [_DnsExchange(*server, sockets) for server in self._servers]
            return resolver.resolve(dns.name.from_text(name), kind, lifetime=seconds)


class _DnsExchange(dns.nameserver.Do53Nameserver):
    """One question put to one server, which may be slow or old.

    dnspython gives each attempt a new socket, so it never hears a server that takes longer than
    one attempt. Here the attempts share a socket and an id, and an answer to any of them counts.
    """

    def __init__(self, address: str, port: int, sockets: ExitStack) -> None:
        super().__init__(address, port)
        self._sockets = sockets
        self._socket: socket.socket | None = None
        self._query: dns.message.QueryMessage | None = None
        self._edns_id: int | None = None

    def query(
        self,
        request: dns.message.QueryMessage,
        timeout: float,
        source: str | None,
        source_port: int,
        max_size: bool,
        one_rr_per_rrset: bool = False,
        ignore_trailing: bool = False,
    ) -> dns.message.Message:
        if max_size:
            return dns.query.tcp(request, self.address, timeout * _ATTEMPTS_FOR_TCP, self.port)
        if self._query is None:
            self._query = copy.copy(request)
            self._query.use_edns(0, payload=_EDNS_PAYLOAD)
            self._edns_id = self._query.id
        else:
            self._query.use_edns(False)  # some servers meet EDNS with silence
        response = self._ask(self._query, timeout)
        if response.rcode() in _OLD_SERVERS_REFUSALS and response.id == self._edns_id:
            self._query.use_edns(False)
            self._query.id ^= 1  # so that a second copy of the refusal is passed over
            response = self._ask(self._query, timeout)
        return response

    def _ask(self, query: dns.message.QueryMessage, timeout: float) -> dns.message.Message:
        if self._socket is None:
            family = dns.inet.af_for_address(self.address)
            self._socket = self._sockets.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            self._socket.setblocking(False)
        return dns.query.udp(
            query,
            self.address,
            timeout,
            self.port,
            sock=self._socket,
            raise_on_truncation=True,
            ignore_errors=True,
            ignore_unexpected=True,
        )


def system_addresses(host: str) -> list[Address]:
    """Empty if the operating system says that there are none. Raises if it can't say."""
    try:
        return [(address, inf) for address in _ask_system(host)]
    except ValueError:  # no host can have this name
        return []
    except socket.gaierror as error:
        if error.errno in _NO_SUCH_HOST:
            return []
        raise


def _is_localhost(host: str) -> bool:
    return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def _addresses_of_server(host: str) -> list[str]:
    try:
        return [str(ipaddress.ip_address(host))]
    except ValueError:
        return ["127.0.0.1"] if _is_localhost(host) else _ask_system(host)


def _ask_system(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)]
