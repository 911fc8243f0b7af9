"""The engine under Twisted, with SRV discovery by twisted.names and cancellable Deferreds.

Run it with RATELIMITLY_AUTH_KEY and RCLIENT_DNS_SERVER set, as `ratelimitly serve` prints them.
It uses IPv4 only, and the addresses that come with the SRV answer.
"""

import os
import re
import socket
import time
from contextlib import suppress

from twisted.internet import defer, protocol, task
from twisted.names import client, dns

from ratelimitly_core import (
    Complete,
    Decision,
    Engine,
    Limit,
    Resolve,
    Send,
    ServerEndpoint,
    default_request_policy,
    parse_auth_key,
)


def now_ms():
    return time.monotonic() * 1000


def endpoints_in(response):
    answers, _, additional = response
    return [
        ServerEndpoint(
            socket.AF_INET,
            (address.payload.dottedQuad(), srv.payload.port),
            int(server_id[1]),
            str(srv.payload.target),
            max(1, min(srv.ttl, address.ttl)) * 1000,
        )
        for srv in answers
        if srv.type == dns.SRV
        and (server_id := re.match(r"(?i)s-(\d{1,19})\.", str(srv.payload.target)))
        for address in additional
        if address.type == dns.A and address.name == srv.payload.target
    ]


class RateLimitly(protocol.DatagramProtocol):
    def __init__(self, reactor, resolver, auth_key, policy=None):
        self.reactor = reactor
        self.resolver = resolver
        self.engine = Engine(
            parse_auth_key(auth_key),
            policy,
            random_bytes=os.urandom,
            unix_ms=lambda: time.time_ns() // 1_000_000,
        )
        self.waiting = {}
        self.timer = None

    def check(self, *limits):
        """A Deferred that gives a `Decision`, or fails with `NoDecision`."""

        def cancel(_):
            del self.waiting[handle]
            self.engine.cancel(handle)
            self.set_timer()

        handle = self.engine.submit(limits, now_ms=now_ms())
        decided = self.waiting[handle] = defer.Deferred(cancel)
        self.pump()
        return decided.addCallback(Decision, limits)

    def stopProtocol(self):
        self.engine.abort(now_ms=now_ms())
        self.pump()

    def datagramReceived(self, data, sender):
        self.engine.receive_datagram(data, now_ms=now_ms())
        self.set_timer()  # and no pump yet: Twisted is still reading the replies that wait

    def on_timer(self):
        # Twisted runs timers before it reads, so after a stall the replies are still in the socket.
        now = now_ms()
        self.transport.doRead()
        self.engine.tick(now_ms=now)
        self.pump()

    def pump(self):
        for event in self.engine.events(now_ms=now_ms()):
            if isinstance(event, Send):
                self.send(event)
            elif isinstance(event, Resolve):
                self.look_up(event.name)
            elif isinstance(event, Complete) and (decided := self.waiting.pop(event.handle, None)):
                if event.result is None:
                    decided.errback(event.error())
                else:
                    decided.callback(event.result)
        self.set_timer()

    def set_timer(self):
        if self.timer is not None and self.timer.active():
            self.timer.cancel()
        if (deadline_ms := self.engine.deadline_ms) is not None and self.transport is not None:
            delay = max(0, deadline_ms - now_ms()) / 1000
            self.timer = self.reactor.callLater(delay, self.on_timer)

    def send(self, event):
        for endpoint in event.endpoints:
            try:
                with suppress(BlockingIOError):  # a full buffer is only loss
                    if now_ms() < event.not_after_ms:
                        self.transport.write(event.data, endpoint.address)
            except OSError:
                self.engine.send_failed(event, endpoint, now_ms=now_ms())

    def look_up(self, name):
        found = self.resolver.lookupService(f"_ratelimitly._udp.{name}", timeout=[1, 3])
        found.addCallback(endpoints_in)
        found.addCallback(lambda endpoints: self.engine.set_endpoints(endpoints, now_ms=now_ms()))
        found.addErrback(lambda failure: self.engine.resolve_failed(now_ms=now_ms()))
        found.addCallback(lambda _: self.set_timer())


async def main(reactor):
    host, _, port = os.environ["RCLIENT_DNS_SERVER"].partition(":")
    limiter = RateLimitly(
        reactor,
        client.Resolver(servers=[(host, int(port or 53))]),
        os.environ["RATELIMITLY_AUTH_KEY"],
        default_request_policy(unit_ms=300),
    )
    listening = reactor.listenUDP(0, limiter)
    orders = Limit("orders", "5/minute")
    checks = [limiter.check(orders) for _ in range(8)]
    for decided, outcome in await defer.DeferredList(checks, consumeErrors=True):
        print(outcome if decided else repr(outcome.value))
    await listening.stopListening()


if __name__ == "__main__":
    task.react(main)
