"""Following a server's advice to change the source port."""

import errno

from .world import ORDERS, Stopwatch, Tap


def _advise(world):
    for replica in world.replicas:
        replica.advise_new_port()


async def steering_under_load_loses_no_reply_and_keeps_its_pace(world):
    async def keep_checking(client):
        checks = 0
        while client.statistics().port_changes < 2:
            assert await client.check(ORDERS)
            assert watch.seconds < 8
            checks += 1
        return checks

    _advise(world)
    world.delay(20)
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        watch = Stopwatch()
        checks = sum(await world.results([world.spawn(keep_checking(client)) for _ in range(6)]))
        assert await client.check(ORDERS)
        assert watch.seconds >= 1
        assert tap.open_count <= 2
    # The policy has no replay, so one lost reply would have been a timeout.
    assert [len(replica.charges) for replica in world.replicas] == [checks + 1] * 3
    ports = list(dict.fromkeys(each.source_port for each in tap.sent))
    assert len(ports) >= 3
    assert min(ports[1:]) >= 49152
    assert tap.open_count == 0


async def steering_keeps_the_old_socket_when_no_port_can_be_bound(world):
    def refuse(port):
        if port:
            raise OSError(errno.EADDRNOTAVAIL, "no such address")

    _advise(world)
    tap = Tap()
    tap.on_bind = refuse
    async with world.client(socket_factory=tap) as client:
        assert all([await client.check(ORDERS) for _ in range(3)])
        assert len(tap.sockets) > tap.open_count == 1
    assert len({each.source_port for each in tap.sent}) == 1


async def steering_can_be_switched_off(world):
    _advise(world)
    tap = Tap()
    async with world.client(socket_factory=tap, steering=False) as client:
        assert all([await client.check(ORDERS) for _ in range(3)])
    assert len(tap.sockets) == 1
