import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly import Guard, HeldBack, Limit, TimedOut
from ratelimitly.flow import FlowControlledClient
from ratelimitly_core.flow import CircuitBreakerRateLimitingStrategy
from ratelimitly_core.testing import Partition
from tests.adapters.virtual import sync_client

LOGINS = Limit("logins", "5/hour")
BUCKETS = [LOGINS, Limit("tokens", "20/hour", unit=3), Limit("closed", "0/hour")]
limits = st.builds(Limit.cost, st.sampled_from(BUCKETS), st.integers(0, 7))


def verdict(decision):
    deficits = [each.deficit for each in decision.limits]
    return decision.granted, decision.denied_by, deficits, round(decision.retry_after or 0)


@given(st.lists(st.lists(limits, max_size=3), max_size=6))
def test_peek_gives_the_verdict_of_the_check_that_follows_it(requests):
    with sync_client() as client:
        for request in requests:
            before = [client.simulation.charged(each) for each in BUCKETS]
            foreseen = client.peek(*request)
            assert [client.simulation.charged(each) for each in BUCKETS] == before
            assert verdict(foreseen) == verdict(client.check(*request))


def test_peek_shows_the_bucket_without_the_cost_and_heeds_guards():
    database = Guard("database", 50, min_sample_threshold=1)
    with sync_client() as client:
        client.check(LOGINS.cost(2))
        assert client.peek(LOGINS, database).limits[0].remaining == 3
        client.report(database, 80)
        assert client.peek(LOGINS, database).denied_by == (database,)


def test_a_silent_peek_is_no_decision_and_counts_against_a_wrappers_breaker():
    breaker = CircuitBreakerRateLimitingStrategy(1, timeout_ms=60_000, half_open_max_requests=1)
    with FlowControlledClient(sync_client(Partition()), breaker) as client:
        with pytest.raises(TimedOut):
            client.peek(LOGINS)
        with pytest.raises(HeldBack):
            client.peek(LOGINS)
