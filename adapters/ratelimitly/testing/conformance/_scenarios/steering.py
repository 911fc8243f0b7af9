"""Following a server's advice to change the source port."""

import errno

from .... import AsyncClient
from .. import _expect as expect
from .._instruments import Stopwatch, Tap
from .._world import ORDERS, World


def _advise(world: World) -> None:
    for replica in world.replicas:
        replica.advise_new_port()


async def steering_under_load_loses_no_reply_and_keeps_its_pace(world: World) -> None:
    async def keep_checking(client: AsyncClient) -> int:
        checks = 0
        while client.statistics().port_changes < 2:
            expect.granted(await client.check(ORDERS))
            expect.below(watch.seconds, 8)
            checks += 1
        return checks

    _advise(world)
    world.delay(20)
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        watch = Stopwatch()
        checks = sum(await world.results([world.spawn(keep_checking(client)) for _ in range(6)]))
        expect.granted(await client.check(ORDERS))
        expect.at_least(watch.seconds, 1)
        expect.below(tap.open_count, 3)
    # The policy has no replay, so one lost reply would have been a timeout.
    expect.equal([len(replica.charges) for replica in world.replicas], [checks + 1] * 3)
    ports = list(dict.fromkeys(each.source_port for each in tap.sent))
    expect.at_least(len(ports), 3)
    expect.at_least(min(ports[1:]), 49152)
    expect.equal(tap.open_count, 0)


async def steering_keeps_the_old_socket_when_no_port_can_be_bound(world: World) -> None:
    def refuse(port: int) -> None:
        if port:
            raise OSError(errno.EADDRNOTAVAIL, "no such address")

    _advise(world)
    tap = Tap()
    tap.on_bind = refuse
    async with world.client(socket_factory=tap) as client:
        expect.all_granted([await client.check(ORDERS) for _ in range(3)])
        expect.at_least(len(tap.sockets), 2)
        expect.equal(tap.open_count, 1)
    expect.equal(len({each.source_port for each in tap.sent}), 1)


async def steering_can_be_switched_off(world: World) -> None:
    _advise(world)
    tap = Tap()
    async with world.client(socket_factory=tap, steering=False) as client:
        expect.all_granted([await client.check(ORDERS) for _ in range(3)])
    expect.equal(len(tap.sockets), 1)
