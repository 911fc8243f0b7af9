"""Graceful and abrupt ends. After every scenario, the runner checks that nothing is left open."""

from .... import RCLIENT_ERR_CONFIG, AsyncClient, ClientClosed, Decision, Guard
from .. import _expect as expect
from .._instruments import Stopwatch, Tap, in_native_thread
from .._world import ORDERS, PROMPT, Task, World


async def _start_callers(world: World, client: AsyncClient, count: int) -> list[Task[Decision]]:
    callers = [world.spawn(client.check(ORDERS)) for _ in range(count)]
    await world.until(lambda: client.statistics().requests == count, "every caller to have asked")
    return callers


async def a_clean_exit_lets_calls_in_flight_and_queued_finish(world: World) -> None:
    world.delay(50)
    async with world.client(max_in_flight=2) as client:
        callers = await _start_callers(world, client, 5)
    expect.all_granted(await world.results(callers))


async def a_graceful_close_refuses_new_calls_meanwhile(world: World) -> None:
    world.delay(300)
    async with world.client() as client:
        callers = await _start_callers(world, client, 1)
        closers = [world.spawn(client.aclose()) for _ in range(2)]
        await world.until(lambda: "closed" in repr(client), "the client to begin closing")
        with expect.raises(ClientClosed):
            await client.check(ORDERS)
        expect.all_granted(await world.results(callers))
        await world.results(closers)


async def an_exception_leaves_the_block_bare_and_aborts_the_calls(world: World) -> None:
    world.mute()
    watch = Stopwatch()
    with expect.raises(KeyError):
        async with world.client() as client:
            callers = await _start_callers(world, client, 3)
            raise KeyError
    expect.equal([type(each) for each in await world.outcomes(callers)], [ClientClosed] * 3)
    expect.below(watch.seconds, PROMPT)


async def cancelling_a_graceful_close_aborts(world: World) -> None:
    world.mute()
    async with world.client() as client:
        callers = await _start_callers(world, client, 3)
        watch = Stopwatch()
        await world.cancel(0.1, client.aclose())
        expect.equal([type(each) for each in await world.outcomes(callers)], [ClientClosed] * 3)
        expect.below(watch.seconds, 0.1 + PROMPT)


async def close_works_from_another_thread(world: World) -> None:
    world.mute()
    async with world.client() as client:
        in_native_thread(client.close, after=0.1)
        watch = Stopwatch()
        with expect.raises(ClientClosed):
            await client.check(ORDERS)
        expect.below(watch.seconds, 0.1 + PROMPT)


async def a_closed_client_refuses_every_call(world: World) -> None:
    guard = Guard("database", 50)
    for used in (False, True):
        tap, resolver = Tap(), world.resolver()
        async with world.client(socket_factory=tap, resolver=resolver) as client:
            if used:
                await client.check(ORDERS)
        sends = len(tap.sent)
        client.close()
        await client.aclose()
        for limits in ([], [ORDERS]):
            with expect.raises(ClientClosed):
                await client.check(*limits)
        with expect.raises(ClientClosed):
            await client.warm_up()
        expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_CONFIG, None))
        expect.equal(await client.report_latency([guard.sample(1)]), RCLIENT_ERR_CONFIG)
        expect.same(await client.report(guard, 1), False)
        expect.equal((len(tap.sent), tap.open_count, resolver.calls), (sends, 0, used))
    expect.equal(world.log, [])
