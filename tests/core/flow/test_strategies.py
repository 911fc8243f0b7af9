import itertools

import pytest

from ratelimitly_core import flow

from .helpers import RecordedMetrics, blocks, finish, ready_at, round_trip, start


def congestion(requests=100, window=1000, **options):
    scaler = flow.AIMDScalingStrategy(window)
    return flow.CongestionControlRateLimitingStrategy(requests, window, scaler, **options)


class TestCongestionControl:
    def test_known_answer(self):
        strategy = congestion(window=4)
        start(strategy, 2)
        assert not blocks(strategy, 2)
        start(strategy, 2)
        assert blocks(strategy, 2)
        finish(strategy, 2)
        assert not blocks(strategy, 2)

    def test_caps_requests(self):
        strategy = congestion(requests=1)
        start(strategy, 1)
        assert blocks(strategy, 1)

    def test_one_failed_message_scales_down_and_a_clean_batch_up(self):
        strategy = congestion()
        round_trip(strategy, 100, failed=1)
        assert strategy.get_max_batch_size(0) == 500
        round_trip(strategy, 100)
        assert strategy.get_max_batch_size(0) == 510

    @pytest.mark.parametrize(("once", "window"), [(False, 1), (True, 500)])
    @pytest.mark.parametrize(("started_ms", "now_ms"), [(0, 5), (0, 0), (None, 5)])
    def test_concurrent_failures(self, once, window, started_ms, now_ms):
        strategy = congestion(one_decrease_per_round_trip=once)
        for _ in range(10):
            start(strategy, 100)
        for _ in range(10):
            finish(strategy, 100, now_ms, failed=1, started_ms=started_ms)
        assert strategy.limit == window

    def test_the_next_round_trip_decreases_again_even_within_the_same_instant(self):
        strategy = congestion(one_decrease_per_round_trip=True)
        start(strategy, 7, 0)  # hangs
        round_trip(strategy, 1, 5, failed=1)
        round_trip(strategy, 1, 5, failed=1)
        assert strategy.limit == 250

    def test_window_starts_within_the_ceiling(self):
        scaler = flow.AIMDScalingStrategy(20)
        assert flow.CongestionControlRateLimitingStrategy(1, 24, scaler).limit == 20

    def test_a_custom_scaler_cannot_close_the_window(self):
        class Drastic:
            def scale_up(self, value):
                return value

            def scale_down(self, value):
                return 0

        strategy = flow.CongestionControlRateLimitingStrategy(1, 10, Drastic())
        round_trip(strategy, 1, failed=1)
        assert not blocks(strategy, 1)


class TestTokenBucket:
    def test_starts_full_and_refills_to_capacity_with_no_call_in_between(self):
        bucket = flow.TokenBucketRateLimitingStrategy(10, 2)
        assert bucket.get_max_batch_size(0) == 10
        start(bucket, 10)
        assert [bucket.get_max_batch_size(ms) for ms in (0, 499, 500, 10**7)] == [0, 0, 1, 10]

    def test_loses_no_fraction(self):
        bucket = flow.TokenBucketRateLimitingStrategy(10, 1)
        start(bucket, 10)
        for now_ms in (1001, 2000, 3000):
            assert bucket.get_max_batch_size(now_ms) == 1
            start(bucket, 1, now_ms)

    def test_idle_time_beyond_capacity_is_not_banked(self):
        bucket = flow.TokenBucketRateLimitingStrategy(10, 1)
        start(bucket, 10, 0)
        start(bucket, 10, 60_000)
        assert bucket.get_max_batch_size(60_999) == 0

    def test_an_overdraft_is_repaid(self):
        bucket = flow.TokenBucketRateLimitingStrategy(10, 1)
        start(bucket, 10)
        start(bucket, 5)
        assert ready_at(bucket, 1) == 6000

    @pytest.mark.parametrize("call", [blocks, ready_at, start])
    def test_a_batch_above_capacity_raises(self, call):
        with pytest.raises(ValueError, match="max_tokens"):
            call(flow.TokenBucketRateLimitingStrategy(10, 1), 11)

    def test_waits_for_the_shortfall_only(self):
        bucket = flow.TokenBucketRateLimitingStrategy(10, 1)
        start(bucket, 2)
        assert ready_at(bucket, 10) == 2000
        assert ready_at(bucket, 8) is None

    def test_is_ready_at_its_ready_time_despite_rounding(self):
        bucket, now_ms = flow.TokenBucketRateLimitingStrategy(3, 0.7), 123456.789
        for _ in range(1000):
            start(bucket, 2, now_ms)
            now_ms = ready_at(bucket, 2, now_ms)
            assert not blocks(bucket, 2, now_ms)
        assert now_ms - 123456.789 == pytest.approx(1999 / 0.7 * 1000)


def test_moving_average():
    average = flow.MovingAverage(2)
    assert average.average == 0.0
    for value in (1e20, 1, 2):
        average.add_value(value)
    assert average.average == 1.5


class TestAdaptive:
    @pytest.fixture
    def strategy(self):
        return flow.AdaptiveRateLimitingStrategy(50, 100, flow.AIMDScalingStrategy(1000))

    @pytest.mark.parametrize(
        ("failed", "latency_ms", "limit"),
        [(0, 999, 110), (4, 0, 110), (5, 0, 100), (0, 1000, 100), (20, 5000, 100), (21, 0, 50)],
    )
    def test_thresholds(self, strategy, failed, latency_ms, limit):
        round_trip(strategy, 100, failed=failed, latency_ms=latency_ms)
        assert strategy.limit == limit

    def test_slow_successes_scale_down(self, strategy):
        round_trip(strategy, 1, latency_ms=5001)
        assert strategy.limit == 50

    def test_works_without_start_times(self, strategy):
        start(strategy, 1)
        finish(strategy, 1, 9000)
        assert strategy.limit == 110

    def test_the_limit_counts_all_messages_in_flight(self, strategy):
        start(strategy, 100)
        assert blocks(strategy, 1)

    def test_idle_time_is_not_a_stall(self, strategy):
        for _ in range(9):
            round_trip(strategy, 1)
        round_trip(strategy, 1, 600_000, failed=1, latency_ms=10)
        assert strategy.limit == 190

    def test_a_stall_cuts_to_a_quarter_once(self):
        strategy = flow.AdaptiveRateLimitingStrategy(
            50, 800, flow.AIMDScalingStrategy(1000), scale_down_success_rate=0,
            scale_down_latency_ms=10**6,
        )  # fmt: skip
        for _ in range(4):
            start(strategy, 1)
        limits = []
        for now_ms in (29_999, 30_000, 30_001, 60_000):
            finish(strategy, 1, now_ms, failed=1, started_ms=0)
            limits.append(strategy.limit)
        assert limits == [800, 200, 200, 50]

    @pytest.mark.parametrize("bad", [{"failed": 1}, {"latency_ms": 29_000}])
    def test_an_old_bad_spell_does_not_cut_during_successes(self, strategy, bad):
        for _ in range(3):
            round_trip(strategy, 1, **bad)
        limits = [strategy.limit]
        for _ in range(10):
            round_trip(strategy, 1)
            limits.append(strategy.limit)
        assert limits == sorted(limits)
        assert limits[-1] > limits[0]


class TestMultiTier:
    @pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
    def test_order_does_not_matter(self, order):
        metrics = RecordedMetrics()
        tiers = [
            flow.TokenBucketRateLimitingStrategy(10, 1),
            flow.MetricsEnabledRateLimitingStrategy(
                flow.TokenBucketRateLimitingStrategy(12, 4), metrics
            ),
            congestion(requests=1),
        ]
        strategy = flow.MultiTierRateLimitingStrategy(*(tiers[index] for index in order))
        with pytest.raises(ValueError, match="max_tokens"):
            start(strategy, 11)
        assert not blocks(strategy, 10)
        assert ready_at(strategy, 10) is None
        start(strategy, 8)
        assert strategy.get_max_batch_size(0) == 2
        assert blocks(strategy, 5)
        assert ready_at(strategy, 5) is None  # it takes a completion too
        finish(strategy, 8)
        assert ready_at(strategy, 5) == 3000
        assert metrics.counters == {"requests_allowed": 1, "requests_blocked": 1}

    def test_refuses_one_instance_twice_at_any_depth(self):
        tier = congestion()
        wrapped = flow.MetricsEnabledRateLimitingStrategy(tier, RecordedMetrics())
        for twin in (tier, wrapped, flow.MultiTierRateLimitingStrategy(wrapped)):
            with pytest.raises(ValueError, match="twice"):
                flow.MultiTierRateLimitingStrategy(tier, twin)

    def test_every_tier_is_told_even_if_one_raises(self):
        faulty = flow.CircuitBreakerRateLimitingStrategy(1, 10, 1, on_transition=lambda *_: 1 / 0)
        window = congestion(requests=1)
        with pytest.raises(ZeroDivisionError):
            round_trip(flow.MultiTierRateLimitingStrategy(faulty, window), 1, failed=1)
        assert not blocks(window, 1)


def test_no_op_never_blocks():
    strategy = flow.NoOpRateLimitingStrategy()
    for _ in range(100):
        start(strategy, 10**6)
    assert not blocks(strategy, 10**6)


def test_metrics_count_requests_not_polls_and_feed_the_histogram():
    metrics = RecordedMetrics()
    strategy = flow.MetricsEnabledRateLimitingStrategy(congestion(requests=1), metrics)
    for now_ms in (0, 100):
        assert not any(blocks(strategy, 5) for _ in range(10))
        start(strategy, 5, now_ms)
        assert all(blocks(strategy, 5) for _ in range(10))
        finish(strategy, 5, now_ms + 40, started_ms=now_ms)
    assert metrics.counters == {"requests_allowed": 2, "requests_blocked": 2}
    assert metrics.gauges == {"current_batch_size": strategy.get_max_batch_size(140)}
    assert metrics.gauges["current_batch_size"] > 5
    round_trip(strategy, 0)
    assert metrics.histograms == {"request_latency": [40, 40]}


class TestEnvironments:
    @pytest.mark.parametrize(
        ("name", "requests", "windows"),
        [
            ("Production", 100, [50, 55, 39, 2000]),
            ("STAGING", 50, [25, 35, 21, 1000]),
            ("default", 50, [100, 110, 55, 1000]),
        ],
    )
    def test_presets(self, name, requests, windows):
        strategy, seen = flow.strategy_for_environment(name), []
        for failures in ([], [0], [1], [0] * 500):
            for failed in failures:
                round_trip(strategy, 1, failed=failed)
            seen.append(strategy.get_max_batch_size(0))
        assert seen == windows
        for _ in range(requests):
            assert not blocks(strategy, 1)
            start(strategy, 1)
        assert blocks(strategy, 1)

    def test_productions_breaker_opens_after_twenty_round_trips_without_a_delivery(self):
        strategy = flow.strategy_for_environment("production")
        for now_ms in range(0, 2000, 100):
            assert not blocks(strategy, 1, now_ms)
            round_trip(strategy, 20, now_ms, failed=20)
        assert ready_at(strategy, 1, 1900) == 1900 + 60_000

    @pytest.mark.parametrize("name", flow.built_in_scenarios())
    def test_only_an_outage_opens_productions_breaker(self, name):
        tester = flow.RateLimitingStrategyTester(
            lambda: flow.strategy_for_environment("production"), seed=3
        )
        report = tester.run(name)
        assert any(point.limit == 0 for point in report.timeline) == (name == "outage")

    def test_development_is_no_op(self):
        strategy = flow.strategy_for_environment("development")
        assert isinstance(strategy, flow.NoOpRateLimitingStrategy)

    def test_an_unknown_name_warns_and_gets_the_default(self):
        with pytest.warns(UserWarning, match="'prod'.*production, staging, development, default"):
            assert flow.strategy_for_environment("prod").get_max_batch_size(0) == 100
