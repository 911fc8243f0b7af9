import pytest

from ratelimitly_core.flow import CircuitBreakerRateLimitingStrategy, State

from .helpers import blocks, finish, ready_at, round_trip, start


def opened(probes=2, **options):
    breaker = CircuitBreakerRateLimitingStrategy(5, 1000, probes, **options)
    round_trip(breaker, 5, failed=5)
    return breaker


def test_failed_messages_add_up_and_a_clean_batch_resets_them():
    breaker = CircuitBreakerRateLimitingStrategy(5, 1000, 1)
    for failed in (4, 0, 2, 2):
        round_trip(breaker, 10, failed=failed)
    round_trip(breaker, 0)
    assert breaker.state(0) is State.CLOSED
    round_trip(breaker, 10, failed=1)
    assert breaker.state(0) is State.OPEN


def test_blocks_for_the_timeout_then_allows_single_messages():
    breaker = opened()
    assert (breaker.get_max_batch_size(999), ready_at(breaker, 1, 999)) == (0, 1000)
    assert (breaker.get_max_batch_size(1000), breaker.state(1000)) == (1, State.HALF_OPEN)
    assert not blocks(breaker, 1, 1000)
    assert blocks(breaker, 2, 1000)


def test_probes_are_limited_and_all_must_succeed():
    breaker = opened()
    start(breaker, 1, 1000)
    start(breaker, 1, 1000)
    assert blocks(breaker, 1, 1000)
    finish(breaker, 1, 1010, started_ms=1000)
    assert blocks(breaker, 1, 1010)
    assert breaker.state(1010) is State.HALF_OPEN
    finish(breaker, 1, 1020)
    assert breaker.state(1020) is State.CLOSED


def test_a_failed_probe_opens_it_for_another_timeout():
    breaker = opened()
    round_trip(breaker, 1, 1000, failed=1, latency_ms=50)
    assert ready_at(breaker, 1, 1050) == 2050


def test_queries_change_no_state():
    transitions = []
    breaker = opened(1, on_transition=lambda *args: transitions.append(args))
    assert not any(blocks(breaker, 1, 5000) for _ in range(10))
    assert breaker.state(999) is State.OPEN
    round_trip(breaker, 1, 5000)
    assert transitions == [
        (State.CLOSED, State.OPEN, 0),
        (State.OPEN, State.HALF_OPEN, 1000),
        (State.HALF_OPEN, State.CLOSED, 5000),
    ]


@pytest.mark.parametrize("started_ms", [0, None])
@pytest.mark.parametrize("failed", [0, 1])
@pytest.mark.parametrize("now_ms", [500, 1500])
def test_stale_completions_decide_nothing(started_ms, failed, now_ms):
    breaker = CircuitBreakerRateLimitingStrategy(1, 1000, 1)
    start(breaker, 1)
    round_trip(breaker, 1, failed=1)
    finish(breaker, 1, now_ms, failed=failed, started_ms=started_ms)
    assert breaker.state(max(now_ms, 1000)) is State.HALF_OPEN


def test_a_failure_from_before_the_outage_does_not_reopen_it():
    breaker = CircuitBreakerRateLimitingStrategy(1, 1000, 1)
    start(breaker, 9)
    round_trip(breaker, 1, failed=1)
    round_trip(breaker, 1, 1000)
    finish(breaker, 9, 1001, failed=9, started_ms=0)
    assert breaker.state(1001) is State.CLOSED


def test_a_request_sent_while_open_is_no_probe():
    breaker = opened(1)
    round_trip(breaker, 1, 100)
    round_trip(breaker, 1, 900, latency_ms=200)
    assert breaker.state(1100) is State.HALF_OPEN


def test_a_wrong_start_time_does_not_make_a_probe():
    breaker = opened(1)
    start(breaker, 1, 900)
    finish(breaker, 1, 1200, started_ms=1100)
    assert breaker.state(1200) is State.HALF_OPEN


def test_a_lost_probe_gives_up_its_permit():
    breaker = opened(1, probe_timeout_ms=300)
    start(breaker, 1, 1000)
    assert ready_at(breaker, 1, 1000) == 1300
    round_trip(breaker, 1, 1300)
    assert breaker.state(1300) is State.CLOSED


def test_an_abandoned_probe_frees_its_permit_and_proves_nothing():
    breaker = opened(1)
    start(breaker, 1, 1000)
    finish(breaker, 1, 1001, started_ms=1000, abandoned=True)
    assert (breaker.state(1001), blocks(breaker, 1, 1001)) == (State.HALF_OPEN, False)


@pytest.mark.parametrize(("gap_ms", "state"), [(10, State.OPEN), (200, State.CLOSED)])
def test_opens_on_a_failure_rate_with_enough_recent_messages(gap_ms, state):
    breaker = CircuitBreakerRateLimitingStrategy(
        5, 1000, 1, failure_rate_threshold=0.5, failure_rate_window_ms=1000, minimum_messages=10
    )
    for index in range(10):
        assert breaker.state(index * gap_ms) is State.CLOSED
        round_trip(breaker, 1, index * gap_ms, failed=index % 2)
    assert breaker.state(9 * gap_ms) is state


def test_stays_closed_below_the_failure_rate():
    breaker = CircuitBreakerRateLimitingStrategy(5, 1000, 1, failure_rate_threshold=0.5)
    for index in range(100):
        round_trip(breaker, 1, index, failed=int(index % 3 == 0))
    assert breaker.state(100) is State.CLOSED


class TestCountingRoundTrips:
    @pytest.fixture
    def breaker(self):
        return CircuitBreakerRateLimitingStrategy(2, 1000, 1, counts="round_trips")

    def test_requests_that_fail_side_by_side_count_once(self, breaker):
        for _ in range(5):
            start(breaker, 10)
        for now_ms in range(200, 1200, 200):
            finish(breaker, 10, now_ms, failed=10, started_ms=0)
        assert breaker.state(1000) is State.CLOSED
        round_trip(breaker, 1, 1000, failed=1)
        assert breaker.state(1000) is State.OPEN

    def test_quick_refusals_count_once(self, breaker):
        for now_ms in range(100):
            round_trip(breaker, 1, now_ms, failed=1)
        assert breaker.state(99) is State.CLOSED

    def test_any_delivery_resets_the_count_even_from_an_older_request(self, breaker):
        start(breaker, 10)
        round_trip(breaker, 1, 1, failed=1)
        finish(breaker, 10, 200, failed=9, started_ms=0)
        round_trip(breaker, 1, 400, failed=1)
        assert breaker.state(400) is State.CLOSED

    def test_another_choice_is_refused(self):
        with pytest.raises(ValueError, match="counts must be"):
            CircuitBreakerRateLimitingStrategy(2, 1000, 1, counts="batches")
