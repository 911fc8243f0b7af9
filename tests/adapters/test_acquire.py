import threading
from collections import Counter
from contextlib import AsyncExitStack

import pytest
import trio

import ratelimitly.blocking
from ratelimitly import (
    ClientClosed,
    Denied,
    Guard,
    Limit,
    NoDecision,
    TimedOut,
    default_request_policy,
)
from ratelimitly.local import LocalCluster
from ratelimitly.testing.trio import SimulatedClient as SimulatedTrioClient
from ratelimitly_core.testing import Cluster, Partition, Simulation
from tests.adapters.virtual import in_virtual_time, sync_client, trio_client

HOURLY = Limit("hourly", "1/hour")


@pytest.mark.parametrize("replicas", [1, 3])
@in_virtual_time
async def test_200_waiters_finish_promptly_without_a_storm(replicas):
    limit = Limit("api", "50/second")
    async with trio_client(replicas=replicas) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(client.acquire, limit)
        assert 3 <= trio.current_time() <= 4.4
        assert client.simulation.requests_sent <= 3 * 200
        assert client.simulation.charged(limit)[0] == 200


@pytest.mark.parametrize("costs", [(10, 1, 1), (1, 1, 1, 9, 1, 1, 2)])
@in_virtual_time
async def test_waiters_are_served_in_order_whatever_their_cost(costs):
    limit = Limit("api", "10/second")
    served_at = {}

    async def wait(number):
        await client.acquire(limit.cost(costs[number % len(costs)]))
        served_at[number] = trio.current_time()

    async with trio_client() as client:
        await client.check(limit.cost(10))
        async with trio.open_nursery() as nursery:
            for number in range(12):
                nursery.start_soon(wait, number)
                await trio.sleep(0.0001)
    times = [served_at[number] for number in range(12)]
    assert times == sorted(times)


@in_virtual_time
async def test_an_exhausted_user_holds_up_no_other():
    everyone = Limit("everyone", "1000/second")
    async with trio_client() as client, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(client.acquire, everyone, HOURLY.per("greedy"))
        await trio.sleep(1)
        await client.acquire(everyone, HOURLY.per("modest"))
        assert trio.current_time() < 1.01
        nursery.cancel_scope.cancel()


@in_virtual_time
async def test_unlimited_waiters_are_not_serialised():
    async with trio_client(rtt_ms=10) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(client.acquire, Limit("api", "1000/second"))
        assert trio.current_time() < 0.02


@in_virtual_time
async def test_many_waiters_with_a_timeout_fail_one_way_at_the_deadline():
    ends = []

    async def wait():
        with pytest.raises(Denied) as caught:
            await client.acquire(HOURLY, timeout=2)
        assert caught.value.decision.denied_by == (HOURLY,)
        ends.append(trio.current_time())

    async with trio_client() as client:
        await client.check(HOURLY)
        started = trio.current_time()
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(wait)
        assert ends == [pytest.approx(started + 2, abs=0.001)] * 50
        assert client.simulation.requests_sent <= 53
        assert client._store().queue.room.is_empty


@in_virtual_time
async def test_a_cancelled_first_in_line_makes_way():
    limit = Limit("api", "1/second")

    async def give_up():
        with trio.move_on_after(0.3):
            await client.acquire(limit)

    async with trio_client() as client, trio.open_nursery() as nursery:
        await client.check(limit)
        nursery.start_soon(give_up)
        await trio.sleep(0.1)
        await client.acquire(limit, timeout=5)
        assert 1 <= trio.current_time() < 1.2
        assert client.simulation.charged(limit) == [2]


@in_virtual_time
async def test_closing_ends_every_waiter():
    closed = []

    async def wait():
        with pytest.raises(ClientClosed):
            await client.acquire(HOURLY)
        closed.append(trio.current_time())

    async with trio.open_nursery() as nursery, trio_client() as client:
        await client.check(HOURLY)
        for _ in range(3):
            nursery.start_soon(wait)
        await trio.sleep(1)
    assert len(closed) == 3
    assert max(closed) < 1.1


def test_a_last_try_takes_tokens_that_came_sooner_than_estimated():
    limit = Limit("api", "1/minute")
    with sync_client() as client:
        client.check(limit)
        client.sleep(59)
        assert client.acquire(limit, timeout=2)
        assert client.monotonic() < 61.01


def test_silence_is_not_retried():
    with sync_client(Partition()) as client:
        with pytest.raises(TimedOut) as caught:
            client.acquire(HOURLY, timeout=10)
        assert caught.value.may_have_charged
        assert client.simulation.requests_sent == 1


def test_the_timeout_bounds_a_silent_request():
    with sync_client(Partition()) as client:
        with pytest.raises(TimedOut):
            client.acquire(HOURLY, timeout=0.03)
        assert client.monotonic() == pytest.approx(0.03, abs=0.001)


def test_a_timeout_of_zero_asks_once():
    with sync_client() as client:
        assert client.acquire(HOURLY, timeout=0)
        with pytest.raises(Denied):
            client.acquire(HOURLY, timeout=0)
        assert client.simulation.requests_sent == 2


def test_a_burst_at_a_high_rate_is_not_polled_for_at_that_rate():
    limit = Limit("api", "60000/minute")
    with sync_client() as client:
        client.check(limit.cost(60_000))
        assert client.acquire(limit)
        assert client.monotonic() < 67
        assert client.simulation.requests_sent < 40


def test_a_failed_guard_is_waited_out():
    guard = Guard("db", 50, ttl_ms=3000, min_sample_threshold=1)
    with sync_client() as client:
        client.report(guard, 80)
        assert client.acquire(guard)
        assert 3 <= client.monotonic() < 3.4


@pytest.mark.parametrize("limits", [[HOURLY.cost(2)], [HOURLY, HOURLY], [Limit("off", "0/s")]])
def test_a_cost_above_the_limit_is_refused_at_once(limits):
    with sync_client() as client:
        with pytest.raises(ValueError, match="above the limit"):
            client.acquire(*limits)
        assert client.simulation.requests_sent == 0


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1", True])
def test_a_bad_timeout_is_named(timeout):
    with sync_client() as client, pytest.raises((TypeError, ValueError), match="timeout"):
        client.acquire(HOURLY, timeout=timeout)


@pytest.fixture
def options():
    with LocalCluster(replicas=1) as cluster:
        policy = default_request_policy(600)
        yield {"auth_key": cluster.auth_key, "dns_server": cluster.dns_server, "policy": policy}


def test_close_wakes_a_waiting_thread(options):
    client = ratelimitly.blocking.Client(**options)
    client.check(HOURLY)
    closer = threading.Timer(0.2, client.close)
    closer.start()
    with pytest.raises(ClientClosed):
        client.acquire(HOURLY)
    closer.join()


async def arrivals(client, limit, per_second, seconds, timeout):
    """Call `acquire` at a steady rate. Returns how the calls ended."""
    ends = Counter()

    async def wait():
        try:
            await client.acquire(limit, timeout=timeout)
        except (Denied, NoDecision) as error:
            ends[type(error)] += 1
        else:
            ends["granted"] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(per_second * seconds):
            nursery.start_soon(wait)
            await trio.sleep(1 / per_second)
    return ends


@in_virtual_time
async def test_waiters_that_are_about_to_time_out_do_not_starve_the_line():
    async with trio_client() as client:
        ends = await arrivals(client, Limit("api", "20/second"), 60, 8, timeout=0.5)
        assert client.simulation.requests_sent <= 2 * 60 * 8
    assert ends["granted"] >= 20 * 8 * 0.95
    assert set(ends) == {"granted", Denied}


@pytest.mark.parametrize("timeout", [None, 0])
@in_virtual_time
async def test_a_line_clears_though_calls_come_faster_than_round_trips(timeout):
    limit = Limit("api", "400/second")
    async with trio_client(rtt_ms=15) as client, trio.open_nursery() as nursery:
        await client.check(limit.cost(400))
        nursery.start_soon(arrivals, client, limit, 150, 4, None)
        await trio.sleep(2)
        assert await arrivals(client, limit, 10, 1, timeout) == {"granted": 10}
        assert trio.current_time() < 3.1
        nursery.cancel_scope.cancel()


@in_virtual_time
async def test_an_outage_is_not_hidden_behind_a_lines_old_denial():
    async with trio_client(Partition(after_ms=100)) as client:
        await client.check(HOURLY)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(arrivals, client, HOURLY, 100, 3, 0.5)
            await trio.sleep(1.5)
            assert await arrivals(client, HOURLY, 10, 1, 0.5) == {TimedOut: 10}
            nursery.cancel_scope.cancel()


@pytest.mark.parametrize("timeout", [0.02, 0.03, 0.1])
@in_virtual_time
async def test_no_try_is_made_that_the_link_cannot_answer_in_time(timeout):
    async with trio_client(rtt_ms=15) as client:
        await client.check(HOURLY)
        assert await arrivals(client, HOURLY, 100, 1, timeout) == {Denied: 100}


@in_virtual_time
async def test_2000_waiters_on_a_shared_and_a_per_user_limit():
    shared, user = Limit("shared", "100/second"), Limit("user", "10/second")
    granted_at = []

    async def wait(number):
        await client.acquire(shared, user.per(number))
        granted_at.append(trio.current_time())

    async def time_an_unrelated_check():
        started = trio.current_time()
        assert await client.check(Limit("unrelated", "1000/second"), timeout=0.31)
        return trio.current_time() - started

    unchecked = Simulation(Cluster(1, rtt_ms=2), checked=False)
    async with SimulatedTrioClient(unchecked) as client:
        await client.warm_up()
        alone = await time_an_unrelated_check()
        async with trio.open_nursery() as nursery:
            for number in range(2000):
                nursery.start_soon(wait, number)
            beside = []
            for _ in range(18):
                await trio.sleep(0.37)
                beside.append(await time_an_unrelated_check())
    assert beside == [pytest.approx(alone, abs=0.0001)] * 18
    assert unchecked.requests_sent <= 1.5 * 2000
    # The first hundred need no wait.
    assert (2000 - 100) / granted_at[-1] >= 0.95 * 100


@in_virtual_time
async def test_tasks_that_loop_on_a_shared_limit_get_equal_shares():
    shared, user, grants = Limit("shared", "10/minute"), Limit("user", "100/minute"), Counter()

    async def keep_acquiring(number):
        while await client.acquire(shared, user.per(number)):
            grants[number] += 1

    async with trio_client() as client, trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(keep_acquiring, number)
        await trio.sleep(400)
        nursery.cancel_scope.cancel()
    assert grants == dict.fromkeys(range(10), 7)


def test_a_caller_that_works_between_grants_keeps_the_rate():
    limit = Limit("api", "1/second")
    with sync_client() as client:
        for _ in range(100):
            client.acquire(limit)
            client.sleep(0.9)
        assert 100 / client.monotonic() >= 0.98


@in_virtual_time
async def test_order_holds_within_one_client_only():
    limit, served = Limit("api", "10/second"), []

    async def wait(number):
        await clients[number % 4].acquire(limit)
        served.append(number)

    shared = Simulation(Cluster(1, rtt_ms=2), checked=False)
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(SimulatedTrioClient(shared)) for _ in range(4)]
        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(wait, number)
                await trio.sleep(0.005)
    waves = [[number // 4 for number in served if number % 4 == each] for each in range(4)]
    # Calls that ask together may return in any order.
    assert max(abs(place - number) for wave in waves for place, number in enumerate(wave)) < 10
    overtaken = max(place - number for place, number in enumerate(served))
    assert overtaken > 30 and shared.requests_sent < 5 * 200
    assert trio.current_time() < 20
