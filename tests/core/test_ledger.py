"""The ledger by itself. tests/core/server/ has its rules as a replica applies them."""

from math import inf

import pytest

from ratelimitly_core import Guard, GuardResult, Limit, RateLimitResult, ResourceResult
from ratelimitly_core.ledger import Ledger, samples_for_work

API = Limit("api", "5/second")
DATABASE = Guard("database", 50, ttl_ms=1000, min_sample_threshold=1)
either = pytest.mark.parametrize("when_full", ["forget", "refuse"])


@either
def test_a_decision_is_all_or_nothing(when_full):
    ledger, other = Ledger(10, 10, when_full=when_full), API.per("x")
    ledger.report([DATABASE.sample(49)], now_ms=0)
    assert ledger.decide(
        [API.cost(2), API, other.cost(0)], [DATABASE], now_ms=0
    ) == RateLimitResult(
        True,
        0,
        False,
        (GuardResult(DATABASE.latency_tracker_id, 50, 49, True),),
        (*[ResourceResult(API.bucket_id, 0, 3)] * 2, ResourceResult(other.bucket_id, 0, 0)),
    )
    assert not ledger.decide([other, API.cost(3)], now_ms=1).success
    assert [ledger.used(each, now_ms=999) for each in (API, other)] == [3, 0]
    assert (ledger.bucket_count, ledger.used(API, now_ms=1000)) == (1, 0)


@pytest.mark.parametrize(
    ("tokens", "now_ms", "returned_ms"),
    [
        (1, 500, 1100),
        (2, 500, 1100),
        (3, 500, 1300),
        (9, 500, 1300),
        (10, 500, 1500),
        (2, 1100, 1300),
    ],
)
def test_tokens_are_back_a_window_after_their_grant(tokens, now_ms, returned_ms):
    ledger = Ledger(10)
    ledger.charge([API.cost(0), API.cost(2)], now_ms=100)
    ledger.charge([API.cost(7)], now_ms=300)  # more than fits
    assert ledger.returned_by_ms(API, tokens, now_ms=now_ms) == returned_ms
    assert ledger.returned_by_ms(API.per("unknown"), 1, now_ms=now_ms) == now_ms + 1000


def test_a_ledger_that_forgets_drops_what_was_least_recently_used():
    ledger = Ledger(2, 1)
    for name in "aba":
        ledger.charge([API.per(name)], now_ms=0)
    assert ledger.decide([API.per("c")], now_ms=0).success
    assert [ledger.used(API.per(name), now_ms=0) for name in "abc"] == [2, 0, 1]
    assert ledger.report([DATABASE.sample(60), Guard("other", 1).sample(1)], now_ms=0) == 2
    assert (ledger.bucket_count, ledger.tracker_count) == (2, 1)
    assert ledger.decide([], [DATABASE], now_ms=0).success


def test_a_ledger_that_refuses_keeps_what_it_has():
    ledger = Ledger(2, 1, when_full="refuse")
    ledger.charge([API.per("a")], now_ms=0)
    assert not ledger.decide([API.per("b"), API.per("c")], now_ms=0).success
    assert ledger.decide([API.per("a"), API.per("b"), API.per("b")], now_ms=0).success
    ledger.charge([API.per("c")], now_ms=0)
    assert [ledger.used(API.per(name), now_ms=0) for name in "abc"] == [2, 2, 0]
    samples = [DATABASE.sample(60), Guard("other", 1).sample(1), DATABASE.sample(70)]
    assert ledger.report(samples, now_ms=0) == 2
    assert not ledger.decide([], [DATABASE], now_ms=0).success


def test_it_keeps_no_tracker_unless_asked_and_no_more_samples_than_allowed():
    assert Ledger(0, when_full="refuse").report([DATABASE.sample(1)], now_ms=0) == 0
    for max_samples, latency_ms in ((0, 0), (1, 70), (2, 60)):
        ledger = Ledger(0, 1, max_samples=max_samples)
        ledger.report([DATABASE.sample(60), DATABASE.sample(70)], now_ms=0)
        assert ledger.decide([], [DATABASE], now_ms=0).guards[0].current_latency_ms == latency_ms


@either
def test_what_has_run_empty_expires(when_full):
    ledger = Ledger(10, 10, when_full=when_full)
    ledger.expire(now_ms=0)
    ledger.report([DATABASE.sample(1)], now_ms=0)
    for now_ms, name in ((0, "a"), (0, "b"), (0, "c"), (1, "a")):
        ledger.charge([API.per(name)], now_ms=now_ms)
    counts = []
    for now_ms in (999, 1000, 1001):
        ledger.expire(now_ms=now_ms)
        counts.append((ledger.bucket_count, ledger.tracker_count))
    assert counts == [(3, 1), (1, 0), (0, 0)]


def test_a_crowd_expires_a_part_at_a_time_and_is_not_counted_meanwhile():
    ledger = Ledger(301, when_full="refuse")
    ledger.charge([API.per(number) for number in range(300)], now_ms=0)
    ledger.charge([API], now_ms=1)
    ledger.expire(now_ms=1000)
    assert ledger.bucket_count == 1
    ledger.charge([API.per("new", number) for number in range(300)], now_ms=1000)
    assert ledger.bucket_count == 1 + 300, "what has expired takes nobody's room"


@pytest.mark.parametrize("name", ["max_buckets", "max_trackers", "max_samples", "when_full"])
def test_a_bad_setting_is_named(name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        Ledger(**{"max_buckets": 1, name: -1})


@pytest.mark.parametrize(
    ("latency_ms", "failed", "reported"),
    [(10, False, 2), (49, True, 0), (50, True, 1), (90, True, 2), (inf, True, 2)],
)
def test_work_that_failed_is_reported_only_where_it_was_slow(latency_ms, failed, reported):
    same_tracker = Guard("database", 70, ttl_ms=1000, min_sample_threshold=1)
    guards = [DATABASE, Guard("cache", 90), same_tracker]
    expected = [guard.sample(latency_ms) for guard in guards[:reported]]
    assert samples_for_work(guards, latency_ms, failed=failed) == expected
