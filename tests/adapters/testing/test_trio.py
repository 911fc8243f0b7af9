from contextlib import suppress

import pytest
import trio
from hypothesis import given
from trio.testing import MockClock

from ratelimitly import Guard, Limit, NoDecision, TimedOut
from ratelimitly.testing.trio import SimulatedClient
from ratelimitly_core.testing import Cluster, Partition, Simulation, Stall, strategies
from tests.core.generated import fewer_examples

API = Limit("api", "10/second")


def run(main):
    return trio.run(main, clock=MockClock(autojump_threshold=0))


def test_simulated_time_is_trios():
    async def main():
        await trio.sleep(100)
        async with SimulatedClient(Simulation(Cluster(rtt_ms=10))) as client:
            assert await client.check(API)
            assert trio.current_time() == pytest.approx(100.01)
            await trio.sleep(3600)
            assert client.simulation.now_ms == pytest.approx(3_600_010)

    run(main)


def test_200_waiters_all_get_through_at_the_rate():
    async def main():
        async with SimulatedClient() as client, trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(client.acquire, API)
        assert 19 <= trio.current_time() < 25
        return client.simulation

    simulation = run(main)
    assert simulation.charged(API) == [200, 200, 200]
    assert simulation.requests_sent > 200


def test_a_fault_counts_from_trios_present():
    async def main():
        async with SimulatedClient() as client:
            await trio.sleep(60)
            client.simulation.inject(Partition(for_ms=1000))
            with pytest.raises(TimedOut):
                await client.check(API)
            assert trio.current_time() == pytest.approx(60.06)
            await trio.sleep(1)
            assert await client.check(API)

    run(main)


def test_cancellation_stops_the_replay():
    async def main():
        async with SimulatedClient(Simulation(Cluster(1), [Partition()])) as client:
            with trio.move_on_after(0.01):
                await client.check(API)
            await trio.sleep(1)
            assert client.statistics().cancelled == client.simulation.datagrams_sent == 1

    run(main)


def test_a_stall_holds_a_call():
    async def main():
        async with SimulatedClient(Simulation(faults=[Stall(for_ms=500)])) as client:
            assert await client.check(API)
            assert client.simulation.charges()[0].at_ms == pytest.approx(501)

    run(main)


def test_admit_reports_trios_time():
    async def main():
        database = Guard("database", 50, min_sample_threshold=1)
        async with SimulatedClient() as client:
            async with client.admit(database):
                await trio.sleep(0.2505)
            assert (await client.check(database)).guards[0].latency_ms == 250

    run(main)


def test_clients_share_a_simulation_and_it_outlives_the_run():
    simulation = Simulation()

    async def main():
        async with trio.open_nursery() as nursery:
            first = await nursery.start(SimulatedClient(simulation).serve)
            async with SimulatedClient(simulation) as second:
                assert await second.check(API.cost(10))
            assert not await first.check(API)
            await trio.sleep(5)
            await first.aclose()

    run(main)
    run(main)
    assert simulation.charged(API) == [20, 20, 20]
    assert simulation.now_ms == pytest.approx(10_008)


def test_a_failure_carries_the_timeline():
    async def main():
        async with SimulatedClient() as client:
            assert await client.check(API.cost(11))

    with pytest.raises(AssertionError) as failure:
        run(main)
    assert "replica 0  denies #1" in failure.value.__notes__[0]


@fewer_examples(4)
@given(strategies.simulations(), strategies.policies())
def test_concurrent_calls_keep_the_rules(simulation, policy):
    async def call(client, delay):
        await trio.sleep(delay)
        with suppress(NoDecision), trio.move_on_after(0.03):
            await client.check(API)

    async def main():
        client = SimulatedClient(simulation, policy, max_in_flight=2)
        async with client, trio.open_nursery() as nursery:
            for delay in (0, 0, 0, 0.02, 0.1):
                nursery.start_soon(call, client, delay)
        assert client.statistics().in_flight == client.statistics().queued == 0

    run(main)
