"""Each invariant, broken on purpose by an engine, a driver or a replica."""

from dataclasses import replace
from random import Random

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_TIMEOUT,
    Complete,
    Engine,
    FixedSchedule,
    Limit,
    RateLimitResult,
    RequestPolicy,
    Send,
    ServerEndpoint,
    default_request_policy,
)
from ratelimitly_core.server import Replica
from ratelimitly_core.testing import (
    CheckedEngine,
    Cluster,
    Duplicate,
    InvariantViolation,
    Simulation,
    _cluster,
)
from ratelimitly_core.wire._envelope import envelope_for

from .audit import audit

KEY = Simulation().auth_info
API = Limit("api", "2/second")
ENDPOINTS = [ServerEndpoint(2, ("127.0.0.1", n), n, "test") for n in (1, 2, 3)]
GRANT = RateLimitResult(True, 1, True, (), ())


class Tampered(Engine):
    """Sits between the checks and the real engine."""

    def tamper(self, events):
        return events

    def events(self, *, now_ms):
        return self.tamper(super().events(now_ms=now_ms))


class Rig:
    """One request to three servers, sent at time 0."""

    def __init__(self, flaw=Tampered, policy=None, **options):
        options = {"random_bytes": Random(0).randbytes, "unix_ms": lambda: 0, **options}
        self.engine = type("Flawed", (CheckedEngine, flaw), {})(KEY, policy, **options)
        self.engine.set_endpoints(ENDPOINTS, now_ms=0)
        self.handle = self.engine.submit([API], now_ms=0)
        [self.first] = self.events(0)

    def events(self, now_ms, tamper=list):
        self.engine.tamper = tamper
        return self.engine.events(now_ms=now_ms)

    def tick(self, now_ms, tamper=list):
        self.engine.tick(now_ms=now_ms)
        return self.events(now_ms, tamper)

    def reply(self, server_id, now_ms, send=None):
        replica = Replica(KEY, server_id, random_bytes=Random(0).randbytes)
        data = replica.receive_datagram((send or self.first).data, now_ms=0, unix_ms=0)
        self.engine.receive_datagram(data, now_ms=now_ms)

    def submit(self, tamper, resources=(API,)):
        self.engine.submit(resources, now_ms=0)
        return self.events(0, tamper)


def edit(kind, /, **changes):
    return lambda events: [replace(e, **changes) if isinstance(e, kind) else e for e in events]


def without(kind):
    return lambda events: [event for event in events if not isinstance(event, kind)]


def reseal(send, request_id=None, nonce=b"fresh nonce!", pdu=None):
    envelope = envelope_for(KEY)
    pdu = pdu or envelope.open(send.data, 40)
    return envelope.seal(KEY.key_id, request_id or send.data[12:28], 0, nonce, pdu)


def breaks(invariant, detail=""):
    return pytest.raises(InvariantViolation, match=f"^{invariant}: .*{detail}")


@pytest.fixture
def rig():
    return Rig()


def test_the_rig_passes_when_nothing_is_broken(rig):
    rig.reply(2, 5)
    done, delivery = rig.tick(20)
    assert (done.result.server_id, len(delivery.endpoints)) == (2, 2)
    rig.tick(60)
    rig.engine.assert_idle()


def test_completing_twice(rig):
    rig.reply(1, 5)
    with breaks("completes-once", "was not open"):
        rig.events(5, lambda events: [*events, events[0]])


def test_not_completing_by_the_horizon(rig):
    with breaks("completes-once", "should have completed") as failure:
        rig.tick(60, without(Complete))
    assert failure.value.invariant == "completes-once"
    assert "asks #1" in failure.value.__notes__[0]


def test_completing_after_a_cancel():
    class Deaf(Tampered):
        def cancel(self, handle):
            pass

    rig = Rig(Deaf)
    rig.engine.cancel(rig.handle)
    with breaks("completes-once"):
        rig.tick(60)


def test_close_completing_first(rig):
    closing = rig.engine.close(now_ms=0)
    with breaks("completes-once", "close"):
        rig.events(0, lambda events: [Complete(closing, 0, None)])


def test_a_call_left_open(rig):
    with breaks("completes-once", "#1 never completed"):
        rig.engine.assert_idle()


@pytest.mark.parametrize("deadline_ms", [None, 21])
def test_a_deadline_that_is_too_late(deadline_ms):
    rig = Rig(type("Sleepy", (Tampered,), {"deadline_ms": deadline_ms}))
    with breaks("deadline", "deadline_ms"):
        _ = rig.engine.deadline_ms


def test_a_cheap_deadline_that_is_too_late(rig):
    rig.engine.tick_by_ms = 21
    with breaks("deadline", "tick_by_ms"):
        rig.events(0)


def test_events_that_are_not_announced(rig):
    rig.reply(1, 5)
    rig.engine.has_events = False
    with breaks("deadline", "has_events"):
        rig.events(5)


def test_selecting_the_first_reply_and_not_the_oldest():
    class Hasty(Tampered):
        def receive_datagram(self, data, *, now_ms):
            return now_ms < 4 and super().receive_datagram(data, now_ms=now_ms)

    rig = Rig(Hasty)
    rig.reply(3, 3)
    rig.reply(2, 4)
    with breaks("selection", "granted by server 3, but should end granted by server 2"):
        rig.tick(20)


def test_timing_out_early(rig):
    with breaks("selection", "should go on"):
        rig.tick(20, lambda events: [Complete(rig.handle, RCLIENT_ERR_TIMEOUT, None, True)])


def test_hiding_a_possible_charge(rig):
    with breaks("selection", "may_have_charged"):
        rig.tick(60, edit(Complete, may_have_charged=False))


@pytest.mark.parametrize(
    "status",
    [RCLIENT_ERR_IO, RCLIENT_ERR_TIMEOUT, RCLIENT_ERR_AUTH, RCLIENT_ERR_DNS, RCLIENT_ERR_CONFIG, 7],
)
def test_giving_up_on_an_unsent_request_without_cause(rig, status):
    with breaks("selection"):
        rig.submit(lambda events: [Complete(events[0].handle, status, None)])


def test_a_grant_from_silence(rig):
    with breaks("valid-grant", "should end in TimedOut"):
        rig.tick(60, edit(Complete, status=0, result=GRANT))


def test_a_grant_from_junk(rig):
    rig.engine.receive_datagram(rig.first.data[:-1], now_ms=0)
    rig.engine.has_events = True
    with breaks("valid-grant"):
        rig.events(0, lambda events: [Complete(rig.handle, 0, GRANT, True)])


def test_a_grant_from_another_requests_reply(rig):
    [second] = rig.submit(list)
    rig.reply(1, 5, second)
    with breaks("valid-grant"):
        rig.events(5, edit(Complete, handle=rig.handle))


def test_a_grant_without_asking(rig):
    with breaks("valid-grant"):
        rig.submit(lambda events: [Complete(events[0].handle, 0, GRANT)])


def test_a_delivery_at_the_horizon(rig):
    rig.reply(1, 60)
    late = replace(rig.first, kind="delivery", data=reseal(rig.first))
    with breaks("horizon"):
        rig.events(60, lambda events: [*events, late])


def test_a_send_that_may_leave_after_the_horizon(rig):
    with breaks("horizon", "not_after_ms of 61"):
        rig.tick(20, edit(Send, not_after_ms=61))


def test_a_ttl_that_is_not_the_horizon():
    class Forgetful(Tampered):
        policy = default_request_policy(30)

    with breaks("horizon", "TTL of 60 ms, not 90"):
        Rig(Forgetful)


def test_a_delivery_to_a_server_that_has_replied(rig):
    rig.reply(1, 5)
    with breaks("resends", "delivery"):
        rig.events(5, edit(Send, endpoints=tuple(ENDPOINTS)))


def test_a_missing_delivery(rig):
    rig.reply(1, 5)
    with breaks("resends", "should have been sent again"):
        rig.events(5, without(Send))


def test_a_replay_in_the_final_interval(rig):
    replay = replace(rig.first, kind="replay", data=reseal(rig.first))
    with breaks("resends"):
        rig.tick(40, lambda events: [replay])


def test_a_replay_without_a_tick(rig):
    replay = replace(rig.first, kind="replay", data=reseal(rig.first))
    with breaks("resends", "without cause"):
        rig.submit(lambda events: [replay])


def test_two_replays_for_one_late_tick():
    rig = Rig(policy=RequestPolicy(10, 5, FixedSchedule(1)))
    with breaks("resends"):
        rig.tick(35, lambda events: [*events, replace(events[0], data=reseal(rig.first))])


def test_a_repeated_nonce(rig):
    with breaks("fresh-nonce"):
        rig.tick(20, edit(Send, data=rig.first.data))


@pytest.mark.parametrize("change", [{"request_id": bytes(16)}, {"pdu": b"RT other"}])
def test_a_replay_that_is_another_request(rig, change):
    with breaks("one-request", "changed"):
        rig.tick(20, edit(Send, data=reseal(rig.first, **change)))


def test_a_repeated_request_id(rig):
    with breaks("one-request", "earlier request"):
        rig.submit(edit(Send, data=reseal(rig.first)))


def test_a_second_first_send(rig):
    with breaks("one-request", "not waiting"):
        rig.tick(20, edit(Send, kind="request"))


def test_a_datagram_that_is_not_authentic(rig):
    with breaks("one-request", "not sealed"):
        rig.submit(edit(Send, data=b"junk"))


@pytest.mark.parametrize("sent", [True, False])
def test_an_idle_engine_that_keeps_a_request(sent):
    class Hoarder(Engine):
        deadline_ms = None

        def cancel(self, handle):
            pass

    flawed = type("Flawed", (CheckedEngine, Hoarder), {})
    engine = flawed(KEY, random_bytes=Random(0).randbytes, unix_ms=int)
    engine.set_endpoints(ENDPOINTS if sent else [], now_ms=0)
    engine.assert_idle()
    handle = engine.submit([API], now_ms=0)
    engine.events(now_ms=0)
    engine.cancel(handle)
    with breaks("idle", "still holds"):
        engine.assert_idle()


def test_an_idle_engine_that_wants_a_tick(rig):
    rig.engine.cancel(rig.handle)
    with breaks("idle", "wants a tick"):
        rig.engine.assert_idle()


def test_a_driver_that_ticks_late():
    Rig(max_tick_delay_ms=2).tick(22)
    with breaks("ticks-on-time"):
        Rig(max_tick_delay_ms=2).tick(22.5)


def test_a_driver_whose_clock_goes_back(rig):
    rig.tick(10)
    with breaks("monotonic-clock"):
        rig.tick(9)


def test_a_driver_that_sends_too_late():
    simulation = Simulation()
    host = simulation.add_host()
    engine = host.make_engine()
    engine.set_endpoints(host.resolve(), now_ms=0)
    engine.submit([API], now_ms=0)
    [send] = engine.events(now_ms=0)
    with breaks("horizon", "sent at 60 ms"):
        for _ in range(2):
            host.sendto(send.data, send.endpoints[0].address)
            simulation.run(60)


@pytest.mark.parametrize(
    ("breach", "faults", "requests"),
    [("charged twice", [Duplicate("request", gap_ms=59)], 1), ("over the limit", [], 3)],
)
def test_a_replica_without_a_memory(monkeypatch, breach, faults, requests):
    class Amnesiac:
        def __init__(self, *arguments, **options):
            self.receive_datagram = lambda data, **times: Replica(
                *arguments, **options
            ).receive_datagram(data, **times)

    monkeypatch.setattr(_cluster, "Replica", Amnesiac)
    with Simulation(Cluster(1), faults) as simulation:
        client = simulation.add_client()
        for _ in range(requests):
            client.submit(API)
    with pytest.raises(AssertionError, match=breach):
        audit(simulation, shortest_ttl_ms=60)


def test_a_delayed_first_send_moves_the_models_deadlines_too(rig):
    assert rig.engine.send_delayed(rig.first, now_ms=100).not_after_ms == 160
    assert rig.tick(119) == []
    assert [send.kind for send in rig.tick(120)] == ["replay"]


@pytest.mark.parametrize(
    ("invariant", "change"), [("horizon", {"not_after_ms": 161}), ("one-request", {"data": b""})]
)
def test_a_delayed_send_that_is_too_late_or_another(invariant, change):
    class Careless(Tampered):
        def send_delayed(self, send, *, now_ms):
            return replace(super().send_delayed(send, now_ms=now_ms), **change)

    rig = Rig(Careless)
    with breaks(invariant, "delayed"):
        rig.engine.send_delayed(rig.first, now_ms=100)


def test_a_recovery_is_followed_and_must_send_again(rig):
    rig.reply(2, 1)
    rig.engine.submit([API], now_ms=1)
    rig.engine.recover({rig.handle}, now_ms=2)
    assert [len(event.endpoints) for event in rig.events(2) if isinstance(event, Send)] == [3]
    rig.engine.recover({rig.handle}, now_ms=3)
    with breaks("resends", "should have been sent again"):
        rig.events(3, without(Send))


def test_checked_engines_can_share_servers_that_a_lookup_left_unresolved(rig):
    sources = {"random_bytes": Random(1).randbytes, "unix_ms": lambda: 0}
    other = CheckedEngine(KEY, shares_with=rig.engine, **sources)
    rig.engine.set_endpoints(ENDPOINTS[2:], now_ms=0, unresolved=[ENDPOINTS[0].server_id])
    other.submit([API], now_ms=0)
    assert [len(send.endpoints) for send in other.events(now_ms=0)] == [2]
    with pytest.raises(TypeError, match="another CheckedEngine"):
        CheckedEngine(KEY, shares_with=Engine(KEY, **sources), **sources)
