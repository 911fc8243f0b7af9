"""Latency reports, one by one and batched."""

import errno

from ratelimitly import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_OK,
    Guard,
)

from .world import ORDERS, Tap

DATABASE = Guard("database", 50, min_sample_threshold=2)


def _samples(world):
    return [replica.statistics().samples for replica in world.replicas]


async def reports_reach_every_replica_and_trip_a_guard(world):
    async with world.client() as client:
        assert await client.report(DATABASE, 80) is True
        assert await client.check(ORDERS, DATABASE)
        assert await client.report_latency([DATABASE.sample(90)]) == RCLIENT_OK
        decision = await client.check(ORDERS, DATABASE)
    assert (decision.denied_by, decision.guards[0].latency_ms) == ((DATABASE,), 80)
    await world.until(lambda: _samples(world) == [2, 2, 2])


async def reports_that_cannot_leave_say_why(world):
    def refuse(sent):
        raise OSError(errno.ENETUNREACH, "no route")

    sample = DATABASE.sample(1)
    async with world.client(socket_factory=Tap(refuse)) as client:
        assert await client.report_latency([]) == RCLIENT_ERR_CONFIG
        assert await client.report_latency([sample] * 40) == RCLIENT_ERR_PROTOCOL
        assert await client.report_latency([sample]) == RCLIENT_ERR_IO
        assert await client.report(DATABASE, 1) is False
    async with world.client(resolver=world.resolver([])) as client:
        assert await client.report_latency([sample]) == RCLIENT_ERR_DNS


async def batched_reports_leave_together_while_the_client_is_idle(world):
    tap = Tap()
    async with world.client(report_delay_ms=250, socket_factory=tap) as client:
        await client.warm_up()
        assert all([await client.report(DATABASE, 80) for _ in range(3)])
        await world.until(lambda: _samples(world) == [3, 3, 3])
        assert len(tap.sent) == 3


async def batched_reports_leave_whatever_else_the_client_is_doing(world):
    resolver = world.resolver(hung=True)
    async with world.client(report_delay_ms=30, resolver=resolver) as client:
        await client.report(DATABASE, 1)
        await world.sleep(0.05)  # the batch falls due before any server is known
        resolver.hung = False
        await world.until(lambda: _samples(world) == [1, 1, 1])
        await client.report(DATABASE, 1)
        await client.check(ORDERS)
        await world.until(lambda: _samples(world) == [2, 2, 2])
        world.mute()
        waiting = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight)
        await client.report(DATABASE, 1)
        await world.until(lambda: _samples(world) == [3, 3, 3])
        assert not waiting.done
        client.close()


async def a_full_batch_leaves_at_once_and_the_rest_on_exit(world):
    async with world.client(report_delay_ms=60_000) as client:
        for _ in range(40):
            await client.report(DATABASE, 1)
        await world.until(lambda: 0 < min(_samples(world)) < 40)
    await world.until(lambda: _samples(world) == [40, 40, 40])


async def a_clean_exit_waits_for_the_lookup_that_a_batch_needs(world):
    async with world.client(report_delay_ms=60_000) as client:
        await client.report(DATABASE, 1)
    await world.until(lambda: _samples(world) == [1, 1, 1])
