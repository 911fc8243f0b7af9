import copy
import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import HeldBack, flow
from ratelimitly_core.flow import RequestInfo, ResultInfo, State, StrategyGate

from .helpers import FourMethods, RecordedMetrics, round_trip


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


# The line


def window(size):
    return flow.CongestionControlRateLimitingStrategy(size, size, flow.AIMDScalingStrategy(size))


def lined_up(strategy, calls, **options):
    gate = StrategyGate(strategy, **options)
    for call in calls:
        gate.wait(call, now_ms=0)
    gate.take_woken()
    return gate


def test_a_freed_slot_goes_to_the_first_in_line_and_never_to_a_newcomer():
    gate = lined_up(one_at_a_time(), "abcd")
    assert gate.calls() == list("bcda")
    assert gate.wait("b", now_ms=1) == gate.wait("c", now_ms=1) == math.inf
    assert gate.take_woken() == []
    gate.leave("a", "succeeded", now_ms=2)
    assert gate.take_woken() == ["b", "c"], "the one who has the slot, and the new first"
    assert not gate.try_enter("e", now_ms=2)
    assert gate.wait("b", now_ms=3) is None
    assert gate.calls() == list("cdb")


def test_only_the_first_in_line_watches_the_clock_and_then_lets_in_all_that_fit():
    gate = lined_up(flow.TokenBucketRateLimitingStrategy(2, 10), "abcdef")
    assert (gate.wait("c", now_ms=0), gate.wait("d", now_ms=0)) == (100, math.inf)
    assert not gate.try_enter("g", now_ms=200)
    assert gate.wait("c", now_ms=200) is None
    assert gate.take_woken() == list("cde")
    assert gate.wait("e", now_ms=200) == 300


def test_the_timeout_counts_from_joining():
    gate = lined_up(flow.TokenBucketRateLimitingStrategy(1, 1), "a")
    assert gate.wait("b", now_ms=10, timeout_ms=50) == 60
    assert gate.wait("c", now_ms=10, timeout_ms=2000) == 2010
    assert gate.wait("b", now_ms=59, timeout_ms=50) == 60
    with pytest.raises(HeldBack, match=r"timeout: its strategy blocks, with 1 in flight and 2 wai"):
        gate.wait("b", now_ms=60)
    assert (gate.take_woken(), gate.wait("c", now_ms=60)) == (["c"], 1000)


@pytest.mark.parametrize("wrap", [lambda inner: inner, flow.MultiTierRateLimitingStrategy])
def test_a_refusal_names_an_open_breaker_and_when_it_may_admit(wrap):
    gate = lined_up(wrap(flow.CircuitBreakerRateLimitingStrategy(1, 30_000, 1)), "a")
    gate.leave("a", "failed", now_ms=0)
    with pytest.raises(HeldBack, match=r"breaker is open.*may next admit a call in 28\.5 s"):
        gate.wait("b", now_ms=1500, timeout_ms=0)
    assert gate.try_enter("probe", now_ms=30_000)
    with pytest.raises(HeldBack, match="breaker is half-open, with 1 in flight"):
        gate.wait("c", now_ms=30_000, timeout_ms=0)


def test_a_timeout_of_zero_takes_a_free_slot_and_waits_for_none():
    gate = StrategyGate(one_at_a_time())
    assert gate.wait("a", now_ms=0, timeout_ms=0) is None
    with pytest.raises(HeldBack):
        gate.wait("b", now_ms=0, timeout_ms=0)
    assert gate.calls() == ["a"]


@pytest.mark.parametrize(("most", "calls"), [(0, "a"), (2, "abc")])
def test_a_full_line_refuses_the_newcomer(most, calls):
    gate = lined_up(one_at_a_time(), calls, max_queued=most)
    with pytest.raises(HeldBack, match=f"line is full, with {most} calls"):
        gate.wait("x", now_ms=0)
    assert (sorted(gate.calls()), gate.take_woken()) == (list(calls), [])


def test_leaving_the_line_tells_the_strategy_nothing():
    strategy = UsersWrapper(one_at_a_time())
    gate = lined_up(strategy, "abcd")
    gate.leave("c", "failed", now_ms=1)
    assert gate.take_woken() == []
    gate.leave("b", "failed", now_ms=1)
    assert (gate.take_woken(), strategy.heard) == (["d"], [(RequestInfo(1), 0)])


def test_each_waiter_that_gives_up_was_counted_as_blocked_once():
    metrics = RecordedMetrics()
    gate = lined_up(flow.MetricsEnabledRateLimitingStrategy(one_at_a_time(), metrics), "abc")
    gate.wait("b", now_ms=1)
    gate.leave("b", "abandoned", now_ms=1)
    run_notices(gate)
    assert metrics.counters["requests_blocked"] == 2


def test_a_hold_stops_everyone_and_is_never_shortened():
    gate = StrategyGate(flow.NoOpRateLimitingStrategy())
    gate.hold(1500, now_ms=10)
    gate.hold(5, now_ms=20)
    assert gate.is_held(now_ms=1509) and not gate.is_held(now_ms=1510)
    assert not gate.try_enter("a", now_ms=30)
    assert (gate.wait("a", now_ms=30), gate.wait("b", now_ms=30)) == (1510, math.inf)
    with pytest.raises(HeldBack, match=r"Retry-After holds it for 1\.25 s more"):
        gate.wait("c", now_ms=260, timeout_ms=0)
    assert gate.wait("a", now_ms=1510) is None
    assert gate.take_woken() == ["a", "b"]


def test_a_restart_moves_the_start_of_a_call_that_has_a_slot():
    strategy = UsersWrapper(one_at_a_time())
    gate = lined_up(strategy, "ab")
    gate.restart("a", now_ms=40)
    gate.restart("b", now_ms=40)
    assert gate.wait("b", now_ms=40) == math.inf
    gate.leave("a", "succeeded", now_ms=50)
    assert strategy.heard[1] == (ResultInfo(0, 1, 40), 50)


def test_a_nested_call_goes_first_and_is_refused_only_in_a_deadlock():
    gate = StrategyGate(window(2))
    for call, caller in [("a", 1), ("b", 2), ("c", 3), ("a2", 1)]:
        gate.wait(call, now_ms=0, caller=caller)
    assert gate.calls() == ["a2", "c", "a", "b"]
    with pytest.raises(HeldBack, match="waits for a second one"):
        gate.wait("b2", now_ms=0, caller=2)
    assert gate.wait("a2", now_ms=0) == math.inf
    gate.leave("b", "succeeded", now_ms=1)
    assert (gate.wait("a2", now_ms=1), gate.wait("c", now_ms=1)) == (None, math.inf)


@pytest.mark.parametrize("rate", [10, 100])
def test_a_nested_call_waits_for_time(rate):
    bucket = flow.TokenBucketRateLimitingStrategy(1, rate)
    gate = StrategyGate(flow.MultiTierRateLimitingStrategy(bucket, FourMethods()))
    assert [gate.wait(call, now_ms=0, caller=1) for call in "ab"] == [None, 1000 / rate]


@pytest.mark.parametrize("base", [object, flow.RateLimitingStrategy])
def test_a_strategy_that_names_no_time_is_polled_but_not_in_a_deadlock(base):
    class Shut(base):
        is_shut = True
        register_in_flight_request = register_completed_request = lambda *_: None
        get_max_batch_size = lambda *_: 1  # noqa: E731

        def should_block(self, request, now_ms):
            return self.is_shut

    strategy = Shut()
    gate = StrategyGate(flow.MultiTierRateLimitingStrategy(window(9), strategy))
    assert gate.wait("a", now_ms=0, caller=1) == 10
    strategy.is_shut = False
    assert gate.wait("a", now_ms=10) is None
    strategy.is_shut = True
    gate.hold(50, now_ms=10)
    assert gate.wait("a2", now_ms=10, caller=1) == 60
    with pytest.raises(HeldBack, match="waits for a second one"):
        gate.wait("a2", now_ms=60)


def test_a_caller_may_wait_for_a_slot_that_it_has_detached():
    gate = StrategyGate(one_at_a_time())
    gate.wait("a", now_ms=0, caller=1)
    gate.wait("b", now_ms=0, caller=2)
    gate.detach("a")
    assert gate.wait("a2", now_ms=0, caller=1) == math.inf
    assert gate.calls() == ["b", "a2", "a"]


def test_a_strategy_that_would_block_for_ever_is_an_error():
    shared = one_at_a_time()
    shared.register_in_flight_request(RequestInfo(1), 0)
    with pytest.raises(RuntimeError, match="nothing in flight"):
        StrategyGate(shared).wait("a", now_ms=0)


def raising_once(strategy, name, error, *, is_counted):
    method = getattr(strategy, name)

    def once(*arguments):
        setattr(strategy, name, method)
        if is_counted:
            method(*arguments)
        raise error

    setattr(strategy, name, once)
    return strategy


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, ValueError])
@pytest.mark.parametrize("others", ["", "xy"])
@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize("name", ["register_in_flight_request", "register_completed_request"])
def test_an_exception_in_the_strategy_comes_once_and_loses_no_slot(name, is_counted, others, error):
    strategy = window(3)
    gate = lined_up(strategy, others)
    raising_once(strategy, name, error("once"), is_counted=is_counted)
    with pytest.raises(error, match="once"):
        gate.wait("a", now_ms=0)
        gate.leave("a", "succeeded", now_ms=0)
    gate.leave("a", "abandoned", now_ms=0)
    for call in others:
        gate.leave(call, "succeeded", now_ms=0)
    assert gate.calls() == []
    assert [gate.try_enter(call, now_ms=0) for call in "bcde"] == [True, True, True, False]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_strategy_that_raises_at_every_completion_keeps_no_call_in_the_gate(error):
    class Broken(FourMethods):
        def register_completed_request(self, result, now_ms):
            raise error("own")

    gate = lined_up(Broken(), "ab")
    for call in "ab":
        with pytest.raises(error, match="own"):
            gate.leave(call, "succeeded", now_ms=0)
        gate.leave(call, "abandoned", now_ms=0)
    assert gate.calls() == []


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize(
    "name", ["register_completed_request", "should_block", "register_in_flight_request"]
)
def test_the_line_moves_on_after_an_exception_while_a_slot_is_handed_over(name, is_counted):
    strategy = one_at_a_time()
    gate = lined_up(strategy, "abc")
    raising_once(strategy, name, TimeoutError, is_counted=is_counted)
    with pytest.raises(TimeoutError):
        gate.leave("a", "succeeded", now_ms=0)
    gate.leave("a", "abandoned", now_ms=0)
    assert gate.take_woken() == ["b"]
    assert (gate.wait("b", now_ms=0), gate.wait("c", now_ms=0)) == (None, math.inf)


def test_bad_arguments_for_the_line_are_refused():
    with pytest.raises(ValueError, match="max_queued"):
        StrategyGate(window(1), max_queued=-1)
    gate = lined_up(one_at_a_time(), "ab")
    for field, refused in [
        ("timeout_ms", lambda: gate.wait("c", now_ms=0, timeout_ms=-1)),
        ("now_ms", lambda: gate.wait("c", now_ms=math.nan)),
        ("now_ms", lambda: gate.leave("a", "failed", now_ms=math.nan)),
        ("now_ms", lambda: gate.restart("a", now_ms=math.nan)),
        ("now_ms", lambda: gate.hold(1, now_ms=math.nan)),
        ("for_ms", lambda: gate.hold(-1, now_ms=0)),
        ("entered already", lambda: gate.try_enter("b", now_ms=0)),
    ]:
        with pytest.raises(ValueError, match=field):
            refused()
    assert gate.calls() == ["b", "a"]


CALLS = st.tuples(
    st.integers(0, 200),  # arrives
    st.integers(0, 400) | st.just(math.inf),  # its timeout
    st.integers(0, 60),  # works
    st.just(0) | st.integers(0, 50),  # then holds the gate
)


@given(st.lists(CALLS, max_size=20), st.integers(1, 3), st.integers(0, 20))
def test_callers_that_sleep_as_told_are_served_in_order_and_on_time(calls, size, max_queued):
    calls.sort()
    bucket = flow.TokenBucketRateLimitingStrategy(2, 50)
    strategy = flow.MultiTierRateLimitingStrategy(window(size), bucket)
    gate = StrategyGate(strategy, max_queued=max_queued)
    due = {call: arrives for call, (arrives, *_) in enumerate(calls)}
    waiting, working, served, held_until = set(), set(), [], 0
    while due:
        now, call = min((at, call) for call, at in due.items())
        assert now < math.inf, "a wake-up was lost"
        arrives, timeout, works, holds = calls[call]
        had_slots = set(gate.calls()) - set(gate._line)
        if call in working:
            gate.hold(holds, now_ms=now)
            held_until = max(held_until, now + holds)
            gate.leave(call, "succeeded", now_ms=now)
            working.remove(call)
            del due[call]
        else:
            try:
                due[call] = gate.wait(call, now_ms=now, timeout_ms=timeout)
            except HeldBack as error:
                assert now == (arrives if "full" in str(error) else arrives + timeout)
                del due[call]
            waiting.discard(call)
            if call in due and due[call] is None:
                assert now <= arrives + timeout
                working.add(call)
                due[call] = now + works
            elif call in due:
                assert due[call] > now
                waiting.add(call)
        due.update(dict.fromkeys(waiting.intersection(gate.take_woken()), now))
        slots = [each for each in gate.calls() if each not in gate._line]
        newly = [each for each in slots if each not in had_slots]
        served += newly
        assert not newly or now >= held_until
        assert len(slots) <= size and len(gate._line) <= max_queued
        if waiting and min(due.values()) > now:  # nobody sleeps beside a free slot
            assert now < held_until or strategy.should_block(RequestInfo(1), now)
    assert served == sorted(served) and gate.calls() == []


@pytest.mark.parametrize(
    ("field", "step"),
    [
        ("max_queued", lambda gate: StrategyGate(one_at_a_time(), max_queued="1")),
        ("now_ms", lambda gate: gate.try_enter("a", now_ms="1")),
        ("now_ms", lambda gate: gate.wait("a", now_ms="1")),
        ("timeout_ms", lambda gate: gate.wait("a", now_ms=1, timeout_ms="1")),
        ("now_ms", lambda gate: gate.leave("a", "failed", now_ms="1")),
        ("now_ms", lambda gate: gate.hold(1, now_ms="1")),
        ("for_ms", lambda gate: gate.hold("1", now_ms=1)),
        ("now_ms", lambda gate: gate.restart("a", now_ms="1")),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(field, step):
    with pytest.raises(TypeError, match=f"^{field} must be"):
        step(StrategyGate(one_at_a_time()))


def test_a_caller_whose_call_has_ended_goes_to_the_back_of_the_line():
    gate = StrategyGate(one_at_a_time())
    for call, caller in (("first", "ada"), ("second", "bob"), ("third", "eve")):
        gate.wait(call, now_ms=0, caller=caller)
    gate.leave("first", "succeeded", now_ms=1)
    gate.wait("fourth", now_ms=1, caller="ada")
    assert gate.calls() == ["third", "fourth", "second"]


class TestStall:
    """A strategy with four methods, which has admitted one call and admits no more."""

    @pytest.fixture
    def gate(self):
        gate = StrategyGate(FourMethods(gap_ms=30_000))
        assert gate.try_enter("a", now_ms=0)
        return gate

    def warnings(self, gate, call, *times_ms):
        for now_ms in times_ms:
            gate.wait(call, now_ms=now_ms)
        return [notice.text for notice in gate.take_notices()]

    def test_it_is_logged_once_after_ten_seconds_with_nothing_in_flight(self, gate):
        assert self.warnings(gate, "b", 0, 10_000) == []
        gate.leave("a", "succeeded", now_ms=10_000)
        assert self.warnings(gate, "b", 10_000, 19_999) == []
        (text,) = self.warnings(gate, "b", 20_000, 20_010)
        assert text.startswith("FourMethods has blocked even a batch of 1 for 10 s")

    def test_the_time_starts_again_when_a_call_gives_up_or_is_admitted(self, gate):
        gate.leave("a", "succeeded", now_ms=0)
        assert self.warnings(gate, "b", 0) == []
        gate.leave("b", "abandoned", now_ms=1)
        assert self.warnings(gate, "c", 25_000, 30_000) == []
        gate.leave("c", "succeeded", now_ms=30_000)
        assert self.warnings(gate, "d", 39_000) == []
