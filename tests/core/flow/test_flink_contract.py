"""What code that was ported from Flink relies on."""

import math
from typing import get_args

import pytest

from ratelimitly_core import flow
from ratelimitly_core.flow import RateLimitingStrategyTester, ScriptedRequest, _tester

from .helpers import FourMethods, RecordedMetrics, blocks, finish, round_trip, start


class Subclass(FourMethods, flow.RateLimitingStrategy):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: FourMethods(95),
        lambda: Subclass(95),
        lambda: flow.MultiTierRateLimitingStrategy(FourMethods(95), FourMethods(15)),
        lambda: flow.MetricsEnabledRateLimitingStrategy(FourMethods(95), RecordedMetrics()),
    ],
)
def test_four_methods_are_enough(make):
    tester = RateLimitingStrategyTester(make)
    assert tester.run_script([ScriptedRequest(1, 5000)] * 3).waits_ms == (0, 100, 200)
    phase = flow.Phase(duration_ms=5000, capacity=1000, latency_ms=10)
    report = tester.run(flow.Scenario("paced", [phase], queue_size=100))
    assert report.goodput_share == pytest.approx(0.1, abs=0.005)


def test_a_script_gives_up_on_a_polled_strategy_that_never_lets_go(monkeypatch):
    monkeypatch.setattr(_tester, "_POLLS_IN_AN_HOUR", 1000)
    tester = RateLimitingStrategyTester(lambda: FourMethods(math.inf))
    with pytest.raises(RuntimeError, match="still blocks a batch of 1"):
        tester.run_script([ScriptedRequest(1, 1)] * 2)


def test_a_polled_tier_cannot_be_listed_twice():
    with pytest.raises(ValueError, match="twice"):
        flow.MultiTierRateLimitingStrategy(*[FourMethods()] * 2)


def test_no_tiers_never_block():
    strategy = flow.MultiTierRateLimitingStrategy()
    round_trip(strategy, 5, failed=5)
    assert not blocks(strategy, 10**6)
    assert strategy.get_max_batch_size(0) >= 10**6


def test_a_scaler_can_be_of_any_type():
    assert get_args(flow.ScalingStrategy[float]) == (float,)
    fixed = flow.NoOpScalingStrategy[float]()
    assert (fixed.scale_up(1.5), fixed.scale_down(1.5)) == (1.5, 1.5)


def test_the_back_off_scaler_is_seeded_by_default():
    def cuts():
        scaler = flow.ExponentialBackoffScalingStrategy()
        return [scaler.scale_down(10**6) for _ in range(10)]

    assert cuts() == cuts()
    assert len(set(cuts())) == 10  # the divisor has stopped at 64, so the rest is jitter


def test_the_gauge_follows_the_maximum_batch_and_not_the_request():
    metrics = RecordedMetrics()
    window = flow.CongestionControlRateLimitingStrategy(1, 100, flow.AIMDScalingStrategy(200))
    strategy = flow.MetricsEnabledRateLimitingStrategy(window, metrics)
    start(strategy, 3)
    assert metrics.gauges == {"current_batch_size": 100}
    finish(strategy, 3, failed=1)
    assert metrics.gauges == {"current_batch_size": 50}
