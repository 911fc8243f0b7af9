import asyncio
import random

import anyio
import pytest

from ratelimitly import Limit, NoDecision, TimedOut
from ratelimitly import testing as blocking
from ratelimitly.sink import AsyncSinkWriter, Quota, RetryLater
from ratelimitly.testing.asyncio import SimulatedClient, run
from ratelimitly_core.flow import AsyncSinkWriterConfiguration
from ratelimitly_core.testing import Cluster, Drop, Partition, Simulation, Stall, StepLimitExceeded

SMS = Limit("sms", "10/minute")


def now():
    return asyncio.get_running_loop().time()


def test_sleep_timeout_and_the_client_follow_the_simulation():
    simulation = Simulation(faults=[Partition(after_ms=3_600_000)])

    async def main():
        async with SimulatedClient() as client:
            await asyncio.gather(*[client.acquire(SMS) for _ in range(30)])
            assert 120 < now() < 121
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(10):
                    await client.acquire(SMS)
            assert 130 < now() < 131
            await asyncio.sleep(3600)
            with pytest.raises(TimedOut):
                await client.check(SMS)
        return now()

    assert run(main(), simulation) == simulation.now_ms / 1000
    assert simulation.charged(SMS) == [30, 30, 30]


def test_years_pass_and_short_sleeps_still_end():
    async def main():
        await asyncio.sleep(3 * 365 * 86_400)
        started = now()
        for _ in range(100):
            await asyncio.sleep(0.0013)
        return now() - started

    assert run(main()) == pytest.approx(0.13, abs=0.001)


def test_a_stall_holds_up_a_call():
    async def main():
        async with SimulatedClient() as client:
            assert await client.check(SMS)
            return now()

    assert run(main(), Simulation(faults=[Stall(for_ms=500)])) == pytest.approx(0.502)


def test_anyio_and_threads_work_under_it():
    async def main():
        async with SimulatedClient() as client:
            with anyio.move_on_after(90):
                async with anyio.create_task_group() as group:
                    for _ in range(30):
                        group.start_soon(client.acquire, SMS)
            await anyio.sleep(10)
            assert anyio.current_time() == pytest.approx(100)
            assert await asyncio.to_thread(int, "1") == await anyio.to_thread.run_sync(int, "1")
            return client.simulation.charged(SMS)

    assert run(main()) == [20, 20, 20]


def write_through_a_quota(seed):
    simulation, deliveries = Simulation(Cluster(loss=0.1, jitter_ms=5), seed=seed), []

    async def send(batch):
        await asyncio.sleep(random.random())
        if random.random() < 0.3:
            raise RetryLater
        deliveries.append((now(), list(batch)))

    async def main():
        configuration = AsyncSinkWriterConfiguration(
            max_batch_size=4,
            max_batch_size_in_bytes=100,
            max_in_flight_requests=2,
            max_buffered_requests=10,
            max_time_in_buffer_ms=200,
            max_record_size_in_bytes=10,
        )
        async with (
            SimulatedClient() as client,
            AsyncSinkWriter(
                send, configuration, quota=Quota(client, SMS, on_no_decision="wait")
            ) as writer,
        ):
            for number in range(30):
                await writer.write(b"%d" % number)

    run(main(), simulation)
    return deliveries, list(simulation.timeline)


def test_the_writer_works_and_a_seed_replays_it_exactly():
    state = random.getstate()
    deliveries, timeline = write_through_a_quota(1)
    assert sum(len(batch) for _, batch in deliveries) == 30 and deliveries[-1][0] > 120
    assert write_through_a_quota(1) == (deliveries, timeline) != write_through_a_quota(2)
    assert random.getstate() == state


def test_the_retry_bug_has_the_blocking_clients_timeline():
    def charged_once(simulation):
        assert len({charge.request_id for charge in simulation.charges()}) <= 1

    def in_blocking_code(simulation):
        with blocking.SimulatedClient(simulation) as client:
            for _ in range(2):
                try:
                    client.check(SMS)
                    break
                except NoDecision:
                    client.sleep(0.1)
            charged_once(simulation)

    async def main():
        async with SimulatedClient() as client:
            for _ in range(2):
                try:
                    await client.check(SMS)
                    break
                except NoDecision:
                    await asyncio.sleep(0.1)
            charged_once(client.simulation)

    def timeline_of(application):
        with pytest.raises(AssertionError) as failure:
            application(Simulation(Cluster(replicas=1), [Drop("reply")]))
        return failure.value.__notes__[0]

    timeline = timeline_of(lambda simulation: run(main(), simulation))
    assert "grants #2" in timeline and timeline == timeline_of(in_blocking_code)


def test_a_run_that_cannot_end_fails_with_its_timeline():
    async def deadlock():
        await SimulatedClient().check(SMS)
        await asyncio.Event().wait()

    async def endless():
        while True:
            await asyncio.sleep(1)

    with pytest.raises(RuntimeError, match="nothing is left to happen") as failure:
        run(deadlock())
    assert "grants #1" in failure.value.__notes__[0]
    with pytest.raises(StepLimitExceeded):
        run(endless(), Simulation(max_steps=100))


def test_misuse_says_what_to_do():
    client = SimulatedClient()
    for start in (asyncio.run, run):
        with pytest.raises(RuntimeError, match=r"run\(main\(\), client.simulation\)"):
            start(client.check(SMS))
    assert run(client.check(SMS), client.simulation) and run(client.check(SMS), client.simulation)
    with pytest.raises(TypeError, match=r"as in run\(main\(\)\)"):
        run(client.check)
