import dataclasses

import pytest

from ratelimitly_core import flow
from ratelimitly_core.flow import GradientRateLimitingStrategy, RateLimitingStrategyTester

from .helpers import blocks, finish, round_trip, start


@pytest.mark.parametrize(("capacity", "seed"), [(200, 0), (20_000, 2)])
@pytest.mark.parametrize("name", ["steady", "capacity-step", "latency-doubling"])
def test_finds_the_capacity_without_tuning(name, capacity, seed):
    scenario = flow.built_in_scenarios(capacity=capacity)[name]
    report = RateLimitingStrategyTester(GradientRateLimitingStrategy, seed=seed).run(scenario)
    assert 0.9 <= report.goodput_share <= 1
    assert report.attempts_per_delivery <= 1.05


def run(scenario):
    return RateLimitingStrategyTester(GradientRateLimitingStrategy).run(scenario)


SLOTTED = [name for name, each in flow.built_in_scenarios().items() if each.server != "pipeline"]


@pytest.mark.parametrize("name", [*SLOTTED, "hung-requests"])
def test_holds_up_on_harder_destinations(name):
    report = run(name)
    assert 0.85 <= report.goodput_share <= 1
    assert report.attempts_per_delivery <= 1.2


def test_keeps_a_deep_queue_short():
    report = run(dataclasses.replace(flow.built_in_scenarios()["steady"], queue_size=10**6))
    assert report.goodput_share > 0.9
    assert report.queue_delay_p99_ms < 50


@pytest.mark.parametrize("name", ["outage", "hung-requests", "random-loss"])
def test_recovers_from_failures(name):
    report = run(name)
    assert report.recovery_ms < 10_000
    assert report.attempts_per_delivery <= 1.05


def test_writers_share_fairly():
    assert run("several-writers").fairness > 0.9


def test_the_limit_does_not_grow_while_unused():
    strategy = GradientRateLimitingStrategy(initial_limit=100)
    for step in range(1000):
        round_trip(strategy, 1, 10 * step, latency_ms=10)
        assert strategy.limit <= 100


def saturate(strategy, rounds, **outcome):
    for step in range(rounds):
        size, count = strategy.get_max_batch_size(0), 0
        while not blocks(strategy, size):
            start(strategy, size, 1000 * step)
            count += 1
        for _ in range(count):
            options = {"started_ms": 1000 * step} | outcome
            options["failed"] = size if outcome.get("failed") else 0
            finish(strategy, size, 1000 * step + 1000, **options)


def test_steady_timeouts_shrink_the_limit_although_latency_is_flat():
    strategy = GradientRateLimitingStrategy(initial_limit=100)
    saturate(strategy, 30, failed=True)
    assert strategy.limit == 1


def test_timeouts_among_quick_successes_do_not_grow_the_limit():
    phase = flow.Phase(duration_ms=60_000, capacity=10**6, latency_ms=50, hang=0.3)
    report = run(flow.Scenario("hangs", [phase], queue_size=10**6))
    assert max(point.limit for point in report.timeline[40:]) < 30


def test_without_start_times_it_goes_by_failures_alone():
    strategy = GradientRateLimitingStrategy(ceiling=500)
    saturate(strategy, 20, started_ms=None)
    assert strategy.limit == 500
    saturate(strategy, 4, started_ms=None, failed=True)
    assert strategy.limit <= 125


def test_a_caller_with_one_request_at_a_time_gets_larger_batches():
    strategy = GradientRateLimitingStrategy()
    for step in range(100):
        round_trip(strategy, strategy.get_max_batch_size(0), 10 * step, latency_ms=10)
    assert strategy.get_max_batch_size(0) > 100


def test_failures_during_a_probe_still_cut_the_limit():
    strategy = GradientRateLimitingStrategy(ceiling=800)
    now_ms, peak = 0, 0
    while strategy.limit >= peak:
        peak = strategy.limit
        round_trip(strategy, strategy.get_max_batch_size(0), now_ms := now_ms + 10, latency_ms=10)
    probing = strategy.limit
    for _ in range(4):
        round_trip(strategy, 6, now_ms := now_ms + 10, failed=6)
    assert strategy.limit < probing


def test_one_refusal_is_no_overload_but_two_in_a_row_cut_to_what_was_accepted():
    strategy = GradientRateLimitingStrategy(initial_limit=80)
    for _ in range(8):
        start(strategy, 10)
    finish(strategy, 10, 5, failed=10, started_ms=0)
    assert strategy.limit == 80
    finish(strategy, 10, 5, failed=10, started_ms=0)
    assert strategy.limit == 60


def test_a_hung_request_makes_way_only_once_later_ones_have_succeeded():
    strategy = GradientRateLimitingStrategy(initial_limit=8, ceiling=8)
    start(strategy, 4)
    assert blocks(strategy, 5, now_ms=10**6)
    for step in range(10):
        round_trip(strategy, 1, 10 * step, latency_ms=10)
    assert not blocks(strategy, 8)
    finish(strategy, 4, 1000, failed=4, started_ms=0)
    assert (strategy.limit, blocks(strategy, 8), blocks(strategy, 9)) == (8, False, True)
