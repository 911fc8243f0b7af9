"""The cluster's DNS server, over UDP and TCP."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from socket import AF_INET6, SO_REUSEADDR, SOCK_STREAM, SOL_SOCKET, socket
from typing import Literal

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from ratelimitly_core import ServerEndpoint

from .._unpatched import unpatched
from ._loop import Loop, RawSocket, bind_udp, family_of

_SERVICE_LABELS = (b"_ratelimitly", b"_udp")
_PLAIN_UDP_SIZE = 512
_EDNS_UDP_SIZE = 1232
_MAX_TCP_SIZE = 0xFFFF
_READ_SIZE = 4096
_PORT_ATTEMPTS = 20

DnsFailure = Literal["timeout", "servfail", "nxdomain"]


@dataclass(frozen=True)
class AddressFault:
    """What happens to the queries for one target's address."""

    failure: DnsFailure | None = None
    delay_s: float = 0


NO_FAULT = AddressFault()


class Responder:
    """`faults` gives each target's fault, by its name."""

    def __init__(
        self,
        loop: Loop,
        host: str,
        port: int,
        endpoints: Callable[[], Sequence[ServerEndpoint]],
        faults: Callable[[], Mapping[str, AddressFault]],
    ) -> None:
        self._loop = loop
        self._endpoints = endpoints
        self._faults = faults
        self._udp, self._listener = _bind_both(host, port)
        self.port: int = self._udp.getsockname()[1]
        loop.add_reader(self._udp, self._serve_datagram)
        loop.add_reader(self._listener, self._accept)

    def _serve_datagram(self) -> None:
        query, sender = self._udp.recvfrom(_READ_SIZE)
        self._respond(query, lambda wire: self._udp.sendto(wire, sender), over_tcp=False)

    def _accept(self) -> None:
        # Once gevent has patched, even an unpatched listener returns one of gevent's sockets.
        connection = RawSocket(fileno=self._listener.accept()[0].detach())
        connection.setblocking(False)
        self._loop.add_reader(connection, partial(self._serve_connection, connection, bytearray()))

    def _serve_connection(self, connection: RawSocket, unread: bytearray) -> None:
        """On a stream, each message follows its length in two bytes."""

        def send(wire: bytes) -> None:
            connection.sendall(len(wire).to_bytes(2) + wire)

        try:
            received = connection.recv(_READ_SIZE)
        except ConnectionError:
            received = b""
        if not received:
            self._loop.close_reader(connection)
        unread += received
        while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
            query = bytes(unread[2:end])
            del unread[:end]
            self._respond(query, send, over_tcp=True)

    def _respond(self, wire: bytes, send: Callable[[bytes], object], *, over_tcp: bool) -> None:
        """Anything that is not a query gets no response."""
        try:
            query = dns.message.from_wire(wire)
            response = dns.message.make_response(query, our_payload=_EDNS_UDP_SIZE)
        except Exception:  # dnspython's parsers raise more than DNSException
            return
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            return
        faults = {target: fault for target, fault in self._faults().items() if fault != NO_FAULT}
        fault = faults.get(_target_of(query.question[0]), NO_FAULT)
        if fault.failure == "timeout":
            return
        if fault.failure:
            response.set_rcode(dns.rcode.from_text(fault.failure))
        else:
            _fill_in(response, query.question[0], self._endpoints())
        # A client asks for an address only if the SRV answer doesn't carry it.
        response.additional = [
            each for each in response.additional if _target_of(each) not in faults
        ]
        udp_size = min(max(query.payload, _PLAIN_UDP_SIZE), _EDNS_UDP_SIZE)
        wire = _to_wire(response, _MAX_TCP_SIZE if over_tcp else udp_size)
        self._loop.call_later(fault.delay_s, partial(send, wire))


def _to_wire(response: dns.message.Message, max_size: int) -> bytes:
    """What doesn't fit whole is marked as truncated, so that the client asks again over TCP."""
    try:
        return response.to_wire(max_size=max_size)
    except dns.exception.TooBig:
        response.answer.clear()
        response.additional.clear()
        response.flags |= dns.flags.TC
        return response.to_wire(max_size=max_size)


def _target_of(records: dns.rrset.RRset) -> str:
    return records.name.canonicalize().to_text(omit_final_dot=True)


def _fill_in(
    response: dns.message.Message, question: dns.rrset.RRset, endpoints: Sequence[ServerEndpoint]
) -> None:
    response.flags |= dns.flags.AA
    addresses = [_address_record(endpoint) for endpoint in endpoints]
    if question.rdclass != dns.rdataclass.IN:
        response.set_rcode(dns.rcode.REFUSED)
    elif question.name.canonicalize().labels[:2] == _SERVICE_LABELS:
        # Any domain will do, so that a program with a dns_srv of its own runs unchanged.
        if question.rdtype == dns.rdatatype.SRV and endpoints:
            targets = [f"0 0 {each.address[1]} {each.target}." for each in endpoints]
            ttl_s = endpoints[0].ttl_ms // 1000
            response.answer.append(dns.rrset.from_text(question.name, ttl_s, "IN", "SRV", *targets))
            response.additional.extend(addresses)
    elif named := [record for record in addresses if record.name == question.name]:
        response.answer.extend(record for record in named if record.rdtype == question.rdtype)
    else:
        response.set_rcode(dns.rcode.NXDOMAIN)


def _address_record(endpoint: ServerEndpoint) -> dns.rrset.RRset:
    kind = "AAAA" if endpoint.family == AF_INET6 else "A"
    name = dns.name.from_text(endpoint.target)
    return dns.rrset.from_text(name, endpoint.ttl_ms // 1000, "IN", kind, endpoint.address[0])


def _bind_both(host: str, port: int) -> tuple[RawSocket, socket]:
    """A UDP socket and a TCP listener on one port. A port that is free for one may not be both."""
    attempts_left = 1 if port else _PORT_ATTEMPTS
    while True:
        listener = unpatched("socket", "socket")(family_of(host), SOCK_STREAM)
        try:
            if os.name == "posix":  # lets a restart keep the port; on Windows it would share it
                listener.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.listen()
            listener.setblocking(False)
            return bind_udp(host, listener.getsockname()[1]), listener
        except OSError as error:
            listener.close()
            attempts_left -= 1
            if not attempts_left:
                raise OSError(
                    error.errno,
                    f"can't listen on {host}, port {port} ({error.strerror}): "
                    "use an address of this machine, and a free port or 0",
                ) from None
