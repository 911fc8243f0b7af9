"""What holds for any crowd of waiters."""

from math import inf

from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import Limit

from .bench import Crowd

BUCKETS = [Limit("a", "3/second"), Limit("b", "5/700ms"), Limit("c", "4/2s")]
_times = st.integers(0, 3000)
_needs = st.lists(
    st.builds(Limit.cost, st.sampled_from(BUCKETS), st.integers(0, 3)),
    min_size=1,
    max_size=3,
    unique_by=lambda limit: limit.name,
)
_calls = st.fixed_dictionaries(
    {
        "at": _times,
        "timeout": st.just(inf) | _times,
        "cancel_after": st.just(inf) | _times,
        "client": st.integers(0, 1),
    }
)


@given(st.lists(st.tuples(_needs, _calls), max_size=25), st.integers(1, 30))
def test_every_call_ends_in_time_and_leaves_nothing_behind(calls, rtt_ms):
    crowd = Crowd(rtt_ms, clients=2)
    for name, (limits, options) in enumerate(calls):
        crowd.acquire(name, *limits, **options)
    crowd.run()
    assert sorted(name for _, name, _ in crowd.ends) == list(range(len(calls)))
    for at_ms, name, how in crowd.ends:
        deadline_ms = calls[name][1]["at"] + calls[name][1]["timeout"]
        assert at_ms <= deadline_ms + rtt_ms
        assert how != "denied" or at_ms >= deadline_ms
    assert all(room.is_empty for room in crowd.rooms)


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 5)), max_size=30))
def test_one_buckets_waiters_are_granted_in_order_for_few_requests(arrivals):
    crowd, limit, at_ms = Crowd(), Limit("api", "5/second"), 0
    for name, (gap_ms, cost) in enumerate(arrivals):
        at_ms += gap_ms + 2  # a call that overlaps another's first try may pass it
        crowd.acquire(name, limit.cost(cost), at=at_ms)
    crowd.run()
    assert crowd.granted() == list(range(len(arrivals)))
    assert crowd.requests <= 2 * len(arrivals)


@given(st.integers(1, 30), st.integers(1, 10), st.integers(0, 5000))
def test_an_exhausted_user_delays_nobody(greedy_calls, others, at_ms):
    crowd, shared, user = Crowd(), Limit("shared", "50/second"), Limit("user", "1/hour")
    for _ in range(greedy_calls):
        crowd.acquire("greedy", shared, user.per("greedy"), timeout=60_000)
    for name in range(others):
        crowd.acquire(name, shared, user.per(name), at=at_ms)
    crowd.run()
    assert [when for when, name, _ in crowd.ends if name != "greedy"] == [at_ms + 2] * others
