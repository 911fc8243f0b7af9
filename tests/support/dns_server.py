"""A DNS server on loopback whose every answer a test can script."""

from contextlib import suppress
from functools import partial

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from ratelimitly.local._loop import Loop
from ratelimitly.local._responder import RawSocket, _bind_both


def records(name, kind, *values, ttl=60, rdclass="IN"):
    return dns.rrset.from_text(name, ttl, rdclass, kind, *values)


class ScriptedDns:
    """Answers SRV queries from `srv` and `additional`, and address queries from `zone`.

    `tamper(response, over_tcp)` returns the messages or bytes to send in the answer's place.
    `delay(name, kind)` is the seconds for which that answer is held back.
    `old_answer(query)`, if set, returns what is sent for a query with EDNS.
    It borrows the local cluster's thread, which stays a real one under gevent.
    """

    def __init__(self, host="127.0.0.1"):
        self.srv = []
        self.ttl = 60
        self.additional = []
        self.zone = []
        self.tamper = lambda response, over_tcp: [response]
        self.delay = lambda name, kind: 0
        self.old_answer = None
        self.queries = []  # (name, type, whether over TCP)
        self._loop = Loop()
        self._udp, self._listener = _bind_both(host, 0)
        self.port = self._udp.getsockname()[1]
        self.address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    def __enter__(self):
        self._loop.add_reader(self._udp, self._serve_datagram)
        self._loop.add_reader(self._listener, self._accept)
        self._loop.start()
        return self

    def __exit__(self, *exc_info):
        self._loop.close()

    def _serve_datagram(self):
        query, sender = self._udp.recvfrom(4096)
        for wire in self._answers(query, over_tcp=False):
            self._send(partial(self._udp.sendto, wire, sender))

    def _accept(self):
        connection = RawSocket(fileno=self._listener._accept()[0])
        connection.setblocking(True)
        self._loop.add_reader(connection, lambda: self._serve_connection(connection))

    def _serve_connection(self, connection):
        if query := connection.recv(4096)[2:]:
            for wire in self._answers(query, over_tcp=True):
                self._send(partial(connection.sendall, len(wire).to_bytes(2) + wire))
        else:
            self._loop.close_reader(connection)

    def _send(self, send):
        def send_if_open():
            with suppress(OSError):
                send()

        if seconds := self.delay(*self.queries[-1][:2]):
            self._loop.call_later(seconds, send_if_open)
        else:
            send()

    def _answers(self, wire, *, over_tcp):
        query = dns.message.from_wire(wire)
        question = query.question[0]
        self.queries.append((question.name.to_text(), question.rdtype.name, over_tcp))
        if self.old_answer and query.edns >= 0:
            return self.old_answer(query)
        response = dns.message.make_response(query)
        if question.rdtype == dns.rdatatype.SRV:
            if self.srv:
                response.answer.append(records(question.name, "SRV", *self.srv, ttl=self.ttl))
            response.additional += self.additional
        elif named := [each for each in self.zone if each.name == question.name]:
            response.answer += [each for each in named if each.rdtype == question.rdtype]
        else:
            response.set_rcode(dns.rcode.NXDOMAIN)
        size = 65_535 if over_tcp else max(512, query.payload)
        return [
            each if isinstance(each, bytes) else each.to_wire(max_size=size, prefer_truncation=True)
            for each in self.tamper(response, over_tcp)
        ]
