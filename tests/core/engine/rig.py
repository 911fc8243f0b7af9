"""An engine on a bench: a virtual clock, seeded randomness, and replies made by hand."""

import random
from functools import cache

from ratelimitly_core import (
    Complete,
    Engine,
    Guard,
    Limit,
    Send,
    ServerEndpoint,
    parse_auth_key,
)
from tests.core import reference

ORDERS = Limit("orders", "100/second")
DATABASE = Guard("database", 50)
OLDEST, MIDDLE, NEWEST = ALL = (100, 200, 300)
UNIX_MS = 1_798_200_000_000
# Not zero, so that adding a time and subtracting it give different results.
ORIGIN_MS = 1_000_000


def endpoint(server_id, host="127.0.0.1", ttl_ms=0, port=None):
    port = port or 1 + (server_id or 0) % 60_000
    return ServerEndpoint(2, (host, port), server_id, f"s-{server_id}.test", ttl_ms)


def endpoints(*server_ids, ttl_ms=0):
    return [endpoint(server_id, ttl_ms=ttl_ms) for server_id in server_ids]


def targets(send):
    return tuple(each.server_id for each in send.endpoints)


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def admitted(events):
    return [send for send in only(Send, events) if send.kind == "request"]


def statuses(events):
    """The status of each call that completed, by handle."""
    completed = only(Complete, events)
    by_handle = {event.handle: event.status for event in completed}
    assert len(by_handle) == len(completed), "a call completed twice"
    return by_handle


@cache
def auth_info(mode="aes", **fields):
    return parse_auth_key(reference.key_text(mode, **fields))


class Rig:
    """Times are counted from the rig's making. With `servers=()` the engine has to look them up."""

    def __init__(self, policy=None, *, servers=ALL, mode="aes", key=None, **options):
        self.mode = mode
        self.time = 0
        self.random_bytes = random.Random(1).randbytes
        sources = {
            "random_bytes": lambda size: self.random_bytes(size),
            "unix_ms": lambda: UNIX_MS + int(self.time),
        }
        self.engine = Engine(key or auth_info(mode), policy, **sources | options)
        if servers:
            self.set_endpoints(endpoints(*servers))
            assert self.events() == []

    @property
    def now_ms(self):
        return ORIGIN_MS + self.time

    @property
    def deadline(self):
        cheap_ms, deadline_ms = self.engine.tick_by_ms, self.engine.deadline_ms
        if deadline_ms is None:
            return None
        assert self.engine.has_events or cheap_ms <= deadline_ms
        return deadline_ms - ORIGIN_MS

    @property
    def statistics(self):
        return self.engine.statistics()

    @property
    def dropped(self):
        return {reason: count for reason, count in self.statistics.dropped.items() if count}

    def __getattr__(self, name):
        """Any engine method that takes `now_ms`, called at the rig's time."""
        method = getattr(self.engine, name)
        return lambda *arguments, **options: method(*arguments, now_ms=self.now_ms, **options)

    def at(self, time):
        assert time >= self.time
        self.time = time
        return self

    def events(self):
        """Take events as a driver would: only when the engine asks, by both of its signals."""
        events = []
        if self.engine.has_events:
            assert self.engine.deadline_ms <= self.now_ms
            events = self.engine.events(now_ms=self.now_ms)
        else:
            assert self.engine.events(now_ms=self.now_ms) == [], "events came unannounced"
        return events

    def tick(self):
        self.engine.tick(now_ms=self.now_ms)
        return self.events()

    def run_until(self, time):
        """Tick at each deadline up to `time`, and return each event with its time."""
        timeline = []
        for _ in range(1000):
            if self.deadline is None or self.deadline > time:
                self.at(time)
                return timeline
            self.at(max(self.time, self.deadline))
            timeline += [(self.time, event) for event in self.tick()]
        raise AssertionError("the deadline does not move on")

    def ask(self, **options):
        return self.submit([ORDERS], **options)

    def start(self, resources=(ORDERS,), guards=(), label=None, **options):
        """Submit one request and return its first `Send`."""
        handle = self.submit(resources, guards, label, **options)
        [send] = self.events()
        assert (send.handle, send.kind) == (handle, "request")
        return send

    def burst(self, count):
        """Submit `count` requests at once. Returns their handles, and the sends that follow."""
        handles = [self.ask() for _ in range(count)]
        return handles, only(Send, self.events())

    def opened(self, send):
        return reference.unseal(self.mode, send.data)

    def reply_data(self, send, server_id, *, deficit=0, pdu=None, keep_port=1, **envelope):
        pdu = reference.reply_pdu([(ORDERS, 1, deficit)]) if pdu is None else pdu
        mode = envelope.pop("mode", self.mode)
        request_id = send.data[12:28]
        return reference.seal(mode, server_id, request_id, pdu, keep_port=keep_port, **envelope)

    def feed(self, send, *server_ids, **reply):
        """Feed replies in, as one pass over the socket does, and take no events."""
        for server_id in server_ids:
            self.receive_datagram(self.reply_data(send, server_id, **reply))

    def reply(self, send, *server_ids, **reply):
        self.feed(send, *server_ids, **reply)
        return self.events()

    def assert_idle(self):
        assert self.events() == []
        assert self.deadline is None
        assert (self.statistics.in_flight, self.statistics.queued) == (0, 0)
