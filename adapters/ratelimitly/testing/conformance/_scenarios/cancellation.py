"""Each runtime's own way to cancel: SIGINT, `Task.cancel`, a cancel scope or `gevent.Timeout`."""

from .... import AsyncClient, Decision
from .. import _expect as expect
from .._instruments import Stopwatch, Tap
from .._world import ORDERS, PROMPT, World


async def cancelling_frees_the_slot_for_a_queued_caller(world: World) -> None:
    async def queue_behind(client: AsyncClient) -> Decision:
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        return await client.check(ORDERS)

    tap: Tap = Tap(lambda sent: "lose" if len(tap.sent) <= 3 else None)
    async with world.client(max_in_flight=1, socket_factory=tap) as client:
        await client.warm_up()
        queued = world.spawn(queue_behind(client))
        watch = Stopwatch()
        await world.cancel(0.2, client.check(ORDERS))
        expect.all_granted(await world.results([queued]))
        expect.below(watch.seconds, 0.2 + PROMPT)
        expect.equal((client.statistics().cancelled, client.statistics().in_flight), (1, 0))


async def a_call_cancelled_in_the_queue_is_never_sent(world: World) -> None:
    world.delay(500)
    async with world.client(max_in_flight=1) as client:
        ahead = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        await world.cancel(0.05, client.check(ORDERS))
        expect.equal(client.statistics().queued, 0)
        expect.all_granted(await world.results([ahead]))
    expect.equal(len(world.replicas[0].charges), 1)


async def cancelling_the_caller_that_began_a_lookup_leaves_it_to_the_others(world: World) -> None:
    async def follow(client: AsyncClient) -> Decision:
        await world.until(lambda: resolver.calls, "a lookup to begin")
        return await client.check(ORDERS)

    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver) as client:
        follower = world.spawn(follow(client))
        await world.cancel(0.15, client.warm_up())
        resolver.hung = False
        expect.all_granted(await world.results([follower]))
    expect.equal(resolver.calls, 1)
