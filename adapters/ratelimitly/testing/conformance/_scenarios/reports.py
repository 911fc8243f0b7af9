"""Latency reports, one by one and batched."""

import errno

from .... import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_OK,
    Guard,
)
from .. import _expect as expect
from .._instruments import Sent, Tap
from .._world import ORDERS, World

DATABASE = Guard("database", 50, min_sample_threshold=2)


def _samples(world: World) -> list[int]:
    return [replica.statistics().samples for replica in world.replicas]


async def _until_each_replica_has(world: World, count: int) -> None:
    await world.until(lambda: _samples(world) == [count] * 3, f"{count} samples at each replica")


async def reports_reach_every_replica_and_trip_a_guard(world: World) -> None:
    async with world.client() as client:
        expect.same(await client.report(DATABASE, 80), True)
        expect.granted(await client.check(ORDERS, DATABASE))
        expect.equal(await client.report_latency([DATABASE.sample(90)]), RCLIENT_OK)
        decision = await client.check(ORDERS, DATABASE)
    expect.equal((decision.denied_by, decision.guards[0].latency_ms), ((DATABASE,), 80))
    await _until_each_replica_has(world, 2)


async def reports_that_cannot_leave_say_why(world: World) -> None:
    def refuse(sent: Sent) -> None:
        raise OSError(errno.ENETUNREACH, "no route")

    sample = DATABASE.sample(1)
    async with world.client(socket_factory=Tap(refuse)) as client:
        expect.equal(await client.report_latency([]), RCLIENT_ERR_CONFIG)
        expect.equal(await client.report_latency([sample] * 40), RCLIENT_ERR_PROTOCOL)
        expect.equal(await client.report_latency([sample]), RCLIENT_ERR_IO)
        expect.same(await client.report(DATABASE, 1), False)
    async with world.client(resolver=world.resolver([])) as client:
        expect.equal(await client.report_latency([sample]), RCLIENT_ERR_DNS)


async def batched_reports_leave_together_while_the_client_is_idle(world: World) -> None:
    tap = Tap()
    async with world.client(report_delay_ms=250, socket_factory=tap) as client:
        await client.warm_up()
        expect.equal([await client.report(DATABASE, 80) for _ in range(3)], [True] * 3)
        await _until_each_replica_has(world, 3)
        expect.equal(len(tap.sent), 3)


async def batched_reports_leave_whatever_else_the_client_is_doing(world: World) -> None:
    resolver = world.resolver(hung=True)
    async with world.client(report_delay_ms=30, resolver=resolver) as client:
        await client.report(DATABASE, 1)
        await world.sleep(0.05)  # the batch falls due before any server is known
        resolver.hung = False
        await _until_each_replica_has(world, 1)
        await client.report(DATABASE, 1)
        await client.check(ORDERS)
        await _until_each_replica_has(world, 2)
        world.mute()
        waiting = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        await client.report(DATABASE, 1)
        await _until_each_replica_has(world, 3)
        expect.that(not waiting.done, "the unanswered call to be waiting still")
        client.close()


async def a_full_batch_leaves_at_once_and_the_rest_on_exit(world: World) -> None:
    async with world.client(report_delay_ms=60_000) as client:
        for _ in range(40):
            await client.report(DATABASE, 1)
        await world.until(
            lambda: 0 < min(_samples(world)) < 40, "a full batch to arrive, but not the rest"
        )
    await _until_each_replica_has(world, 40)


async def a_clean_exit_waits_for_the_lookup_that_a_batch_needs(world: World) -> None:
    async with world.client(report_delay_ms=60_000) as client:
        await client.report(DATABASE, 1)
    await _until_each_replica_has(world, 1)
