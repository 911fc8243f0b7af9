import math
import random

import pytest

from ratelimitly_core import flow

from .helpers import RecordedMetrics, configuration

AIMD = flow.AIMDScalingStrategy(10)
NO_OP = flow.NoOpRateLimitingStrategy()
WINDOW = {
    "max_in_flight_requests": 1,
    "initial_max_in_flight_messages": 1,
    "scaling_strategy": AIMD,
}
PHASE = {"duration_ms": 1, "capacity": 1, "latency_ms": 1}
HUGE = [10**400, -(10**5000)]  # too large for a float, and too long to print
COUNT = [0, -1, 1.5, True, "1", *HUGE]
DURATION = [0, -1, math.nan, math.inf, "1", True, *HUGE]

# What to call, arguments that it accepts, and bad values for each field.
CASES = [
    (flow.RequestInfo, {"batch_size": 0}, {"batch_size": [-1, 1.0]}),
    (
        flow.ResultInfo,
        {"failed_messages": 0, "batch_size": 1},
        {"failed_messages": [-1, 2], "started_ms": [math.nan]},
    ),
    (flow.MovingAverage, {"window_size": 1}, {"window_size": [*COUNT, 2**64]}),
    (
        flow.AIMDScalingStrategy,
        {"rate_threshold": 1},
        {"rate_threshold": COUNT, "increase_rate": COUNT, "decrease_factor": [0, 1, math.nan]},
    ),
    (
        flow.TCPLikeScalingStrategy,
        {"slow_start_threshold": 1},
        {"slow_start_threshold": COUNT, "ceiling": COUNT},
    ),
    (flow.ExponentialBackoffScalingStrategy, {"random": random.random}, {"random": [0.5]}),
    (
        flow.PercentileBasedScalingStrategy,
        {"target_p95_ms": 5, "target_p99_ms": 5},
        {"target_p95_ms": DURATION, "target_p99_ms": [4], "history_size": [*COUNT, 2**64]},
    ),
    (
        flow.CongestionControlRateLimitingStrategy,
        WINDOW,
        {
            "max_in_flight_requests": COUNT,
            "initial_max_in_flight_messages": COUNT,
            "scaling_strategy": [None, flow.AIMDScalingStrategy],
        },
    ),
    (
        flow.AdaptiveRateLimitingStrategy,
        WINDOW,
        {
            "scale_up_success_rate": [95, 0.5],
            "scale_down_latency_ms": [0, 999],
            "stall_ms": DURATION,
            "stall_factor": [1],
        },
    ),
    (
        flow.TokenBucketRateLimitingStrategy,
        {"max_tokens": 1, "refill_rate": 0.5},
        {"max_tokens": COUNT, "refill_rate": DURATION},
    ),
    (
        flow.CircuitBreakerRateLimitingStrategy,
        {"failure_threshold": 1, "timeout_ms": 1, "half_open_max_requests": 1},
        {
            "failure_threshold": COUNT,
            "timeout_ms": DURATION,
            "half_open_max_requests": COUNT,
            "probe_timeout_ms": DURATION,
            "failure_rate_threshold": [0, 50],
            "on_transition": ["log"],
        },
    ),
    (flow.GradientRateLimitingStrategy, {}, {"tolerance": [1, math.nan], "initial_limit": COUNT}),
    (
        flow.MetricsEnabledRateLimitingStrategy,
        {"delegate": NO_OP, "metrics": RecordedMetrics()},
        {"delegate": [AIMD], "metrics": [{}]},
    ),
    (flow.strategy_for_environment, {"name": "default"}, {"name": [None]}),
    (
        configuration,
        {},
        {
            "max_batch_size": COUNT,
            "max_batch_size_in_bytes": [*COUNT, 29],
            "max_in_flight_requests": COUNT,
            "max_buffered_requests": [*COUNT, 10],
            "max_time_in_buffer_ms": DURATION,
            "max_record_size_in_bytes": COUNT,
            "rate_limiting_strategy": [AIMD, flow.NoOpRateLimitingStrategy],
            "request_timeout_ms": DURATION,
            "fail_on_timeout": ["no"],
            "max_attempts": COUNT,
            "retry_backoff_ms": DURATION,
            "max_retry_backoff_ms": [99],
            "retry_on": [OSError, (OSError(),), (KeyboardInterrupt,)],
        },
    ),
    (
        flow.SinkWriterMachine,
        {"configuration": configuration(), "random": random.random},
        {"configuration": [{}], "size_of": [4], "on_undelivered": [[]], "quota_records": COUNT},
    ),
    (flow.RetryLater, {}, {"retry_after": [True, [120]]}),
    (flow.Phase, PHASE, {"duration_ms": DURATION, "capacity": [-1], "loss": [2], "demand": [-1]}),
    (flow.Phase, PHASE, {"errors": [5], "jitter": [60], "tail": [-1, 1000, math.nan]}),
    (
        flow.Scenario,
        {"name": "x", "phases": [flow.Phase(**PHASE)], "queue_size": 1},
        {"phases": [[], [1]], "queue_size": COUNT, "writers": COUNT, "server": ["slots", None]},
    ),
    (flow.ScriptedRequest, {"size": 1, "latency_ms": 0}, {"size": COUNT, "failures": [2]}),
    (
        flow.RateLimitingStrategyTester,
        {"make_strategy": flow.NoOpRateLimitingStrategy},
        {"make_strategy": [NO_OP]},
    ),
]


@pytest.mark.parametrize(("make", "good", "bad"), CASES, ids=[case[0].__name__ for case in CASES])
def test_bad_arguments_are_refused_by_name(make, good, bad):
    make(**good)
    for field, values in bad.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=field):
                make(**good | {field: value})


def test_multi_tier_needs_strategies():
    with pytest.raises((TypeError, ValueError), match="strategies"):
        flow.MultiTierRateLimitingStrategy([NO_OP])


@pytest.mark.parametrize("record", [5, {"text": "x" * 900}, ["x" * 900], ("key", b"value")])
def test_a_record_that_len_cannot_measure_points_to_size_of(record):
    machine = flow.SinkWriterMachine(configuration(), random=random.random)
    with pytest.raises(TypeError, match=rf"type {type(record).__name__} in bytes.*size_of"):
        machine.measure(record)
    assert [machine.measure(each) for each in ("ab", bytearray(2), memoryview(b"ab"))] == [2] * 3
