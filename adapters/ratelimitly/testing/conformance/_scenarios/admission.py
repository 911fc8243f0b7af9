"""`admit`, which times work on the runtime's clock and reports it without waiting."""

from .... import Denied, Guard, Limit
from .. import _expect as expect
from .._instruments import Stopwatch
from .._world import ORDERS, World

_BACKEND = Guard("backend", 50, ttl_ms=60_000, min_sample_threshold=1)


async def _until_reported(world: World) -> None:
    await world.until(
        lambda: all(replica.statistics().samples for replica in world.replicas),
        "the work's latency to reach every replica",
    )


async def admit_reports_the_latency_of_its_work(world: World) -> None:
    async with world.client() as client:
        watch = Stopwatch()
        async with client.admit(ORDERS, _BACKEND) as decision:
            expect.granted(decision)
            await world.sleep(0.1)
        took_ms = watch.seconds * 1000
        await _until_reported(world)
        decision = await client.check(_BACKEND)
    expect.equal(decision.denied_by, (_BACKEND,))
    expect.between(decision.guards[0].latency_ms, 80, took_ms + 20)  # a loop's clock may be coarse


async def admit_reports_slow_work_that_is_cancelled(world: World) -> None:
    async def work() -> None:
        async with client.admit(_BACKEND):
            await world.sleep(5)

    async with world.client() as client:
        await client.warm_up()
        await world.cancel(0.4, work())
        await _until_reported(world)
        expect.denied(await client.check(_BACKEND))


async def admit_runs_no_work_on_a_denial(world: World) -> None:
    limit = Limit("hourly", "1/hour")
    async with world.client() as client:
        await client.check(limit)
        with expect.raises(Denied) as caught:
            async with client.admit(limit, _BACKEND):
                expect.that(False, "the work not to run")
        await client.check(ORDERS)  # a report would have arrived before this
    expect.equal(caught.error.decision.denied_by, (limit,))
    expect.equal(world.replicas[0].statistics().samples, 0)


async def peek_foresees_a_check_and_spends_nothing(world: World) -> None:
    limit = Limit("logins", "1/hour")
    async with world.client() as client:
        expect.granted(await client.peek(limit))
        expect.granted(await client.check(limit))
        expect.equal((await client.peek(limit)).denied_by, (limit,))
