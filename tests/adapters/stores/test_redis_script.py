"""The script on real servers: beside the core's ledger, and at its bounds."""

import struct
from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ratelimitly import Guard, Limit
from ratelimitly.blocking import Client
from ratelimitly_core.ledger import Ledger
from tests.adapters.stores.conftest import replace_clock
from tests.support.redis_server import PROGRAMS

WINDOW_MS = 64_000
START_MS = 1_800_000_000_000
GUARD = Guard("database", 50, ttl_ms=WINDOW_MS, max_samples=4, min_sample_threshold=2)
_names = count()


class SetClock:
    """A client whose script reads the time from a key."""

    def __init__(self, server):
        self.admin, self.client, self.now_ms = server.admin, Client(server.url), 0
        self.go_to(START_MS)

    def go_to(self, now_ms):
        self.now_ms = now_ms
        self.admin.set("now", now_ms * 1000)


@pytest.fixture(params=PROGRAMS)
def rig(request, server_of, monkeypatch):
    replace_clock(monkeypatch, "tonumber(redis.call('GET', 'now'))")
    rig = SetClock(server_of(request.param))
    with rig.client:
        yield rig


def outline(decision):
    outcomes = [(each.deficit, each.used, each.reset_after) for each in decision.limits]
    return decision.granted, decision.retry_after, outcomes, decision.guards


entries = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 7)), max_size=3)
operations = st.one_of(
    st.tuples(st.sampled_from(["check", "check", "peek"]), entries, st.booleans()),
    st.tuples(st.just("spend"), st.integers(0, 1), st.integers(1, 30)),
    st.tuples(st.just("refund"), st.integers(0, 50), st.integers(0, 3)),
    st.tuples(st.just("reset"), st.integers(0, 1), st.none()),
    st.tuples(st.just("report"), st.integers(0, 100), st.none()),
)
pauses_ms = st.sampled_from([1, 2, 999, WINDOW_MS // 2, WINDOW_MS - 1, WINDOW_MS, 3 * WINDOW_MS])
reusing_the_rig = settings(suppress_health_check=list(HealthCheck))


@settings(reusing_the_rig, max_examples=settings().max_examples // 2)
@given(st.lists(st.tuples(pauses_ms, operations), min_size=10, max_size=40))
def test_the_script_and_the_ledger_agree(rig, steps):
    name = next(_names)
    limits = [Limit(f"{name}", f"{rate}/{WINDOW_MS}ms") for rate in (6, 10)]
    client, ledger, grants = rig.client, Ledger(9, 9), []
    rig.go_to(rig.now_ms + WINDOW_MS)  # so that the last example's samples expire
    for pause_ms, (operation, first, second) in steps:
        rig.go_to(now_ms := rig.now_ms + pause_ms)
        if operation in ("check", "peek"):
            asked, guards = [limits[index].cost(cost) for index, cost in first], [GUARD] * second
            ours = getattr(client, operation)(*asked, *guards)
            model = ledger.take(asked, guards, now_ms=now_ms, spends=operation == "check")
            assert outline(ours) == outline(model)
            if ours and asked and operation == "check":
                grants.append((ours, model, asked[0]))
        elif operation == "spend":
            fitted = ledger.spend((limits[first], second), now_ms=now_ms) == "charged"
            assert client.spend(limits[first].cost(second)) == fitted
        elif operation == "refund" and grants:
            ours, model, limit = grants.pop(first % len(grants))
            estimate = ours._costs()[limit.bucket_id][1]
            if second < estimate:
                assert client.settle(ours, limit.cost(second))
                ledger.refund(model, (limit, estimate - second), now_ms=now_ms)
        elif operation == "reset":
            assert client.reset(limits[first])
            ledger.reset(limits[first])
        elif operation == "report":
            assert client.report(GUARD, first)
            ledger.report([GUARD.sample(first)], now_ms=now_ms)
    assert outline(client.peek(*limits)) == outline(
        ledger.take(limits, now_ms=rig.now_ms, spends=False)
    )


@settings(reusing_the_rig, max_examples=2)
@given(st.randoms(use_true_random=True))
def test_merged_grants_return_at_most_a_slot_late_and_never_early(rig, random):
    limit, held, open_grants = Limit(f"{next(_names)}", f"300/{WINDOW_MS}ms"), {}, []

    def tokens_within(span_ms):
        return sum(tokens for at_ms, tokens in held.items() if at_ms > rig.now_ms - span_ms)

    for _ in range(700):
        rig.go_to(rig.now_ms + random.randint(1, 400))
        decision = rig.client.check(limit.cost(cost := random.randint(1, 2)))
        if decision:
            held[rig.now_ms] = cost
            open_grants.append((decision, rig.now_ms))
        used = decision.limits[0].used
        assert tokens_within(WINDOW_MS) <= used <= min(300, tokens_within(WINDOW_MS * 65 / 64))
        if open_grants and random.random() < 0.05:
            grant, at_ms = open_grants.pop(random.randrange(len(open_grants)))
            if rig.client.settle(grant, limit.cost(0)) and at_ms > rig.now_ms - WINDOW_MS:
                held[at_ms] = 0


def test_a_bucket_is_small_whatever_its_rate_and_costs(rig):
    limit = Limit("huge", f"4000000000/{WINDOW_MS}ms")
    # The most entries: 64 exact ones at once, and then one in each slot.
    for pause_ms in [0] * 100 + [WINDOW_MS // 128 - 1] * 127:
        rig.go_to(rig.now_ms + pause_ms)
        assert rig.client.check(limit.cost(65_535))
    [key] = rig.admin.keys("ratelimitly:*")
    assert 1500 < rig.admin.strlen(key) < rig.admin.memory_usage(key) < 2000
    assert rig.client.peek(limit).limits[0].used == 227 * 65_535


def test_a_clock_that_is_put_back_returns_no_token_early(rig):
    limit = Limit("pair", "2/minute")
    rig.client.check(limit)
    rig.go_to(START_MS - 3_600_000)
    assert rig.client.check(limit)
    assert rig.admin.pttl(rig.admin.keys("ratelimitly:*")[0]) > 3_600_000
    rig.go_to(START_MS + 59_000)
    assert not rig.client.check(limit)


def test_every_key_has_an_expiry_that_outlasts_its_counts(rig):
    minutely, yearly = Limit("a", "5/minute"), Limit("b", "5/49 days")
    rig.client.settle(rig.client.check(minutely.cost(2), yearly), minutely.cost(1))
    rig.client.spend(minutely.per("debtor").cost(15))
    rig.client.report(GUARD, 1)
    seconds = sorted(rig.admin.ttl(key) for key in rig.admin.keys("ratelimitly:*"))
    assert seconds == pytest.approx([60, 64, 180, 49 * 86_400], abs=30)


def test_version_1_of_the_layout_opens(rig):
    """Written by hand from the manual. A later release must pass this as it is."""
    limit, now = Limit("orders", "5/hour"), START_MS * 1000
    guard = Guard("db", 50, ttl_ms=60_000, max_samples=8, min_sample_threshold=1)
    bucket = struct.pack("<4d dI dI", now - 9, now - 9, 5, 1, now + 10e6, 2, now + 20e6, 3)
    rig.admin.set(f"ratelimitly:1:b:{limit.bucket_id.hex()}:5:3600000", bucket)
    tracker = struct.pack("<dI", now + 5e6, 70)
    rig.admin.set(f"ratelimitly:1:g:{guard.latency_tracker_id.hex()}:60000:8:1", tracker)
    denial = rig.client.check(limit.cost(2), guard)
    assert (denial.retry_after, denial.limits[0].reset_after) == (20, 10)
    assert denial.guards[0].latency_ms == 70
