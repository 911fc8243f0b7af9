"""The waits that a process reads from its own grants, one example at a time."""

import pytest

from ratelimitly_core import Decision, Guard, GuardResult, Limit, RateLimitResult, ResourceResult
from ratelimitly_core.ledger import OwnGrants, tightness

THREE = Limit("three", "3/minute")
OTHER = Limit("other", "1/hour")
DATABASE = Guard("database", 50, ttl_ms=4000, min_sample_threshold=1)


def reply(*entries, slow=()):
    """A server's decision, from (limit, used, deficit) and the guards that failed."""
    resources = tuple(ResourceResult(it.bucket_id, deficit, used) for it, used, deficit in entries)
    guards = tuple(GuardResult(it.latency_tracker_id, it.threshold_ms, 99, False) for it in slow)
    granted = not (slow or any(each.tokens_deficit for each in resources))
    result = RateLimitResult(granted, 7, False, guards, resources)
    return Decision(result, [each[0] for each in entries], slow)


def granted_at(*times_ms, limit=THREE, rtt_ms=0):
    grants = OwnGrants(10)
    for asked_ms in times_ms:
        grants.enter([limit], asked_ms=asked_ms, now_ms=asked_ms + rtt_ms)
    return grants


@pytest.mark.parametrize(
    ("entries", "wait_ms"),
    [
        ([(THREE, 3, 1)], 51_000),
        ([(THREE.cost(2), 3, 2)], 52_000),
        ([(THREE.cost(3), 3, 3)], 53_000),
        ([(THREE, 3, 1), (THREE, 3, 1)], 52_000),
        ([(THREE, 0, 1), (THREE, 0, 1)], 52_000),  # denied although there is room
        ([(THREE, 3, 0)], 51_000),  # this request took the last token
        ([(THREE, 2, 0)], 0),
        ([(THREE.cost(0), 9, 0)], 0),
        ([(THREE, 9, 1)], 60_000),  # others hold more than our tokens can make up for
        ([(THREE, 3, 1), (OTHER, 1, 1)], 3_600_000),
        ([(THREE.cost(4), 0, 1)], None),
        ([(THREE.cost(2), 0, 0), (THREE.cost(2), 0, 1)], None),
    ],
)
def test_the_wait_is_until_enough_of_its_own_tokens_return(entries, wait_ms):
    assert granted_at(1000, 2000, 3000).wait_ms(reply(*entries), now_ms=10_000) == wait_ms


def test_a_deficit_in_units_rounds_up():
    tokens = Limit("tokens", "300/minute", unit=100)
    grants = granted_at(1000, 2000, 3000, limit=tokens)
    assert grants.wait_ms(reply((tokens.cost(101), 0, 2)), now_ms=10_000) == 52_000
    assert grants.wait_ms(reply((tokens.cost(101), 3, 0)), now_ms=10_000) == 52_000


def test_a_failed_guard_is_waited_for_as_long_as_its_samples_live():
    assert OwnGrants(1).wait_ms(reply(slow=[DATABASE]), now_ms=0) == 4000


@pytest.mark.parametrize(("rtt_ms", "wait_ms"), [(0.5, 51_000.5), (1000, 52_000), (1001, 60_000)])
def test_a_wait_allows_for_the_slowest_reply_and_does_not_count_on_a_stalled_one(rtt_ms, wait_ms):
    grants = granted_at(1000, rtt_ms=rtt_ms)
    assert grants.wait_ms(reply((THREE, 3, 1)), now_ms=10_000) == wait_ms


def test_a_quick_reply_does_not_make_up_for_a_slow_one():
    grants = granted_at(1000, rtt_ms=300)
    grants.enter([OTHER], asked_ms=2000, now_ms=2010)
    assert grants.wait_ms(reply((THREE, 3, 1)), now_ms=10_000) == 51_300


def test_a_wait_is_never_over_a_window():
    assert granted_at(1000, rtt_ms=500).wait_ms(reply((THREE, 3, 1)), now_ms=1400) == 60_000


@pytest.mark.parametrize(("rate", "wait_ms"), [(1024, 93_410), (1025, 93_520)])
def test_a_large_bucket_is_known_only_to_a_slot(rate, wait_ms):
    large = Limit("large", f"{rate}/102400ms")
    grants = granted_at(1000, 50_000, limit=large, rtt_ms=10)
    assert grants.wait_ms(reply((large, rate, 1)), now_ms=10_000) == wait_ms


def test_a_large_buckets_token_that_may_be_back_already_is_not_counted_on():
    large = Limit("large", "2000/102400ms")
    grants = granted_at(0, 50_000, limit=large)
    assert grants.wait_ms(reply((large, 2000, 1)), now_ms=102_350) == 50_150


def test_the_reset_is_when_one_token_returns():
    grants, used, unused = granted_at(1000, 2000), reply((THREE, 2, 0)), reply((THREE, 0, 0))
    assert grants.reset_ms(used, used.limits[0], now_ms=10_000) == 51_000
    assert grants.reset_ms(unused, unused.limits[0], now_ms=10_000) == 0


def test_the_stand_in_starts_from_the_servers_grants_and_knows_its_own_waits_exactly():
    grants = granted_at(1000, 2000, rtt_ms=500)
    assert grants.decide([THREE], now_ms=5000)
    denial = grants.decide([THREE], now_ms=10_000)
    assert denial.denied_by == (THREE,)
    assert grants.wait_ms(denial, now_ms=10_000) == 51_000
    # No server saw the stand-in's token, so its return frees nothing there.
    assert grants.wait_ms(reply((THREE, 3, 1)), now_ms=10_000) == 52_500


@pytest.mark.parametrize(("failed", "passes"), [(False, True), (True, False)])
def test_the_stand_in_learns_latencies_but_not_from_quick_failures(failed, passes):
    grants = OwnGrants(1)
    grants.report([DATABASE], 80, failed=False, now_ms=0)
    assert grants.decide([], [DATABASE], now_ms=1).denied_by == (DATABASE,)
    grants.report([DATABASE], 5, failed=failed, now_ms=2)
    assert bool(grants.decide([], [DATABASE], now_ms=3)) is passes


@pytest.mark.parametrize("by_stand_in", [False, True])
def test_the_record_is_cut_back_each_time_a_quarter_as_many_were_entered(monkeypatch, by_stand_in):
    def kept():
        return [grants._all.bucket_count, grants._unsure.bucket_count]

    monkeypatch.setattr("ratelimitly_core.ledger._own_grants._MOST_GRANTS", 12)
    grants, counts = OwnGrants(100), []
    for caller in range(18):
        if by_stand_in:
            grants.decide([THREE.per(caller)], now_ms=0)
        else:
            grants.enter([THREE.per(caller)], asked_ms=0, now_ms=5000)
        counts.append(kept())
    assert counts[11:] == [[each, each] for each in (12, 13, 14, 12, 13, 14, 12)]


def test_the_tightest_limit_denied_or_is_emptiest_or_slowest():
    hourly = Limit("hourly", "3/hour")
    decision = reply((OTHER, 0, 0), (THREE, 3, 0), (hourly, 3, 0), (THREE.per(1).cost(3), 1, 1))
    assert sorted(decision.limits, key=tightness) == [decision.limits[at] for at in (3, 2, 1, 0)]
