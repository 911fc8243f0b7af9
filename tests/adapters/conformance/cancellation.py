"""Each runtime's own way to cancel: SIGINT, `Task.cancel`, a cancel scope or `gevent.Timeout`."""

from .world import ORDERS, PROMPT, Stopwatch, Tap


async def cancelling_frees_the_slot_for_a_queued_caller(world):
    async def queue_behind(client):
        await world.until(lambda: client.statistics().in_flight)
        return await client.check(ORDERS)

    tap = Tap(lambda sent: "lose" if len(tap.sent) <= 3 else None)
    async with world.client(max_in_flight=1, socket_factory=tap) as client:
        await client.warm_up()
        queued = world.spawn(queue_behind(client))
        watch = Stopwatch()
        assert await world.cancel_after(0.2, client.check(ORDERS))
        assert all(await world.results([queued]))
        assert watch.seconds < 0.2 + PROMPT
        assert (client.statistics().cancelled, client.statistics().in_flight) == (1, 0)


async def a_call_cancelled_in_the_queue_is_never_sent(world):
    world.delay(500)
    async with world.client(max_in_flight=1) as client:
        ahead = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight)
        assert await world.cancel_after(0.05, client.check(ORDERS))
        assert client.statistics().queued == 0
        assert all(await world.results([ahead]))
    assert len(world.replicas[0].charges) == 1


async def cancelling_the_caller_that_began_a_lookup_leaves_it_to_the_others(world):
    async def follow(client):
        await world.until(lambda: resolver.calls)
        return await client.check(ORDERS)

    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver) as client:
        follower = world.spawn(follow(client))
        assert await world.cancel_after(0.15, client.warm_up())
        resolver.hung = False
        assert all(await world.results([follower]))
    assert resolver.calls == 1
