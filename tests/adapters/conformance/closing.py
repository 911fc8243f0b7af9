"""Graceful and abrupt ends. The worker checks after every scenario that nothing is left open."""

import pytest

from ratelimitly import RCLIENT_ERR_CONFIG, ClientClosed, Guard

from .world import ORDERS, PROMPT, Stopwatch, Tap


async def _start_callers(world, client, count):
    callers = [world.spawn(client.check(ORDERS)) for _ in range(count)]
    await world.until(lambda: client.statistics().requests == count)
    return callers


async def a_clean_exit_lets_calls_in_flight_and_queued_finish(world):
    world.delay(50)
    async with world.client(max_in_flight=2) as client:
        callers = await _start_callers(world, client, 5)
    assert all(await world.results(callers))


async def a_graceful_close_refuses_new_calls_meanwhile(world):
    world.delay(300)
    async with world.client() as client:
        callers = await _start_callers(world, client, 1)
        closers = [world.spawn(client.aclose()) for _ in range(2)]
        await world.until(lambda: "closed" in repr(client))
        with pytest.raises(ClientClosed):
            await client.check(ORDERS)
        assert all(await world.results(callers))
        await world.results(closers)


async def an_exception_leaves_the_block_bare_and_aborts_the_calls(world):
    world.mute()
    watch = Stopwatch()
    with pytest.raises(KeyError):
        async with world.client() as client:
            callers = await _start_callers(world, client, 3)
            raise KeyError
    assert [type(each) for each in await world.outcomes(callers)] == [ClientClosed] * 3
    assert watch.seconds < PROMPT


async def cancelling_a_graceful_close_aborts(world):
    world.mute()
    async with world.client() as client:
        callers = await _start_callers(world, client, 3)
        watch = Stopwatch()
        assert await world.cancel_after(0.1, client.aclose())
        assert [type(each) for each in await world.outcomes(callers)] == [ClientClosed] * 3
        assert watch.seconds < 0.1 + PROMPT


async def close_works_from_another_thread(world):
    world.mute()
    async with world.client() as client:
        world.in_native_thread(client.close, after=0.1)
        watch = Stopwatch()
        with pytest.raises(ClientClosed):
            await client.check(ORDERS)
        assert watch.seconds < 0.1 + PROMPT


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
        for call in (client.check, lambda: client.check(ORDERS), client.warm_up):
            with pytest.raises(ClientClosed):
                await call()
        assert await client.check_rate_limit([ORDERS]) == (RCLIENT_ERR_CONFIG, None)
        assert await client.report_latency([guard.sample(1)]) == RCLIENT_ERR_CONFIG
        assert await client.report(guard, 1) is False
        assert (len(tap.sent), tap.open_count, resolver.calls) == (sends, 0, used)
    assert world.log == []
