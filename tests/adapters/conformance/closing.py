"""Scenarios for graceful and abrupt ends, which each kind of client reaches in its own way."""

from ratelimitly import RCLIENT_ERR_CONFIG, ClientClosed, Guard
from ratelimitly.testing.conformance import _expect as expect

from .world import ORDERS, PROMPT, REPLAY_SOON, Stopwatch, Tap


async def _start_callers(world, client, count):
    await client.warm_up()
    callers = [world.spawn(client.check(ORDERS)) for _ in range(count)]
    await world.until(lambda: client.statistics().requests == count, "every caller to have asked")
    return callers


async def a_clean_exit_lets_calls_in_flight_and_queued_finish(world):
    world.delay(50)
    async with world.client(max_in_flight=2) as client:
        callers = await _start_callers(world, client, 5)
    expect.all_granted(await world.results(callers))


async def a_graceful_close_refuses_new_calls_meanwhile(world):
    world.delay(300)
    async with world.client() as client:
        callers = await _start_callers(world, client, 1)
        closers = [world.spawn(client.aclose()) for _ in range(2)]
        await world.until(lambda: "closed" in repr(client), "the client to begin closing")
        with expect.raises(ClientClosed):
            await client.check(ORDERS)
        expect.all_granted(await world.results(callers))
        await world.results(closers)


async def cancelling_a_graceful_close_aborts(world):
    world.mute()
    async with world.client() as client:
        callers = await _start_callers(world, client, 3)
        watch = Stopwatch()
        await world.cancel(0.1, client.aclose())
        expect.equal([type(each) for each in await world.outcomes(callers)], [ClientClosed] * 3)
        expect.below(watch.seconds, 0.1 + PROMPT)


async def a_closed_client_refuses_every_call(world):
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
        expect.equal(await client.report(guard, 1), False)
        expect.equal((len(tap.sent), tap.open_count, resolver.calls), (sends, 0, used))
    expect.equal(world.log, [])


async def pitfall_close_during_a_replay(world):
    world.mute()
    tap = Tap()
    async with world.client(REPLAY_SOON, max_in_flight=2, socket_factory=tap) as client:
        callers = [world.spawn(client.check(ORDERS)) for _ in range(4)]
        await world.until(
            lambda: len(tap.sent) == 12 and client.statistics().queued == 2,
            "two calls replayed and two queued",
        )
        watch = Stopwatch()
        client.close()
        outcomes = await world.outcomes(callers)
        expect.below(watch.seconds, PROMPT)
    expect.equal([type(each) for each in outcomes], [ClientClosed] * 4)
    expect.equal(sorted(each.may_have_charged for each in outcomes), [False, False, True, True])
    expect.equal((len(tap.sent), tap.open_count), (12, 0))


async def pitfall_close_during_a_lookup(world):
    tap, resolver = Tap(), world.resolver(hung=True)
    async with world.client(resolver=resolver, socket_factory=tap) as client:
        callers = [
            world.spawn(client.warm_up()),
            world.spawn(client.check(ORDERS)),
        ]
        await world.until(
            lambda: resolver.calls and client.statistics().queued, "a call queued behind a lookup"
        )
        watch = Stopwatch()
        client.close()
        expect.equal([type(each) for each in await world.outcomes(callers)], [ClientClosed] * 2)
    expect.below(watch.seconds, PROMPT)
    resolver.hung = False
    await world.until(lambda: resolver.returned, "the lookup to end")
    await world.sleep(0.03)
    with expect.raises(ClientClosed):
        await client.check(ORDERS)
    expect.equal(tap.sockets, [])
