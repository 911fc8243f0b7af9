"""`acquire`, which sleeps on the runtime's timers and is woken through the runtime."""

from .... import AsyncClient, ClientClosed, Decision, Denied, Limit
from .. import _expect as expect
from .._instruments import Stopwatch, in_native_thread
from .._world import ORDERS, PROMPT, World

_HOURLY = Limit("hourly", "1/hour")


async def _until_denied(world: World, client: AsyncClient) -> None:
    await world.until(lambda: client.statistics().denied, "the first waiter to be denied")


async def acquire_waits_for_a_token_and_holds_up_no_other_call(world: World) -> None:
    limit = Limit("paced", "1/400ms")
    async with world.client() as client:
        await client.warm_up()
        watch = Stopwatch()
        callers = [world.spawn(client.acquire(limit)) for _ in range(2)]
        expect.granted(await client.check(ORDERS))
        expect.all_granted(await world.results(callers))
        expect.between(watch.seconds, 0.4, 0.4 + PROMPT)
        expect.below(client.statistics().requests, 20)  # it sleeps, and doesn't poll
        expect.equal(client.statistics().granted, 3)


async def acquire_ends_in_denied_at_its_timeout(world: World) -> None:
    async with world.client() as client:
        expect.granted(await client.acquire(_HOURLY))
        watch = Stopwatch()
        with expect.raises(Denied) as caught:
            await client.acquire(_HOURLY, timeout=0.5)
        expect.between(watch.seconds, 0.5, 0.5 + PROMPT)
    expect.equal(caught.error.decision.denied_by, (_HOURLY,))
    expect.equal(len(world.replicas[0].charges), 1)


async def acquire_makes_way_when_it_is_cancelled(world: World) -> None:
    async def queue_behind(client: AsyncClient) -> Decision:
        await _until_denied(world, client)
        return await client.acquire(limit)

    limit = Limit("paced", "1/s")
    async with world.client() as client:
        expect.granted(await client.check(limit))
        behind = world.spawn(queue_behind(client))
        watch = Stopwatch()
        await world.cancel(0.2, client.acquire(limit))
        expect.all_granted(await world.results([behind]))
        expect.below(watch.seconds, 1 + PROMPT)
    expect.equal(len(world.replicas[0].charges), 2)


async def acquire_is_woken_by_a_clean_exit(world: World) -> None:
    async with world.client() as client:
        await client.check(_HOURLY)
        waiters = [world.spawn(client.acquire(_HOURLY)) for _ in range(3)]
        await _until_denied(world, client)
        await world.sleep(0.05)
        watch = Stopwatch()
    expect.equal([type(each) for each in await world.outcomes(waiters)], [ClientClosed] * 3)
    expect.below(watch.seconds, PROMPT)


async def acquire_is_woken_by_a_close_from_another_thread(world: World) -> None:
    async with world.client() as client:
        await client.check(_HOURLY)
        in_native_thread(client.close, after=0.1)
        watch = Stopwatch()
        with expect.raises(ClientClosed):
            await client.acquire(_HOURLY, timeout=5)
        expect.below(watch.seconds, 0.1 + PROMPT)


async def a_debt_is_paid_without_another_call(world: World) -> None:
    limit = Limit("tokens", "1000/300ms", unit=100)
    async with world.client() as client:
        expect.equal(await client.spend(limit.cost(1450)), False)
        await world.until(lambda: sum(_charged(world)) == 15, "the debt to be paid")
        expect.equal(_charged(world), [10, 5])


async def a_debt_goes_before_acquire(world: World) -> None:
    limit = Limit("tokens", "10/300ms")
    async with world.client() as client:
        await client.spend(limit.cost(14))
        expect.granted(await client.acquire(limit))
        expect.equal(_charged(world), [10, 4, 1])


async def a_debt_does_not_hold_up_a_clean_exit(world: World) -> None:
    async with world.client() as client:
        expect.equal(await client.spend(_HOURLY.cost(2)), False)
        await world.until(lambda: client.statistics().denied, "the debt to be denied")
        watch = Stopwatch()
    expect.below(watch.seconds, PROMPT)
    expect.equal(await client.spend(_HOURLY), False)
    expect.equal(_charged(world), [1])


def _charged(world: World) -> list[int]:
    return [charge.resources[0].tokens_requested for charge in world.replicas[0].charges]
