"""What only the service store has: its estimates, its debts, and its outages."""

import gc
import sys

import pytest
import trio

from ratelimitly import Limit, NoDecision
from ratelimitly.testing import SimulatedClient
from ratelimitly_core.ledger import OwnGrants
from ratelimitly_core.testing import Partition
from tests.adapters.virtual import in_virtual_time, sync_client, trio_client

TOKENS = Limit("tokens", "1000/minute")


def test_where_others_hold_the_tokens_the_wait_is_a_window():
    with sync_client() as other, SimulatedClient(other.simulation) as client:
        other.check(TOKENS.cost(1000))
        client.sleep(20)
        assert client.check(TOKENS).retry_after == 60


def test_it_says_once_that_it_cannot_give_back():
    with sync_client() as client:
        for _ in range(3):
            assert not client.reset(TOKENS)
            client.sleep(3600)
    assert str(client.simulation.timeline).count("can't empty a bucket") == 1


def test_what_is_spent_while_every_replica_is_down_is_still_owed():
    with sync_client(Partition()) as client:
        assert not client.spend(TOKENS.cost(500))
        client.sleep(10)
        client.simulation.heal()
        client.sleep(10)
        assert client.simulation.charged(TOKENS) == [500]


def test_a_clean_close_pays_what_fits_and_logs_the_rest():
    with sync_client(Partition()) as client:
        client.spend(TOKENS.cost(1300))
        client.simulation.heal()
    assert client.simulation.charged(TOKENS) == [1000]
    assert "forgiven unpaid tokens" in str(client.simulation.timeline)


def bytes_held_by(root):
    """Counted afterwards, as tracemalloc would make the work many times slower."""
    sizes, found = {}, [root]
    while found := [each for each in found if id(each) not in sizes and not callable(each)]:
        sizes.update(zip(map(id, found), map(sys.getsizeof, found), strict=True))
        found = gc.get_referents(*found)
    return sum(sizes.values())


def test_the_record_of_grants_is_bounded_and_freed():
    grants, daily = OwnGrants(), Limit("daily", "1000/day")
    users = [[daily.per(number)] for number in range(1000)]
    for number in range(200_000):
        if grants.enter(users[number % 1000], asked_ms=number, now_ms=number):
            grants.catch_up(number)
    assert 1e6 < bytes_held_by(grants) < 18e6
    for _ in range(6):
        grants.catch_up(30 * 86_400_000)
    assert bytes_held_by(grants) < 1e6


@in_virtual_time
async def test_waiters_that_choose_to_wait_outlast_an_outage_in_order():
    limit, served = Limit("api", "20/second"), {}

    async def wait_in_line(number):
        await client.acquire(limit, on_no_decision="wait")
        served[number] = trio.current_time()

    async with trio_client() as client, trio.open_nursery() as nursery:
        await client.check(limit.cost(20))
        for number in range(200):
            nursery.start_soon(wait_in_line, number)
            await trio.sleep(0.001)
        client.simulation.inject(Partition(after_ms=780, for_ms=100))
    times = [served[number] for number in range(200)]
    assert times == sorted(times) and client.statistics().timeouts


def test_waiting_for_a_decision_ends_without_one_at_the_timeout():
    with sync_client(Partition()) as client:
        with pytest.raises(NoDecision):
            client.acquire(TOKENS, timeout=5, on_no_decision="wait")
        assert client.monotonic() == pytest.approx(5, abs=0.5)
