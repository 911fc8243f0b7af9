"""Every input of the engine, in any order, judged by `CheckedEngine` and a few rules more."""

import sys
from dataclasses import replace
from math import inf
from random import Random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ratelimitly_core import (
    ChangePort,
    CloseOldPort,
    Complete,
    Guard,
    Limit,
    Resolve,
    ResourceRequest,
    Send,
    ServerEndpoint,
    default_request_policy,
)
from ratelimitly_core.engine._request import (
    DELIVERING,
    ENDED,
    GONE,
    IN_FLIGHT,
    QUEUED,
    EngineRequest,
)
from ratelimitly_core.testing import CheckedEngine, Simulation, strategies
from ratelimitly_core.wire._envelope import envelope_for
from ratelimitly_core.wire._server import decode_pdu, encode_reply

AES_KEY = Simulation().auth_info
KEYS = [AES_KEY, replace(AES_KEY, auth_type="cookie")]
API, DATABASE = Limit("api", "10/second"), Guard("database", 50)
ENDPOINTS = [
    ServerEndpoint(2, ("127.0.0.1", port), server_id, "test", ttl_ms)
    for port, (server_id, ttl_ms) in enumerate([(1, 0), (2, 30), (2, 0), (3, 1000), (None, 0)])
]
MEMBERSHIPS = st.sampled_from(
    [ENDPOINTS[:4]] * 3 + [ENDPOINTS, ENDPOINTS[1:3], ENDPOINTS[:2], ENDPOINTS[4:], []]
)
POLICIES = st.just(default_request_policy()) | strategies.policies(max_horizon_ms=200)
FLAWS = ["none"] * 8 + ["empty", "other key", "other mode", "flipped", "cut", "echo"]
# Most inputs are followed at once by `events`, as in a real driver; the rest pile up.
PUMP = st.sampled_from([True, True, False])
RECENT = st.sampled_from([1, 1, 2, 3])
TIMEOUTS_MS = st.sampled_from([None, None, 5, 20, 30, 10_000])
# Which request, which server, whether it denies, its keep-port flag, and what is wrong with it.
REPLIES = st.tuples(
    RECENT,
    st.sampled_from([3, 2, 1, 3, 2, 99]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(FLAWS),
)


class EngineMachine(RuleBasedStateMachine):
    engine = None

    @initialize(
        key=st.sampled_from(KEYS),
        policy=POLICIES,
        endpoints=MEMBERSHIPS,
        static=st.booleans(),
        options=st.fixed_dictionaries(
            {
                "max_in_flight": st.sampled_from([1024, 2, 1]),
                "max_queued": st.sampled_from([100, 1, 0]),
                "max_queue_ms": st.sampled_from([5000, 25]),
                "dns_wait_ms": st.sampled_from([2000, 25]),
                "report_delay_ms": st.sampled_from([0, 10]),
                "steering": st.sampled_from([True, True, False]),
            }
        ),
    )
    def start(self, key, policy, endpoints, static, options):
        self.key = key
        self.now_ms = 0
        self.random = Random(0)
        self.failing_draws = 0
        self.engine = CheckedEngine(
            key, policy, random_bytes=self.random_bytes, unix_ms=lambda: 1, **options
        )
        self.handles, self.sends, self.requests, self.replies = [], [], [], []
        self.in_flight = set()
        self.max_in_flight = options["max_in_flight"]
        self.datagrams = 0
        self.static = static and bool(endpoints)
        self.resolving = self.binding = False
        self.on_old_port = None
        self.port_changed_ms = -inf
        if not self.static:
            self.submit([API], None, 1, True)
        self.answer_the_lookup(endpoints, True)
        self.submit([API], None, 1, True)

    def random_bytes(self, size):
        if self.failing_draws:
            self.failing_draws -= 1
            raise OSError(38, "no entropy")
        return self.random.randbytes(size)

    def pump(self, wanted=True):
        events = self.engine.events(now_ms=self.now_ms) if wanted else []
        for event in events:
            if isinstance(event, Send):
                self.datagrams += len(event.endpoints)
                self.sends.append((event, list(event.endpoints)))
                if event.kind == "request":
                    self.requests.append(event)
                    self.in_flight.add(event.handle)
            elif isinstance(event, Complete):
                self.in_flight.discard(event.handle)
            elif isinstance(event, Resolve):
                assert not self.resolving, "one lookup at a time"
                assert not self.static, "static endpoints are never looked up"
                self.resolving = True
            elif isinstance(event, ChangePort):
                assert not self.binding and self.on_old_port is None
                assert self.now_ms >= self.port_changed_ms + 1000
                self.binding = True
            elif isinstance(event, CloseOldPort):
                ending = {each.handle for each in events if isinstance(each, Complete)}
                waiting = self.in_flight - ending
                assert not self.on_old_port & waiting, "a reply may still come to it"
                self.on_old_port = None
        assert len(self.in_flight) <= self.max_in_flight

    # The application

    @rule(
        items=st.sampled_from([[API], [API, DATABASE], [DATABASE], [API, API.per(1)], []]),
        timeout_ms=TIMEOUTS_MS,
        count=st.sampled_from([1, 1, 3]),
        pump=PUMP,
    )
    def submit(self, items, timeout_ms, count, pump):
        limits = [each for each in items if each is not DATABASE]
        guards = [each for each in items if each is DATABASE]
        for _ in range(count):
            self.handles.append(
                self.engine.submit(limits, guards, "x", now_ms=self.now_ms, timeout_ms=timeout_ms)
            )
        self.pump(pump)

    @rule(bad=st.sampled_from([[ResourceRequest(b"short", 1, 1)], [API] * 50, [DATABASE]]))
    def submit_what_cannot_be_encoded(self, bad):
        before = self.engine.statistics(), self.engine.has_events
        with pytest.raises((TypeError, ValueError)):
            self.engine.submit(bad, now_ms=self.now_ms)
        assert (self.engine.statistics(), self.engine.has_events) == before

    @rule(samples=st.sampled_from([1, 0, 30, None]), pump=PUMP)
    def report_or_warm_up(self, samples, pump):
        if samples is None:
            handle = self.engine.warm_up(now_ms=self.now_ms)
        else:
            handle = self.engine.report([DATABASE.sample(1)] * samples, now_ms=self.now_ms)
        self.handles.append(handle)
        self.pump(pump)

    @rule(back=RECENT, pump=PUMP)
    def cancel(self, back, pump):
        handle = self.handles[-back:][0]
        self.engine.cancel(handle)
        self.in_flight.discard(handle)
        self.pump(pump)

    @rule(policy=POLICIES, size=st.sampled_from([212_992, 4096, 1]))
    def reconfigure(self, policy, size):
        self.engine.policy = policy
        self.engine.set_receive_buffer(size)

    @precondition(lambda self: len(self.handles) > 4)
    @rule(how=st.sampled_from(["close", "abort"]), pump=PUMP)
    def close(self, how, pump):
        self.handles.append(getattr(self.engine, how)(now_ms=self.now_ms))
        self.pump(pump)

    # The world

    @precondition(lambda self: self.requests)
    @rule(replies=st.lists(REPLIES, min_size=1, max_size=4), pump=PUMP)
    def reply(self, replies, pump):
        for back, server_id, deny, keep_port, flaw in replies:
            data = self.make_reply(self.requests[-back:][0], server_id, deny, keep_port, flaw)
            self.replies.append(data)
            self.engine.receive_datagram(data, now_ms=self.now_ms)
        self.pump(pump)

    @precondition(lambda self: self.requests)
    @rule(
        timeout_ms=TIMEOUTS_MS,
        rounds=st.lists(
            st.tuples(st.lists(REPLIES, max_size=4), st.sampled_from([0, 5, 15, 20, 40])),
            min_size=1,
            max_size=3,
        ),
        bind=st.sampled_from([True, True, False, None]),
    )
    def a_whole_exchange(self, timeout_ms, rounds, bind):
        """Single inputs in random order seldom get a request as far as a decision."""
        self.submit([API, DATABASE], timeout_ms, 2, True)
        for replies, pause_ms in rounds:
            self.reply(replies, True)
            if self.binding and bind is not None:
                self.change_the_port(bind, True)
            self.tick_at_the_deadline(0, False)
            self.let_time_pass_without_a_tick(pause_ms, True)

    def make_reply(self, send, server_id, deny, keep_port, flaw):
        request_pdu = envelope_for(self.key).open(send.data, 40)
        request = decode_pdu(request_pdu)
        pdu = encode_reply(
            [(guard, 50 * deny) for guard in request.guards],
            [(resource, len(self.replies), deny) for resource in request.resources],
        )
        pdu = {"empty": encode_reply([], []), "echo": request_pdu}.get(flaw, pdu)
        key = {
            "other key": replace(self.key, secret=bytes(32)),
            "other mode": KEYS[self.key is AES_KEY],
        }.get(flaw, self.key)
        nonce = self.random.randbytes(12)
        data = bytearray(
            envelope_for(key).seal(server_id, send.data[12:28], 1, nonce, pdu, keep_port)
        )
        position = self.random.randrange(len(data))
        if flaw == "flipped":
            data[position] ^= 1 << self.random.randrange(8)
        return bytes(data[:position] if flaw == "cut" else data)

    @rule(junk=st.binary(max_size=50), back=RECENT)
    def junk_and_a_duplicate(self, junk, back):
        for data in [junk, *self.replies[-back:][:1]]:
            self.engine.receive_datagram(data, now_ms=self.now_ms)

    @rule(late_ms=st.sampled_from([0, 0, 0, -0.5, 20, 40, 500]), pump=PUMP)
    def tick_at_the_deadline(self, late_ms, pump):
        if (deadline_ms := self.engine.deadline_ms) is not None:
            self.now_ms = max(self.now_ms, deadline_ms + late_ms)
        self.engine.tick(now_ms=self.now_ms)
        self.pump(pump)

    @rule(elapsed_ms=st.sampled_from([0, 1, 10, 20, 60, 1000, 20_000]), pump=PUMP)
    def let_time_pass_without_a_tick(self, elapsed_ms, pump):
        self.now_ms += elapsed_ms
        self.pump(pump)

    @precondition(lambda self: self.resolving or self.static)
    @rule(endpoints=MEMBERSHIPS | st.none(), pump=PUMP)
    def answer_the_lookup(self, endpoints, pump):
        self.resolving = False
        if endpoints is None:
            self.engine.resolve_failed(now_ms=self.now_ms)
        else:
            self.engine.set_endpoints(endpoints, now_ms=self.now_ms)
        self.pump(pump)

    @precondition(lambda self: self.sends)
    @rule(back=RECENT, count=st.sampled_from([9, 1]), pump=PUMP)
    def fail_a_send(self, back, count, pump):
        send, not_yet_failed = self.sends[-back:][0]
        for endpoint in not_yet_failed[:count]:
            not_yet_failed.remove(endpoint)
            self.engine.send_failed(send, endpoint, now_ms=self.now_ms)
        self.pump(pump)

    @precondition(lambda self: self.binding)
    @rule(succeeded=st.booleans(), pump=PUMP)
    def change_the_port(self, succeeded, pump):
        self.engine.port_changed(succeeded, now_ms=self.now_ms)
        self.binding = False
        self.port_changed_ms = self.now_ms
        self.on_old_port = set(self.in_flight) if succeeded else None
        self.pump(pump)

    @rule()
    def randomness_fails_once(self):
        self.failing_draws = 1

    # What must hold

    @invariant()
    def the_counters_add_up(self):
        counts = self.engine.statistics()
        ended = counts.granted + counts.denied + counts.timeouts + counts.shed + counts.failed
        assert counts.requests == ended + counts.cancelled + counts.in_flight + counts.queued
        assert counts.datagrams_sent == self.datagrams

    def teardown(self):
        """From any state, ticks alone must bring the engine to rest."""
        if self.engine is None or sys.exception():
            return
        for _ in range(1000):
            self.pump()
            if self.engine.deadline_ms is None:
                break
            self.tick_at_the_deadline(0, False)
        self.engine.assert_idle()
        assert self.on_old_port is None, "the old port was never closed"


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(
    max_examples=settings().max_examples // 2, stateful_step_count=40
)


class ForwardOnly(EngineRequest):
    MOVES = ((QUEUED, IN_FLIGHT), (IN_FLIGHT, DELIVERING), (IN_FLIGHT, ENDED), (DELIVERING, ENDED))

    def __setattr__(self, name, value):
        if name == "state" and hasattr(self, "state"):
            assert (self.state, value) in self.MOVES or (value is GONE and self.state is not GONE)
        super().__setattr__(name, value)


@pytest.fixture(autouse=True)
def check_every_move(monkeypatch):
    monkeypatch.setattr("ratelimitly_core.engine._engine.EngineRequest", ForwardOnly)
