"""The waits that a process reads from its own grants, one example at a time."""

from functools import partial

import pytest

from ratelimitly_core import Decision, Guard, GuardResult, Limit, RateLimitResult, ResourceResult
from ratelimitly_core.ledger import OwnGrants
from ratelimitly_core.web.response import room_left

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


def wait_ms(grants, decision, now_ms=10_000):
    decision._waits = partial(grants.wait_ms, now_ms=now_ms)
    return decision._repeat_ms()


def granted_at(*times_ms, limit=THREE, rtt_ms=0):
    grants = OwnGrants(10)
    for asked_ms in times_ms:
        grants.enter([limit], asked_ms=asked_ms, now_ms=asked_ms + rtt_ms)
    return grants


@pytest.mark.parametrize(
    ("entries", "expected_ms"),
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
def test_the_wait_is_until_enough_of_its_own_tokens_return(entries, expected_ms):
    assert wait_ms(granted_at(1000, 2000, 3000), reply(*entries), now_ms=10_000) == expected_ms


def test_a_deficit_in_units_rounds_up():
    tokens = Limit("tokens", "300/minute", unit=100)
    grants = granted_at(1000, 2000, 3000, limit=tokens)
    assert wait_ms(grants, reply((tokens.cost(101), 0, 2)), now_ms=10_000) == 52_000
    assert wait_ms(grants, reply((tokens.cost(101), 3, 0)), now_ms=10_000) == 52_000


def test_a_failed_guard_is_waited_for_as_long_as_its_samples_live():
    assert wait_ms(OwnGrants(1), reply(slow=[DATABASE]), now_ms=0) == 4000


@pytest.mark.parametrize(
    ("rtt_ms", "expected_ms"), [(0.5, 51_000.5), (1000, 52_000), (1001, 60_000)]
)
def test_a_wait_allows_for_the_slowest_reply_and_does_not_count_on_a_stalled_one(
    rtt_ms, expected_ms
):
    grants = granted_at(1000, rtt_ms=rtt_ms)
    assert wait_ms(grants, reply((THREE, 3, 1)), now_ms=10_000) == expected_ms


def test_a_wait_is_never_over_a_window():
    assert wait_ms(granted_at(1000, rtt_ms=500), reply((THREE, 3, 1)), now_ms=1400) == 60_000


@pytest.mark.parametrize(("rate", "expected_ms"), [(1024, 93_410), (1025, 93_510)])
def test_a_large_bucket_is_known_only_to_a_slot(rate, expected_ms):
    large = Limit("large", f"{rate}/102400ms")
    grants = granted_at(1000, 50_000, limit=large, rtt_ms=10)
    assert wait_ms(grants, reply((large, rate, 1)), now_ms=10_000) == expected_ms


def test_a_large_buckets_token_that_may_be_back_already_is_not_counted_on():
    large = Limit("large", "2000/102400ms")
    grants = granted_at(0, 50_000, limit=large)
    assert wait_ms(grants, reply((large, 2000, 1)), now_ms=102_350) == 50_150


def test_the_tightest_limit_denied_or_is_emptiest_or_slowest():
    hourly = Limit("hourly", "3/hour")
    decision = reply((OTHER, 0, 0), (THREE, 3, 0), (hourly, 3, 0), (THREE.per(1).cost(3), 1, 1))
    assert sorted(decision.limits, key=room_left) == [decision.limits[at] for at in (3, 2, 1, 0)]


def test_the_reset_is_when_one_token_returns():
    grants, used, unused = granted_at(1000, 2000), reply((THREE, 2, 0)), reply((THREE, 0, 0))
    wait_ms(grants, used), wait_ms(grants, unused)
    assert (used.limits[0].reset_after, unused.limits[0].reset_after) == (51, 0)


@pytest.mark.parametrize(("now_ms", "expected_ms"), [(60_999, 301), (61_000, 1000)])
def test_a_token_that_the_server_may_have_let_go_is_not_counted_on(now_ms, expected_ms):
    grants = granted_at(1000, rtt_ms=300)
    grants.enter([THREE, OTHER.cost(0)], asked_ms=1990, now_ms=2000)
    assert wait_ms(grants, reply((THREE, 3, 1)), now_ms) == expected_ms
    assert grants.returned_by_ms(THREE, 1, now_ms=now_ms) == 61_300
    assert grants.used(OTHER, now_ms=now_ms) == 0


def test_the_record_is_bounded_in_grants_and_forgets_idle_buckets_first(monkeypatch):
    monkeypatch.setattr("ratelimitly_core.ledger._own_grants._MOST_GRANTS", 400)
    grants, limits = OwnGrants(), [Limit("many", "500/hour").per(each) for each in range(50)]
    for limit in limits:
        for _ in range(100):
            if grants.enter([limit], asked_ms=0, now_ms=0):
                grants.catch_up(0)
    assert [grants.used(each, now_ms=0) for each in limits] == [0] * 46 + [100] * 4


def test_a_batch_ends_when_it_is_full_or_old():
    grants = OwnGrants()
    grants.catch_up(0)
    assert [grants.enter([THREE], asked_ms=0, now_ms=0) for _ in range(64)] == [0] * 63 + [1]
    grants.catch_up(0)
    assert [grants.enter([], asked_ms=0, now_ms=each) for each in (999, 1000)] == [False, True]


def test_a_read_beside_a_cost_hides_nothing_and_a_full_record_keeps_the_newest_bucket():
    grants, limit = OwnGrants(max_buckets=1), Limit("api", "5/second")
    for now_ms, name in ((0, "old"), (100, "new")):
        grants.enter([limit.cost(0), limit.per(name)], asked_ms=now_ms, now_ms=now_ms)
    returns_ms = [grants.returned_by_ms(limit.per(each), 1, now_ms=500) for each in ("new", "old")]
    assert returns_ms == [1100, 1500]


def test_a_wait_passes_over_tokens_that_the_slowest_reply_may_have_missed():
    grants, limit = OwnGrants(), Limit("api", "5/second")
    grants.enter([limit], asked_ms=0, now_ms=0)
    grants.enter([limit], asked_ms=200, now_ms=300)
    assert [grants.wait_ms(limit, 1, now_ms=each) for each in (899, 900)] == [101, 400]
