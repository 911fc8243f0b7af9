import copy
import dataclasses
import math

import pytest

from ratelimitly_core import flow
from ratelimitly_core.flow import RequestInfo, ResultInfo, State, StrategyGate

from .helpers import RecordedMetrics, round_trip


class UsersWrapper:
    """A strategy that the library can't look into."""

    def __init__(self, inner):
        self.inner, self.heard = inner, []
        self.should_block, self.ready_at_ms = inner.should_block, inner.ready_at_ms
        self.get_max_batch_size = inner.get_max_batch_size

    def register_in_flight_request(self, request, now_ms):
        self.heard.append((request, now_ms))
        self.inner.register_in_flight_request(request, now_ms)

    def register_completed_request(self, result, now_ms):
        self.heard.append((result, now_ms))
        self.inner.register_completed_request(result, now_ms)


def one_at_a_time():
    return flow.CongestionControlRateLimitingStrategy(1, 1, flow.AIMDScalingStrategy(1))


def breaker(on_transition):
    return flow.CircuitBreakerRateLimitingStrategy(1, 100, 1, on_transition=on_transition)


def run_notices(gate):
    for notice in gate.take_notices():
        notice()


@pytest.mark.parametrize(
    ("outcome", "result"),
    [
        ("succeeded", ResultInfo(0, 1, 5)),
        ("failed", ResultInfo(1, 1, 5)),
        ("abandoned", ResultInfo(0, 1, 5, abandoned=True)),
    ],
)
def test_a_call_is_a_batch_of_one(outcome, result):
    strategy = UsersWrapper(one_at_a_time())
    gate = StrategyGate(strategy)
    assert gate.try_enter("a", now_ms=5)
    gate.leave("a", outcome, now_ms=8)
    assert strategy.heard == [(RequestInfo(1), 5), (result, 8)]
    heard = strategy.heard[1][0]
    assert dataclasses.asdict(heard) == dataclasses.asdict(result)
    assert copy.deepcopy(heard) == result


def test_only_a_call_that_holds_a_slot_frees_one():
    gate = StrategyGate(one_at_a_time())
    assert gate.try_enter("a", now_ms=0)
    assert not gate.try_enter("b", now_ms=0)
    gate.leave("b", "abandoned", now_ms=0)
    assert not gate.try_enter("b", now_ms=0)
    gate.leave("a", "succeeded", now_ms=1)
    assert gate.try_enter("b", now_ms=1)
    gate.leave("a", "succeeded", now_ms=1)
    assert not gate.try_enter("c", now_ms=1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        UsersWrapper,
        lambda inner: flow.MultiTierRateLimitingStrategy(one_at_a_time(), UsersWrapper(inner)),
    ],
)
def test_listeners_wait_for_their_notices_at_any_depth(wrap):
    moves, metrics = [], RecordedMetrics()
    inner = breaker(lambda *move: moves.append(move))
    gate = StrategyGate(wrap(flow.MetricsEnabledRateLimitingStrategy(inner, metrics)))
    gate.try_enter("a", now_ms=0)
    gate.leave("a", "failed", now_ms=7)
    assert not gate.try_enter("b", now_ms=106)
    assert gate.try_enter("c", now_ms=110)
    assert (moves, metrics.counters, metrics.gauges, metrics.histograms) == ([], {}, {}, {})
    run_notices(gate)
    assert moves == [(State.CLOSED, State.OPEN, 7), (State.OPEN, State.HALF_OPEN, 107)]
    assert metrics.counters == {"requests_allowed": 2, "requests_blocked": 1}
    assert metrics.gauges == {"current_batch_size": 0}  # the only probe is out
    assert metrics.histograms == {"request_latency": [7]}
    assert gate.take_notices() == []


def test_each_blocked_call_is_counted():
    metrics = RecordedMetrics()
    counted = flow.MetricsEnabledRateLimitingStrategy(one_at_a_time(), metrics)
    gate = StrategyGate(flow.MultiTierRateLimitingStrategy(counted))
    for call in range(4):
        gate.try_enter(call, now_ms=0)
        run_notices(gate)
    assert metrics.counters == {"requests_allowed": 1, "requests_blocked": 3}


def test_a_strategy_behind_a_gate_still_tells_a_direct_caller_at_once():
    moves = []
    strategy = breaker(lambda *move: moves.append(move))
    gate = StrategyGate(strategy)
    gate.try_enter("a", now_ms=0)
    round_trip(strategy, 1, failed=1)
    assert (len(moves), gate.take_notices()) == (1, [])


def test_bad_arguments_are_refused_and_cost_no_slot():
    for strategy in (None, flow.NoOpRateLimitingStrategy):
        with pytest.raises(TypeError, match="strategy must be a RateLimitingStrategy"):
            StrategyGate(strategy)
    gate = StrategyGate(one_at_a_time())
    with pytest.raises(ValueError, match="now_ms"):
        gate.try_enter("a", now_ms=math.nan)
    assert gate.try_enter("a", now_ms=0)
    with pytest.raises(ValueError, match="entered already"):
        gate.try_enter("a", now_ms=0)
    with pytest.raises(ValueError, match="outcome"):
        gate.leave("a", "ok", now_ms=0)
    gate.leave("a", "succeeded", now_ms=0)
    assert gate.try_enter("a", now_ms=0)
