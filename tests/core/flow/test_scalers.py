import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import flow

from .helpers import round_trip


def trajectory(step, value, count):
    return [value := step(value) for _ in range(count)]


def test_aimd_increases_as_flink_does():
    assert flow.AIMDScalingStrategy(100).scale_up(4) == 14
    assert flow.AIMDScalingStrategy(20).scale_up(24) == 20


@pytest.mark.parametrize(
    ("factor", "value", "expected"),
    [(0.4, 10, 4), (0.4, 314, 126), (0.1, 1, 1), (0.7, 15, 11), (0.7, 45, 31)],
)
def test_aimd_decreases_as_flink_does(factor, value, expected):
    assert flow.AIMDScalingStrategy(1000, 10, factor).scale_down(value) == expected


def test_aimd_rounds_halves_up_not_to_even():
    assert trajectory(flow.AIMDScalingStrategy(1000).scale_down, 100, 7) == [50, 25, 13, 7, 4, 2, 1]


def test_tcp_doubles_to_its_threshold_then_adds_one():
    assert trajectory(flow.TCPLikeScalingStrategy(10).scale_up, 1, 6) == [2, 4, 8, 10, 11, 12]


def test_tcp_scales_the_value_given_not_a_private_window():
    assert flow.TCPLikeScalingStrategy(1000).scale_up(100) == 200


def test_tcp_halves_and_leaves_slow_start():
    scaler = flow.TCPLikeScalingStrategy(1000)
    assert scaler.scale_down(100) == 50
    assert scaler.scale_up(50) == 51


def test_backoff_grows_by_doubling_or_by_ten():
    scaler = flow.ExponentialBackoffScalingStrategy(random.random)
    assert trajectory(scaler.scale_up, 4, 4) == [8, 16, 26, 36]


def test_backoff_second_failure_does_not_collapse_to_one():
    scaler = flow.ExponentialBackoffScalingStrategy(lambda: 1.0)
    assert trajectory(scaler.scale_down, 1000, 3) == [500, 125, 15]


def test_backoff_divisor_stops_at_64_and_resets_on_success():
    scaler = flow.ExponentialBackoffScalingStrategy(lambda: 1.0)
    assert [scaler.scale_down(6400) for _ in range(8)][-3:] == [100, 100, 100]
    scaler.scale_up(1)
    assert scaler.scale_down(6400) == 3200


def test_backoff_shrinks_even_with_the_mildest_jitter():
    assert flow.ExponentialBackoffScalingStrategy(lambda: 0.0).scale_down(100) == 99


def percentile_scaler(latencies, **options):
    scaler = flow.PercentileBasedScalingStrategy(100, 200, **options)
    for latency in latencies:
        scaler.record_latency(latency)
    return scaler


@pytest.mark.parametrize(
    ("latencies", "up", "down"),
    [
        pytest.param([], 110, 50, id="no samples"),
        pytest.param([10] * 100, 110, 50, id="fast failures still shrink it"),
        pytest.param([70] * 100, 100, 50, id="p95 near target"),
        pytest.param([10] * 98 + [150] * 2, 100, 50, id="p99 near target"),
        pytest.param([150] * 100, 100, 50, id="p95 over"),
        pytest.param([10] * 98 + [250] * 2, 100, 25, id="p99 over"),
        pytest.param([10] * 99 + [250], 110, 50, id="one outlier"),
    ],
)
def test_percentile_steps(latencies, up, down):
    scaler = percentile_scaler(latencies)
    assert (scaler.scale_up(100), scaler.scale_down(100)) == (up, down)


def test_percentile_grows_small_limits():
    assert trajectory(percentile_scaler([1]).scale_up, 1, 9) == list(range(2, 11))


def test_percentile_history_is_bounded():
    assert percentile_scaler([900] * 500 + [1] * 20, history_size=20).scale_up(100) == 110


@pytest.mark.parametrize(
    "kind", [flow.CongestionControlRateLimitingStrategy, flow.AdaptiveRateLimitingStrategy]
)
def test_strategies_feed_the_percentile_scaler(kind):
    strategy = kind(10, 100, percentile_scaler([]))
    round_trip(strategy, 1, failed=1, latency_ms=300)
    assert strategy.limit == 25


@given(
    scaler=st.sampled_from(
        [
            lambda ceiling: flow.AIMDScalingStrategy(ceiling, 7, 0.9),
            lambda ceiling: flow.TCPLikeScalingStrategy(64, ceiling=ceiling),
            lambda ceiling: flow.ExponentialBackoffScalingStrategy(
                random.Random(0).random, ceiling=ceiling
            ),
            lambda ceiling: percentile_scaler([1], ceiling=ceiling),
        ]
    ),
    ceiling=st.integers(1, 100),
    runs=st.lists(st.tuples(st.booleans(), st.integers(1, 40))),
)
def test_limits_stay_between_one_and_the_ceiling(scaler, ceiling, runs):
    scaler, value = scaler(ceiling), 1
    for up, count in runs:
        for _ in range(count):
            before, value = value, (scaler.scale_up if up else scaler.scale_down)(value)
            assert before <= value <= ceiling if up else 1 <= value <= before
