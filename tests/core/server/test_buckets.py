import pickle

from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import Guard, Limit, ResourceRequest

from .bench import Bench

FIVE = Limit("five", "5/second")
TWO = Limit("two", "2/second")


def test_a_token_returns_exactly_one_window_after_its_grant():
    bench = Bench()
    assert bench.entries(FIVE.cost(3)) == [(3, 0)]
    bench.now_ms = 400
    assert bench.entries(FIVE.cost(2)) == [(5, 0)]
    bench.now_ms = 999.9
    assert bench.entries(FIVE) == [(5, 1)]
    bench.now_ms = 1000
    assert bench.entries(FIVE.cost(4)) == [(2, 1)]
    assert bench.entries(FIVE.cost(3)) == [(5, 0)]


def test_a_denial_consumes_nothing_from_any_bucket():
    bench = Bench()
    assert bench.entries(FIVE, TWO.cost(3)) == [(0, 0), (0, 1)]
    assert not bench.charges
    assert bench.entries(FIVE.cost(5), TWO.cost(2)) == [(5, 0), (2, 0)]


def test_a_failed_guard_consumes_nothing():
    bench = Bench()
    guard = Guard("db", 10, min_sample_threshold=1)
    bench.report(guard, 10)
    assert not bench.ask(FIVE, guards=[guard]).success
    assert bench.entries(FIVE.cost(0)) == [(0, 0)]


def test_entries_for_one_bucket_add_up_and_come_back_in_order():
    bench = Bench()
    assert bench.entries(FIVE.cost(3), TWO, FIVE.cost(3), FIVE) == [(0, 0), (0, 0), (0, 1), (0, 1)]
    result = bench.ask(FIVE.cost(3), TWO, FIVE.cost(2))
    assert [(each.bucket_id, each.actual_rate) for each in result.resources] == [
        (FIVE.bucket_id, 5),
        (TWO.bucket_id, 1),
        (FIVE.bucket_id, 5),
    ]


def test_zero_tokens_reads_even_a_full_bucket_and_creates_none():
    bench = Bench()
    assert bench.entries(TWO.cost(0)) == [(0, 0)]
    assert bench.replica.statistics().buckets == 0
    bench.ask(TWO.cost(2))
    assert bench.entries(TWO.cost(0)) == [(2, 0)]


def test_extreme_settings():
    bench = Bench()
    assert bench.entries(*[Limit("none", "0/s").cost(65535)] * 2) == [(0, 65535)] * 2
    no_window = ResourceRequest(bytes(16), 0, 1)
    assert bench.entries(no_window) == bench.entries(no_window) == [(1, 0)]


def test_one_id_with_other_settings_is_another_bucket():
    bench = Bench()
    bench.ask(ResourceRequest(bytes(16), 60_000, 1))
    assert bench.ask(ResourceRequest(bytes(16), 1000, 1)).success


def test_a_bucket_past_the_quota_is_denied_until_another_falls_idle():
    bench = Bench(rate_buckets_max=2)
    long = Limit("long", "9/hour")
    bench.ask(long)
    assert bench.entries(FIVE, TWO) == [(0, 0), (0, 1)]
    assert bench.ask(FIVE, FIVE, long).success
    bench.now_ms = 600
    assert bench.ask(FIVE).success
    bench.now_ms = 1599
    assert not bench.ask(TWO).success
    bench.now_ms = 1600
    assert bench.ask(TWO).success


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 7)), max_size=60))
def test_decisions_agree_with_a_count_over_the_whole_history(steps):
    bench = Bench()
    limit = Limit("x", "6/100ms")
    history = []
    for gap_ms, tokens in steps:
        bench.now_ms += gap_ms
        used = sum(taken for at_ms, taken in history if at_ms > bench.now_ms - 100)
        deficit = max(0, used + tokens - 6)
        if not deficit:
            history.append((bench.now_ms, tokens))
            used += tokens
        assert bench.entries(limit.cost(tokens)) == [(used, deficit)]


def test_a_busy_bucket_stops_growing_and_errs_by_a_thousandth_of_its_window_on_the_safe_side():
    bench = Bench()
    limit = Limit("huge", "1000000/10240ms")
    sizes = []
    for bench.now_ms in range(15_000):
        [(used, _)] = bench.entries(limit)
        assert 0 <= used - min(bench.now_ms + 1, 10_240) <= 10
        if bench.now_ms % 5000 == 999:
            sizes.append(len(pickle.dumps(bench.replica._ledger)))
    assert max(sizes) < 2.2 * sizes[0]


def test_a_burst_of_callers_is_decided_exactly_and_then_forgotten():
    bench = Bench()
    shared = Limit("shared", "4000/second")
    assert sum(bench.ask(shared, TWO.per(user)).success for user in range(10_000)) == 4000
    bench.report(Guard("db", 10, ttl_ms=500), 3)
    held = bench.replica.statistics()
    assert (held.granted, held.denied) == (4000, 6000)
    assert (held.buckets, held.trackers, held.remembered_answers) == (4001, 1, 10_000)
    bench.now_ms = 1000
    bench.deliver(b"")
    held = bench.replica.statistics()
    assert (held.buckets, held.trackers, held.remembered_answers) == (0, 0, 0)
