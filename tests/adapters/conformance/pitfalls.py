"""Transport and life-cycle faults that other clients have shipped.

Those that need a process of their own are the `test_pitfall_*` tests in tests/adapters/: fork,
gevent patching late, a second `asyncio.run`, and asyncio followed by trio.
"""

import errno
import itertools
import os
import resource
import socket
import time
from dataclasses import replace
from unittest import mock

import dns.resolver
import pytest

from ratelimitly import (
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    ClientClosed,
    FixedSchedule,
    RequestPolicy,
    SendFailed,
    TimedOut,
    default_request_policy,
    parse_auth_key,
)
from tests.support.dns_server import ScriptedDns

from .policy import REPLAY_SOON
from .world import ORDERS, PROMPT, Stopwatch, Tap

_GRANT = [(ORDERS, 1, 0)]
_DENIAL = [(ORDERS, 0, 1)]


async def pitfall_one_endpoint_cannot_be_sent_to(world):
    def ipv4_only(family, kind):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "no IPv6 here")
        return socket.socket(family, kind)

    good = world.cluster.endpoints[0]
    unreachable = [
        replace(good, family=socket.AF_INET6, address=("::1", 0, 0, 0)),
        replace(good, address=("127.0.0.1", 0)),
        replace(good, address=("127.0.0.1", 70_000)),
    ]
    resolver = world.resolver([*unreachable, good])
    async with world.client(resolver=resolver, socket_factory=ipv4_only) as client:
        assert await client.check(ORDERS)
        assert client.statistics().send_failures == 3
    async with world.client(resolver=lambda _: unreachable, socket_factory=ipv4_only) as client:
        with pytest.raises(SendFailed) as caught:
            await client.check(ORDERS)
        assert not caught.value.may_have_charged
        assert await client.check_rate_limit([ORDERS]) == (RCLIENT_ERR_IO, None)


async def pitfall_one_srv_target_has_no_address(world):
    good = world.cluster.endpoints[0]
    with ScriptedDns() as server:
        server.srv = ["0 0 9 s-1.gone.test.", f"0 0 {good.address[1]} {good.target}."]
        async with world.client(dns_server=server.address) as client:
            assert (await client.check(ORDERS)).server_id == good.server_id
            assert client.statistics().endpoints == 1


async def pitfall_dns_is_down_and_the_cache_is_stale(world):
    resolver = world.resolver()
    async with world.client(resolver=resolver, dns_refresh_interval_ms=1) as client:
        await client.warm_up()
        resolver.answer, resolver.hung = OSError("DNS is down"), True
        await world.sleep(0.01)
        assert all([await client.check(ORDERS) for _ in range(5)])
        await world.until(lambda: resolver.calls == 2)
        assert resolver.returned == 1
        resolver.hung = False
        await world.until(lambda: client.statistics().lookup_failures)
        assert all([await client.check(ORDERS) for _ in range(30)])
        assert resolver.calls < 8


async def _is_dropped(world, forge, reason):
    """The forged grant comes first, and a true denial after it."""

    def answer(sent):
        if len(tap.sent) == 1:
            world.inject(sent, forge(sent), world.reply_to(sent, _DENIAL))
        return "lose"

    tap = Tap(answer)
    async with world.client(socket_factory=tap) as client:
        assert not await client.check(ORDERS)
        assert client.statistics().dropped[reason] == 1


async def pitfall_an_authenticated_reply_with_no_entries(world):
    await _is_dropped(world, lambda sent: world.reply_to(sent, []), "incomplete_grant")


async def pitfall_a_reply_in_a_weaker_authentication_mode(world):
    weaker = replace(parse_auth_key(world.cluster.auth_key), auth_type="cookie")
    await _is_dropped(
        world, lambda sent: world.reply_to(sent, _GRANT, auth_info=weaker), "wrong_auth_mode"
    )


async def pitfall_repr_of_the_parsed_key_and_the_log_hold_no_secret(world):
    world.new_cluster(auth_type="cookie")  # whose secret is in every datagram
    world.mute()
    endpoints = world.cluster.endpoints
    resolver = world.resolver([*endpoints, replace(endpoints[0], address=("127.0.0.1", 0))])
    async with world.client(default_request_policy(unit_ms=70), resolver=resolver) as client:
        with pytest.raises(TimedOut) as caught:
            await client.check(ORDERS)
        await client.check_rate_limit([world.cluster.auth_key])
    await world.until(lambda: len(world.log) == 3)
    text = repr([client, client.auth_info, client.statistics(), caught.value]) + " ".join(world.log)
    secret = client.auth_info.secret
    for form in (world.cluster.auth_key[-40:], secret.hex()[:16], repr(secret)[2:-1]):
        assert form not in text


async def pitfall_over_1023_descriptors(world):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    tap = Tap()
    try:
        async with world.client(socket_factory=tap) as client:
            assert await client.check(ORDERS)
            assert tap.sockets[0].fileno() > 1023
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


async def pitfall_a_cancelled_call_sends_no_more(world):
    tap = Tap(lambda sent: "lose")
    async with world.client(RequestPolicy(50, 30, FixedSchedule(1)), socket_factory=tap) as client:
        await client.warm_up()
        assert await world.cancel_after(0.2, client.check(ORDERS))
        abandoned = list(tap.sent)
        world.inject(abandoned[0], world.reply_to(abandoned[0], _DENIAL))
        tap.on_send = lambda sent: None
        world.delay(120)  # long enough for two more of its replays
        assert await client.check(ORDERS)
    assert [each for each in tap.sent if each.request_id == abandoned[0].request_id] == abandoned


async def pitfall_the_wall_clock_steps(world):
    world.mute()
    steps = itertools.cycle([3600, 3600, -7200])
    true_time = time.time()

    def stepping():
        return true_time + next(steps)

    async with world.client(default_request_policy(unit_ms=50)) as client:
        await client.warm_up()
        watch = Stopwatch()
        with (
            mock.patch.multiple(time, time=stepping, time_ns=lambda: int(stepping() * 1e9)),
            pytest.raises(TimedOut),
        ):
            await client.check(ORDERS)
        assert 0.15 <= watch.seconds < PROMPT


async def pitfall_icmp_port_unreachable_from_a_dead_replica(world):
    """Linux keeps such errors from an unconnected socket, so they are raised as Windows does."""
    errors = itertools.cycle([True, False])

    def reset(condition):
        if condition:
            raise ConnectionResetError

    world.replicas[2].stop()
    tap = Tap(lambda sent: reset(len(tap.sent) <= 3))
    tap.on_recv = lambda: reset(next(errors))
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        assert all([await client.check(ORDERS) for _ in range(5)])
        assert client.statistics().send_failures == 0


async def pitfall_a_full_send_buffer_is_only_loss(world):
    def full(sent):
        if len(tap.sent) <= 3:
            raise OSError([errno.EAGAIN, errno.ENOBUFS][len(tap.sent) % 2], "full")

    tap = Tap(full)
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        assert await client.check(ORDERS)


async def pitfall_steering_advice_with_requests_in_flight(world):
    tap = Tap(lambda sent: "lose" if sent.request_id == tap.sent[0].request_id else None)
    world.replicas[0].advise_new_port()
    async with world.client(socket_factory=tap) as client:
        slow = world.spawn(client.check(ORDERS, timeout=1.9))
        await world.until(lambda: tap.sent)
        old = tap.sent[0]
        assert all([await client.check(ORDERS) for _ in range(2)])
        assert tap.sent[-1].source_port != old.source_port
        assert (slow.done, tap.open_count) == (False, 2)
        replies = [world.reply_to(old, _GRANT, replica=each) for each in world.replicas]
        world.inject(old, *reversed(replies))
        assert all(await world.results([slow]))
        watch = Stopwatch()
        while tap.sockets[0].fileno() != -1:
            assert watch.seconds < 5
            await client.check(ORDERS)


async def pitfall_close_during_a_replay(world):
    world.mute()
    tap = Tap()
    async with world.client(REPLAY_SOON, max_in_flight=2, socket_factory=tap) as client:
        callers = [world.spawn(client.check(ORDERS)) for _ in range(4)]
        await world.until(lambda: len(tap.sent) == 12 and client.statistics().queued == 2)
        watch = Stopwatch()
        client.close()
        outcomes = await world.outcomes(callers)
        assert watch.seconds < PROMPT
    assert [type(each) for each in outcomes] == [ClientClosed] * 4
    assert sorted(each.may_have_charged for each in outcomes) == [False, False, True, True]
    assert (len(tap.sent), tap.open_count) == (12, 0)


async def pitfall_close_during_a_lookup(world):
    tap, resolver = Tap(), world.resolver(hung=True)
    async with world.client(resolver=resolver, socket_factory=tap) as client:
        callers = [world.spawn(client.warm_up()), world.spawn(client.check(ORDERS))]
        await world.until(lambda: resolver.calls and client.statistics().queued)
        watch = Stopwatch()
        client.close()
        assert [type(each) for each in await world.outcomes(callers)] == [ClientClosed] * 2
    assert watch.seconds < PROMPT
    resolver.hung = False
    await world.until(lambda: resolver.returned)
    await world.sleep(0.03)
    with pytest.raises(ClientClosed):
        await client.check(ORDERS)
    assert tap.sockets == []


async def pitfall_late_duplicates_of_an_earlier_reply(world):
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        await client.check(ORDERS)
        stale = world.reply_to(tap.sent[0], _DENIAL)
        tap.on_send = lambda sent: world.inject(sent, *[stale] * 10)
        world.delay(50)
        assert await client.check(ORDERS)
        assert sum(client.statistics().dropped.values()) >= 30


async def pitfall_a_flood_of_junk_datagrams(world):
    def answer(sent):
        if len(tap.sent) == 1:
            grant = world.reply_to(sent, _GRANT)
            junk = [b"", os.urandom(60), grant[:-1], grant + bytes(5000), sent.data]
            world.inject(sent, *junk * 10, world.reply_to(sent, _DENIAL))
        return "lose"

    tap = Tap(answer)
    async with world.client(socket_factory=tap) as client:
        assert not await client.check(ORDERS)
        assert sum(client.statistics().dropped.values()) == 50
        # From here on the socket is never empty, as under a sender that outruns us.
        world.inject(tap.sent[0], b"junk")
        tap.on_recv = lambda: b"junk"
        world.may_stall = world.runtime.module == "ratelimitly.blocking"
        watch = Stopwatch()
        with pytest.raises(TimedOut):
            await client.check(ORDERS, timeout=0.05)
        assert watch.seconds < 2


async def pitfall_no_resolv_conf(world):
    def missing(self, *arguments):
        raise dns.resolver.NoResolverConfiguration("cannot open /etc/resolv.conf")

    with mock.patch.object(dns.resolver.BaseResolver, "read_resolv_conf", missing):
        async with world.client(dns_server=None) as client:
            assert await client.check_rate_limit([ORDERS]) == (RCLIENT_ERR_DNS, None)
        await world.until(lambda: any("resolv.conf" in line for line in world.log))
        async with world.client() as client:  # a named DNS server needs no such file
            assert await client.check(ORDERS)
