"""The rules that hold for every strategy."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ratelimitly_core import flow

from .helpers import RecordedMetrics, blocks, finish, ready_at, round_trip, start

CEILING = 40
SCALERS = {
    "aimd": lambda: flow.AIMDScalingStrategy(CEILING),
    "tcp": lambda: flow.TCPLikeScalingStrategy(16, ceiling=CEILING),
    "backoff": lambda: flow.ExponentialBackoffScalingStrategy(lambda: 0.3, ceiling=CEILING),
    "percentile": lambda: flow.PercentileBasedScalingStrategy(50, 100, ceiling=CEILING),
}


def breaker():
    return flow.CircuitBreakerRateLimitingStrategy(3, 100, 2, failure_rate_threshold=0.4)


def bucket():
    return flow.TokenBucketRateLimitingStrategy(CEILING, 33.3)


def window(scaler="aimd", **options):
    return flow.CongestionControlRateLimitingStrategy(4, 10, SCALERS[scaler](), **options)


STRATEGIES = {
    **{f"congestion-{name}": lambda name=name: window(name) for name in SCALERS},
    "congestion-once": lambda: window(one_decrease_per_round_trip=True),
    "adaptive": lambda: flow.AdaptiveRateLimitingStrategy(4, 10, SCALERS["aimd"](), stall_ms=500),
    "token-bucket": bucket,
    "breaker": breaker,
    "gradient": lambda: flow.GradientRateLimitingStrategy(ceiling=CEILING),
    "no-op": flow.NoOpRateLimitingStrategy,
    "multi-tier": lambda: flow.MultiTierRateLimitingStrategy(window(), breaker(), bucket()),
    "no-tiers": flow.MultiTierRateLimitingStrategy,
    "metrics": lambda: flow.MetricsEnabledRateLimitingStrategy(breaker(), RecordedMetrics()),
}
every_strategy = pytest.mark.parametrize("make", STRATEGIES.values(), ids=STRATEGIES)


def answers(strategy, now_ms):
    most = strategy.get_max_batch_size(now_ms)
    sizes = sorted({0, 1, min(most, CEILING), min(most + 1, CEILING)})
    return most, {n: (blocks(strategy, n, now_ms), ready_at(strategy, n, now_ms)) for n in sizes}


def check_rules(strategy, now_ms, in_flight):
    most, by_size = answers(strategy, now_ms)
    assert most >= 0
    assert 1 <= getattr(strategy, "limit", 1) <= CEILING
    for size, (blocked, ready_ms) in by_size.items():
        if most == 0:
            assert blocked
        if ready_ms is not None:
            assert blocked
            assert ready_ms > now_ms
            assert not blocks(strategy, size, ready_ms)
        elif blocked and size <= max(1, most):
            assert in_flight


@every_strategy
@settings(max_examples=settings.default.max_examples // 4)
@given(random=st.randoms(use_true_random=True), failure_rate=st.sampled_from([0, 0.1, 0.5, 1]))
def test_rules_hold_under_any_history(make, random, failure_rate):
    # The twin gets the same history but no queries, so it shows whether they change anything.
    strategy, twin, in_flight, now_ms = make(), make(), [], random.uniform(-1e3, 1e9)
    for _ in range(100):
        now_ms += random.choice([0, 0, 0.1, 7, 100, 1000 * random.random()])
        check_rules(strategy, now_ms, in_flight)
        size = random.randint(0, min(CEILING, max(1, strategy.get_max_batch_size(now_ms))))
        if in_flight and random.random() < 0.5:
            size, started_ms = in_flight.pop(random.randrange(len(in_flight)))
            outcome = {
                "failed": random.randint(0, size) if random.random() < failure_rate else 0,
                "started_ms": started_ms if random.random() < 0.9 else None,
                "abandoned": random.random() < 0.05,
            }
            finish(strategy, size, now_ms, **outcome)
            finish(twin, size, now_ms, **outcome)
        elif not blocks(strategy, size, now_ms) or random.random() < 0.1:
            start(strategy, size, now_ms)
            start(twin, size, now_ms)
            in_flight.append((size, now_ms))
        if random.random() < 0.04:
            assert answers(strategy, now_ms) == answers(copy.deepcopy(twin), now_ms)
    assert answers(strategy, now_ms) == answers(twin, now_ms)


@every_strategy
def test_an_empty_batch_frees_its_slot_and_is_no_sample(make):
    strategy, twin = make(), make()
    for each in (strategy, twin):
        round_trip(each, 2, failed=2)
    for _ in range(50):
        round_trip(strategy, 0)
    assert answers(strategy, 0) == answers(twin, 0)
    for each in (strategy, twin):
        round_trip(each, 1, failed=1)
    assert answers(strategy, 0) == answers(twin, 0)


@every_strategy
def test_a_completion_without_a_start_is_an_error_and_changes_nothing(make):
    strategy = make()
    with pytest.raises(ValueError, match="register_in_flight_request"):
        finish(strategy, 1, failed=1)
    assert answers(strategy, 0) == answers(make(), 0)
    start(strategy, 2)
    with pytest.raises(ValueError, match="batch_size 3"):
        finish(strategy, 3)
