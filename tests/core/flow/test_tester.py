import statistics

import pytest

from ratelimitly_core import flow
from ratelimitly_core.flow import Phase, RateLimitingStrategyTester, Scenario, ScriptedRequest


def fixed_window(messages):
    return lambda: flow.CongestionControlRateLimitingStrategy(
        1000, messages, flow.AIMDScalingStrategy(messages, 1, 0.999)
    )


def scenario(*phases, **options):
    base = {"duration_ms": 12_000, "capacity": 1000, "latency_ms": 100}
    options = {"queue_size": 1000, "max_batch_size": 10} | options
    return Scenario("test", [Phase(**base | phase) for phase in phases or [{}]], **options)


def run(make, *phases, **options):
    return RateLimitingStrategyTester(make).run(scenario(*phases, **options))


def test_a_small_window_gets_what_littles_law_says():
    report = run(fixed_window(10))
    assert report.goodput_share == pytest.approx(10 / 110, rel=0.03)
    assert (report.attempts_per_delivery, report.queue_delay_p99_ms) == (1, pytest.approx(0))
    assert (report.recovery_ms, report.fairness) == (None, 1)


def test_a_large_window_fills_the_queue():
    report = run(fixed_window(300))
    assert report.goodput_share == pytest.approx(0.99, abs=0.005)
    assert report.queue_delay_p50_ms == pytest.approx(190, abs=5)
    assert report.queue_delay_p50_ms < report.queue_delay_p95_ms <= report.queue_delay_p99_ms
    assert {point.limit for point in report.timeline} == {300}


def test_a_full_queue_refuses_messages():
    report = run(flow.NoOpRateLimitingStrategy, queue_size=50)
    assert report.attempts_per_delivery > 3
    assert report.queue_delay_p99_ms <= 50
    assert report.timeline[-1].limit == 500


@pytest.mark.parametrize(("window", "share", "delay_ms"), [(50, 0.5, 0), (300, 0.99, 200)])
def test_slots_follow_littles_law(window, share, delay_ms):
    report = run(fixed_window(window), server="message-slots")
    assert report.goodput_share == pytest.approx(share, abs=0.01)
    assert report.queue_delay_p50_ms == pytest.approx(delay_ms, abs=5)


def test_slots_refuse_a_batch_whole():
    options = {"server": "message-slots", "queue_size": 5, "max_in_flight_requests": 2}
    report = run(fixed_window(120), max_batch_size=60, **options)  # there is room for 105
    assert report.goodput_share == pytest.approx(0.6, abs=0.05)
    assert report.delivered % 60 == 0
    assert report.attempts_per_delivery > 5


def test_request_slots_are_wasted_on_small_batches():
    report = run(lambda: flow.TokenBucketRateLimitingStrategy(1, 200), server="request-slots")
    assert report.goodput_share == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize(("noise", "spread"), [({"jitter": 0.6}, 1.6), ({"tail": 1}, 10)])
def test_noise_spreads_latency_and_keeps_its_mean(noise, spread):
    latencies = []

    class Recording(flow.NoOpRateLimitingStrategy):
        def register_completed_request(self, result, now_ms):
            latencies.append(result.latency_ms(now_ms))

    run(Recording, noise | {"capacity": 10**6}, server="message-slots", request_timeout_ms=10**4)
    cuts = statistics.quantiles(latencies, n=100)
    assert cuts[98] / cuts[49] == pytest.approx(spread, rel=0.15)
    assert statistics.fmean(latencies) == pytest.approx(100, rel=0.07)


def test_errors_cost_attempts():
    report = run(fixed_window(100), {"errors": 0.2}, server="message-slots")
    assert report.attempts_per_delivery == pytest.approx(1.25, 0.04)


def test_a_token_bucket_is_woken_by_time_alone():
    report = run(lambda: flow.TokenBucketRateLimitingStrategy(10, 250))
    assert report.goodput_share == pytest.approx(0.25, abs=0.005)


def test_loss_costs_attempts():
    assert run(fixed_window(200), {"loss": 0.2}).attempts_per_delivery == pytest.approx(1.25, 0.02)


def test_demand_bounds_the_best_goodput():
    report = run(fixed_window(100), {"demand": 100})
    assert report.delivered == pytest.approx(1200, abs=20)
    assert report.goodput_share == pytest.approx(1, abs=0.02)


def test_recovery_counts_from_the_last_phase():
    def breaker():
        return flow.CircuitBreakerRateLimitingStrategy(10, 5000, 1)

    report = run(breaker, {"duration_ms": 2000}, {"duration_ms": 2000, "hang": 1}, {})
    assert report.recovery_ms == pytest.approx(4200, abs=200)  # opened at 3 s, probed at 8 s
    assert min(point.limit for point in report.timeline) == 0


def test_work_queued_before_a_final_outage_is_never_delivered():
    report = run(fixed_window(500), {"duration_ms": 2000}, {"duration_ms": 2000, "capacity": 0})
    assert 1980 <= report.delivered <= 2000
    assert report.recovery_ms is None


def test_fairness_is_jains_index():
    windows = iter([10, 30])
    report = run(lambda: fixed_window(next(windows))(), {"capacity": 10**5}, writers=2)
    assert report.fairness == pytest.approx(0.8, abs=0.01)


def test_nothing_delivered_gives_no_ratios():
    report = run(fixed_window(10), {"hang": 1})
    assert (report.goodput_share, report.attempts_per_delivery, report.fairness) == (0, None, None)


def test_a_seed_replays():
    first, again, other = (
        RateLimitingStrategyTester(fixed_window(50), seed=seed).run(scenario())
        for seed in (1, 1, 2)
    )
    assert first == again
    assert first.timeline != other.timeline


def test_built_in_scenarios_run_by_name():
    tester = RateLimitingStrategyTester(lambda: flow.strategy_for_environment("staging"))
    assert tester.run("idle-then-burst").scenario == "idle-then-burst"
    assert len(flow.built_in_scenarios()) == 15
    with pytest.raises(ValueError, match="steady, capacity-step"):
        tester.run("stedy")


def test_a_script_is_split_paced_and_measured():
    tester = RateLimitingStrategyTester(
        lambda: flow.CongestionControlRateLimitingStrategy(1, 10, flow.AIMDScalingStrategy(100))
    )
    report = tester.run_script(
        [ScriptedRequest(10, 100), ScriptedRequest(25, 100, 1), ScriptedRequest(1, 5, at_ms=900)]
    )
    assert report == flow.ScriptReport(
        delivered=35, failed=1, duration_ms=905, waits_ms=(0, 200, 0),
        max_batch_sizes=(20, 10, 20, 30),
    )  # fmt: skip


def test_a_script_waits_for_tokens():
    tester = RateLimitingStrategyTester(lambda: flow.TokenBucketRateLimitingStrategy(5, 10))
    assert tester.run_script([ScriptedRequest(5, 0)] * 2).waits_ms == (0, 500)


def test_a_strategy_that_would_hang_is_reported():
    class Stuck(flow.NoOpRateLimitingStrategy):
        def should_block(self, request, now_ms):
            return True

    with pytest.raises(RuntimeError, match="Stuck blocks a batch"):
        run(Stuck)
    with pytest.raises(RuntimeError, match="Stuck blocks a batch"):
        RateLimitingStrategyTester(Stuck).run_script([ScriptedRequest(1, 1)])
