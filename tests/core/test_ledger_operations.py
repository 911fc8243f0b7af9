"""The ledger's exact waits, and what changes a bucket after its grant: spend, refund and reset."""

from math import inf

import pytest

from ratelimitly_core import Guard, LatencyGuard, Limit
from ratelimitly_core.ledger import Ledger

API = Limit("api", "10/second")
OTHER = API.per("other")
DATABASE = Guard("database", 50, ttl_ms=1000, min_sample_threshold=2)


@pytest.fixture
def ledger():
    return Ledger(10, 10)


def take(ledger, tokens, now_ms, **options):
    return ledger.take([API.cost(tokens)], now_ms=now_ms, **options)


def used(ledger, *times_ms):
    return [ledger.used(API, now_ms=each) for each in times_ms]


@pytest.mark.parametrize(("cost", "wait"), [(4, 0.6), (6, 0.6), (7, 0.8), (10, 0.8), (11, None)])
def test_a_denial_says_when_its_cost_fits_and_when_the_next_token_returns(ledger, cost, wait):
    take(ledger, 3, 100)
    take(ledger, 4, 300)
    denial = ledger.take([OTHER, API.cost(cost)], now_ms=500, server_id=7)
    assert (denial.granted, denial.server_id, denial.retry_after) == (False, 7, wait)
    assert [each.reset_after for each in denial.limits] == [0, 0.6]


def test_a_request_waits_for_its_slowest_bucket_or_guard(ledger):
    take(ledger, 10, 100)
    ledger.charge([OTHER.cost(10)], now_ms=200)
    assert ledger.take([OTHER, API], now_ms=500).retry_after == 0.7
    for now_ms in (250, 300, 400):
        ledger.report([DATABASE.sample(50)], now_ms=now_ms)
    denial = ledger.take([API], [DATABASE], now_ms=500)
    assert denial.denied_by == (API, DATABASE)
    assert denial.retry_after == 0.8, "one sample is then left, which is too few"
    assert ledger.take([API], [DATABASE], now_ms=1300)


@pytest.mark.parametrize(("cost", "repeat_ms"), [(0, 0), (4, 0), (5, 900), (6, 1000)])
def test_a_grant_knows_when_it_could_be_repeated(ledger, cost, repeat_ms):
    take(ledger, 2, 100)
    grant = take(ledger, cost, 200)
    assert (grant._repeat_ms(), grant.limits[0].reset_after) == (repeat_ms, 0.9)


def test_a_prediction_takes_nothing(ledger):
    assert take(ledger, 10, 0, spends=False) and not take(ledger, 11, 0, spends=False)
    assert ledger.bucket_count == 0


def test_a_bucket_that_has_run_empty_is_not_lost_to_the_room_made_for_another():
    ledger = Ledger(2, when_full="refuse")
    ledger.charge([API, OTHER], now_ms=0)
    assert ledger.take([API, API.per("new")], now_ms=1000)
    assert used(ledger, 1000) == [1]


def test_there_is_room_for_what_it_has_for_reads_and_in_place_of_what_has_expired():
    ledger, cache = Ledger(2, 1, when_full="refuse"), Guard("cache", 50)
    ledger.charge([API], now_ms=0)
    ledger.report([DATABASE.sample(1)], now_ms=0)
    assert ledger.has_room_for([API, OTHER, OTHER, API.per("x").cost(0)], [DATABASE], now_ms=0)
    for request in (([OTHER, API.per("x")], []), ([], [cache])):
        assert not ledger.has_room_for(*request, now_ms=999)
        assert ledger.has_room_for(*request, now_ms=1000)


@pytest.mark.parametrize(
    ("tokens", "spent", "in_use"),
    [
        (9, "charged", [9, 0, 0, 0]),
        (10, "charged", [10, 0, 0, 0]),
        (11, "carried", [10, 1, 0, 0]),
        (25, "carried", [10, 10, 5, 0]),
        (30, "carried", [10, 10, 10, 0]),
        (31, "unpaid", [10, 10, 10, 0]),
    ],
)
def test_what_is_spent_beyond_the_limit_is_charged_in_two_more_windows(
    ledger, tokens, spent, in_use
):
    assert ledger.spend((API, tokens), now_ms=100) == spent
    found = []
    for now_ms in (1099, 1100, 3099, 3100):
        ledger.expire(now_ms=now_ms)
        found += used(ledger, now_ms)
    assert found == in_use
    assert ledger.bucket_count == 0


def test_spending_counts_what_is_in_use_and_what_is_owed(ledger):
    take(ledger, 4, 0)
    spent = [ledger.spend((API, tokens), now_ms=500) for tokens in (6, 15, 5, 1)]
    assert spent == ["charged", "carried", "carried", "unpaid"]
    assert used(ledger, 500, 2999, 3000, 3500) == [10, 10, 6, 0]


@pytest.mark.parametrize(
    ("spent", "cost", "fits_ms"),
    [(9, 1, 1000), (10, 1, 1300), (13, 3, 1300), (13, 4, 2000), (25, 1, 2300), (25, 2, 3000)],
)
def test_a_denial_waits_for_the_debt_too(ledger, spent, cost, fits_ms):
    take(ledger, 4, 0)
    ledger.spend((API, spent), now_ms=300)
    assert take(ledger, cost, 500).retry_after == (fits_ms - 500) / 1000
    assert not take(ledger, cost, fits_ms - 1) and take(ledger, cost, fits_ms)


def test_a_full_ledger_that_refuses_spends_only_in_the_buckets_that_it_has():
    ledger = Ledger(1, when_full="refuse")
    spends = (API, 0), (API, 0), (OTHER, 999), (OTHER, 1000)
    spent = [ledger.spend((limit, 1), now_ms=now_ms) for limit, now_ms in spends]
    assert spent == ["charged", "charged", "unpaid", "charged"]


@pytest.mark.parametrize(("tokens", "in_use"), [(1, [6, 5, 3]), (2, [5, 4, 3]), (3, [4, 3, 3])])
def test_a_refund_takes_tokens_from_its_own_grant_once(ledger, tokens, in_use):
    take(ledger, 1, 0)
    grant = take(ledger, 3, 100)
    take(ledger, 3, 200)
    for _ in range(2):
        ledger.refund(grant, (API, tokens), now_ms=300)
    assert used(ledger, 300, 1000, 1100) == in_use
    assert used(ledger, 1200) == [0]


def test_a_refund_finds_its_tokens_among_grants_of_the_same_instant(ledger):
    *_, grant = (take(ledger, tokens, 0) for tokens in (1, 1, 4))
    take(ledger, 2, 500)
    ledger.refund(grant, (API, 4), now_ms=500)
    assert used(ledger, 500, 1000) == [4, 2]


def test_a_refund_of_tokens_that_have_returned_takes_nobody_elses(ledger):
    grant = take(ledger, 3, 0)
    take(ledger, 2, 500)
    ledger.refund(grant, (API, 3), now_ms=1000)
    assert used(ledger, 1000) == [2]


@pytest.mark.parametrize(("owed", "in_use"), [(2, [7, 2, 0]), (8, [10, 8, 3])])
def test_a_refund_goes_to_the_debt_first(ledger, owed, in_use):
    grant = take(ledger, 10, 0)
    ledger.spend((API, owed), now_ms=0)
    ledger.refund(grant, (API, 5), now_ms=400)
    assert used(ledger, 400, 1399, 1400) == in_use


def test_a_reset_forgets_one_bucket_with_its_debt_and_its_grants(ledger):
    grant = ledger.take([API, OTHER], now_ms=0)
    ledger.spend((API, 20), now_ms=0)
    ledger.reset(API)
    ledger.reset(API.per("unknown"))
    assert take(ledger, 10, 0) and ledger.used(OTHER, now_ms=0) == 1
    ledger.refund(grant, (API, 1), now_ms=0)
    assert used(ledger, 0, 1000) == [10, 0]


def test_buckets_still_expire_after_very_many_resets(ledger):
    ledger.charge([OTHER], now_ms=0)
    for _ in range(300):
        ledger.charge([API], now_ms=500)
        ledger.reset(API)
    assert len(ledger._buckets._checks) < 300, "resets must not grow its memory"
    ledger.expire(now_ms=1000)
    assert ledger.bucket_count == 0


def test_only_what_was_live_counts_as_evicted():
    ledger = Ledger(1, 1)
    for now_ms, name in ((0, "a"), (1000, "b"), (1001, "c"), (1002, "d")):
        ledger.charge([API.per(name)], now_ms=now_ms)
    assert ledger.evictions == 2
    ledger.refund(take(ledger, 1, 5000), (API, 1), now_ms=5000)
    ledger.charge([OTHER], now_ms=5000)
    assert ledger.evictions == 2
    ledger.report([DATABASE.sample(1), Guard("cache", 1).sample(1)], now_ms=5000)
    assert ledger.evictions == 3


@pytest.mark.parametrize(("max_grants", "kept"), [(inf, 20), (12, 6), (8, 4)])
@pytest.mark.parametrize("spends", [False, True])
def test_the_oldest_buckets_go_to_keep_within_a_quarter_of_max_grants(max_grants, kept, spends):
    ledger, counts = Ledger(100, max_grants=max_grants), []
    for number in range(20):
        for limit in [API.per(number)] * 2:
            if spends:
                ledger.spend((limit, 1), now_ms=number)
            else:
                ledger.charge([limit], now_ms=number)
        counts.append(ledger.bucket_count)
    assert max(counts) <= kept * 1.25
    assert [ledger.used(API.per(19 - age), now_ms=20) for age in range(kept)] == [2] * kept


def test_spending_in_a_full_ledger_that_forgets_drops_the_oldest_bucket():
    ledger = Ledger(1)
    assert [ledger.spend((each, 1), now_ms=0) for each in (API, OTHER)] == ["charged"] * 2
    assert (used(ledger, 0), ledger.evictions) == ([0], 1)


def test_a_full_ledger_that_refuses_counts_every_new_bucket_and_no_refunded_one():
    ledger = Ledger(2, when_full="refuse")
    assert not ledger.take([API.per(name) for name in "abc"], now_ms=0)
    ledger.refund(ledger.take([API, OTHER], now_ms=0), (API, 1), now_ms=0)
    assert take(ledger, 10, 0)


def test_a_sample_fails_a_guard_until_its_time_is_up_and_a_threshold_of_zero_always_does(ledger):
    ledger.report([DATABASE.sample(50)] * 2, now_ms=0)
    assert not ledger.take([], [DATABASE], now_ms=999) and ledger.take([], [DATABASE], now_ms=1000)
    never = LatencyGuard(DATABASE.latency_tracker_id, 0, 1000, 10, 1)
    assert not ledger.decide([], [never], now_ms=1000).success


def test_beyond_1024_grants_those_of_one_slot_return_together_with_the_last_of_them():
    ledger, busy = Ledger(1), Limit("busy", "5000/10240ms")  # so a slot is 10 ms
    ledger.charge([busy] * 1024, now_ms=0)
    for now_ms in (101, 105, 103, 111, 119):
        ledger.charge([busy.cost(2)], now_ms=now_ms)
    in_use = [ledger.used(busy, now_ms=10_240 + each) for each in (-1, 0, 104, 105, 118, 119)]
    assert in_use == [1034, 10, 10, 4, 4, 0]


def test_a_crowd_is_freed_256_buckets_at_a_time_or_as_fast_as_its_room_is_needed():
    ledger, crowd = Ledger(600, when_full="refuse"), [API.per(number) for number in range(600)]
    ledger.charge(crowd, now_ms=0)
    ledger.expire(now_ms=1000)
    assert len(ledger._buckets._items) == 600 - 256
    assert ledger.has_room_for([each.per("new") for each in crowd], [], now_ms=1000)
