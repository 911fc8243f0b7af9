"""The cluster's DNS server, over UDP and TCP."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from socket import AF_INET6, SO_REUSEADDR, SOCK_STREAM, SOL_SOCKET
from typing import Literal, NamedTuple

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

from ._loop import Listener, Loop, RawSocket, accept, bind_udp, family_of, send_or_lose

_SERVICE_LABELS = (b"_ratelimitly", b"_udp")
_PLAIN_UDP_SIZE = 512
_EDNS_UDP_SIZE = 1232
_MAX_QUERY_SIZE = 4096
_MAX_CONNECTIONS = 64
_PORT_ATTEMPTS = 20

DnsFailure = Literal["timeout", "servfail", "nxdomain"]


@dataclass(frozen=True)
class AddressFault:
    """What happens to the queries for one target's address."""

    failure: DnsFailure | None = None
    delay_s: float = 0


NO_FAULT = AddressFault()


class Answer(NamedTuple):
    wire: bytes
    fault: AddressFault


def answer(
    wire: bytes,
    endpoints: Sequence[ServerEndpoint],
    faults: Mapping[str, AddressFault],
    *,
    over_tcp: bool,
) -> Answer | None:
    """The response to a query, or `None` for anything that is not one. `faults` go by target."""
    try:
        query = dns.message.from_wire(wire)
        response = dns.message.make_response(query, our_payload=_EDNS_UDP_SIZE)
    except Exception:  # dnspython's parsers raise more than DNSException
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        return None
    fault = faults.get(_target_of(query.question[0]), NO_FAULT)
    if fault.failure in ("servfail", "nxdomain"):
        response.set_rcode(dns.rcode.from_text(fault.failure))
    else:
        _fill_in(response, query.question[0], endpoints)
    # A client asks for an address only if the SRV answer doesn't carry it.
    response.additional = [
        each for each in response.additional if faults.get(_target_of(each), NO_FAULT) == NO_FAULT
    ]
    udp_size = min(max(query.payload, _PLAIN_UDP_SIZE), _EDNS_UDP_SIZE)
    try:
        return Answer(response.to_wire(max_size=0xFFFF if over_tcp else udp_size), fault)
    except dns.exception.TooBig:
        response.answer.clear()
        response.additional.clear()
        response.flags |= dns.flags.TC
        return Answer(response.to_wire(max_size=0xFFFF), fault)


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


class Responder:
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
        self._unread: dict[RawSocket, bytes] = {}
        self._udp, self._listener = _bind_both(host, port)
        self.port: int = self._udp.getsockname()[1]
        loop.add_reader(self._udp, self._serve_datagram)
        loop.add_reader(self._listener, self._accept)

    def _serve_datagram(self) -> None:
        query, sender = self._udp.recvfrom(_MAX_QUERY_SIZE)
        self._respond(query, lambda wire: send_or_lose(self._udp, wire, sender), over_tcp=False)

    def _respond(self, query: bytes, send: Callable[[bytes], None], *, over_tcp: bool) -> bool:
        """Returns whether it was a query."""
        response = answer(query, self._endpoints(), self._faults(), over_tcp=over_tcp)
        if response is None:
            return False
        if response.fault.failure != "timeout":
            if response.fault.delay_s:
                self._loop.call_later(response.fault.delay_s, partial(send, response.wire))
            else:
                send(response.wire)
        return True

    def _accept(self) -> None:
        connection = accept(self._listener)
        if len(self._unread) >= _MAX_CONNECTIONS:
            self._hang_up(next(iter(self._unread)))
        self._unread[connection] = b""
        self._loop.add_reader(connection, lambda: self._serve_connection(connection))

    def _serve_connection(self, connection: RawSocket) -> None:
        try:
            if self._answer_stream(connection):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self._hang_up(connection)

    def _answer_stream(self, connection: RawSocket) -> bool:
        """Answer the queries that have arrived whole. Returns whether to stay connected."""
        received = connection.recv(_MAX_QUERY_SIZE)
        unread = self._unread[connection] + received
        while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
            was_query = self._respond(unread[2:end], partial(self._send, connection), over_tcp=True)
            if not was_query or connection not in self._unread:
                return False
            unread = unread[end:]
        self._unread[connection] = unread
        return bool(received)

    def _send(self, connection: RawSocket, wire: bytes) -> None:
        try:
            connection.sendall(len(wire).to_bytes(2) + wire)
        except OSError:  # the peer has gone, or asks without reading
            self._hang_up(connection)

    def _hang_up(self, connection: RawSocket) -> None:
        self._unread.pop(connection, None)
        self._loop.close_reader(connection)


def _bind_both(host: str, port: int) -> tuple[RawSocket, Listener]:
    """A UDP socket and a TCP listener on one port. A port that is free for one may not be both."""
    attempts_left = 1 if port else _PORT_ATTEMPTS
    while True:
        listener = Listener(family_of(host), SOCK_STREAM)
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
