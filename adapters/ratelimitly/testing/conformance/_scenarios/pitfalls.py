"""Transport and life-cycle faults that other clients have shipped.

`unittest.mock` and `dns.resolver` are imported where used: they load `ssl`, which gevent must
patch first.
"""

import errno
import itertools
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest import SkipTest

from .... import (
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
from ...._environment import DNS_SERVER_VARIABLE
from .. import _expect as expect
from .._instruments import Sent, Stopwatch, Tap
from .._world import ORDERS, PROMPT, Task, World
from .policy import REPLAY_SOON

_GRANT = [(ORDERS, 1, 0)]
_DENIAL = [(ORDERS, 0, 1)]


async def pitfall_one_endpoint_cannot_be_sent_to(world: World) -> None:
    def ipv4_only(family: int, kind: int) -> socket.socket:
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
        expect.granted(await client.check(ORDERS))
        expect.equal(client.statistics().send_failures, 2)  # the malformed one is left out
    async with world.client(resolver=lambda _: unreachable, socket_factory=ipv4_only) as client:
        with expect.raises(SendFailed) as caught:
            await client.check(ORDERS)
        expect.same(caught.error.may_have_charged, False)
        expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_IO, None))


async def pitfall_one_srv_target_has_no_address(world: World) -> None:
    gone, good = world.new_cluster(replicas=2, dns_faults=True).replicas
    gone.fail_dns("nxdomain")
    async with world.client() as client:
        expect.equal((await client.check(ORDERS)).server_id, good.server_id)
        expect.equal(client.statistics().endpoints, 1)


async def pitfall_dns_is_down_and_the_cache_is_stale(world: World) -> None:
    resolver = world.resolver()
    async with world.client(resolver=resolver, dns_refresh_interval_ms=1) as client:
        await client.warm_up()
        resolver.answer, resolver.hung = OSError("DNS is down"), True
        await world.sleep(0.01)
        expect.all_granted([await client.check(ORDERS) for _ in range(5)])
        await world.until(lambda: resolver.calls == 2, "a second lookup")
        expect.equal(resolver.returned, 1)
        resolver.hung = False
        await world.until(
            lambda: client.statistics().lookup_failures, "a failed lookup to be counted"
        )
        expect.all_granted([await client.check(ORDERS) for _ in range(30)])
        expect.below(resolver.calls, 8)


async def _is_dropped(world: World, forge: Callable[[Sent], bytes], reason: str) -> None:
    """The forged grant comes first, and a true denial after it."""

    def answer(sent: Sent) -> str:
        if len(tap.sent) == 1:
            world.inject(sent, forge(sent), world.reply_to(sent, _DENIAL))
        return "lose"

    tap = Tap(answer)
    async with world.client(socket_factory=tap) as client:
        expect.denied(await client.check(ORDERS))
        expect.equal(client.statistics().dropped[reason], 1)


async def pitfall_an_authenticated_reply_with_no_entries(world: World) -> None:
    await _is_dropped(world, lambda sent: world.reply_to(sent, []), "incomplete_grant")


async def pitfall_a_reply_in_a_weaker_authentication_mode(world: World) -> None:
    weaker = replace(parse_auth_key(world.cluster.auth_key), auth_type="cookie")
    await _is_dropped(
        world, lambda sent: world.reply_to(sent, _GRANT, auth_info=weaker), "wrong_auth_mode"
    )


async def pitfall_repr_of_the_parsed_key_and_the_log_hold_no_secret(world: World) -> None:
    world.new_cluster(auth_type="cookie")  # whose secret is in every datagram
    world.mute()
    endpoints = world.cluster.endpoints
    resolver = world.resolver([*endpoints, replace(endpoints[0], address=("127.0.0.1", 0))])
    async with world.client(default_request_policy(unit_ms=70), resolver=resolver) as client:
        with expect.raises(TimedOut) as caught:
            await client.check(ORDERS)
        await client.check_rate_limit([world.cluster.auth_key])  # type: ignore[list-item]
    await world.until(lambda: len(world.log) == 3, "three lines in the log")
    text = repr([client, client.auth_info, client.statistics(), caught.error]) + " ".join(world.log)
    secret = client.auth_info.secret
    for form in (world.cluster.auth_key[-40:], secret.hex()[:16], repr(secret)[2:-1]):
        expect.that(form not in text, "no form of the secret in a repr or in the log")


async def pitfall_over_1023_descriptors(world: World) -> None:
    if sys.platform == "win32":
        raise SkipTest("Windows doesn't number its sockets with its files")
    import resource

    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        raise SkipTest(f"this process may open only {hard} files")
    tap = Tap()
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        async with world.client(socket_factory=tap) as client:
            expect.granted(await client.check(ORDERS))
            expect.at_least(tap.sockets[0].fileno(), 1024)


async def pitfall_a_cancelled_call_sends_no_more(world: World) -> None:
    tap = Tap(lambda sent: "lose")
    async with world.client(RequestPolicy(50, 30, FixedSchedule(1)), socket_factory=tap) as client:
        await client.warm_up()
        await world.cancel(0.2, client.check(ORDERS))
        abandoned = list(tap.sent)
        world.inject(abandoned[0], world.reply_to(abandoned[0], _DENIAL))
        tap.on_send = lambda sent: None
        world.delay(120)  # long enough for two more of its replays
        expect.granted(await client.check(ORDERS))
    expect.equal(
        [each for each in tap.sent if each.request_id == abandoned[0].request_id], abandoned
    )


async def pitfall_the_wall_clock_steps(world: World) -> None:
    from unittest import mock

    world.mute()
    steps = itertools.cycle([3600, 3600, -7200])
    true_time = time.time()

    def stepping() -> float:
        return true_time + next(steps)

    async with world.client(default_request_policy(unit_ms=50)) as client:
        await client.warm_up()
        watch = Stopwatch()
        with (
            mock.patch.multiple(time, time=stepping, time_ns=lambda: int(stepping() * 1e9)),
            expect.raises(TimedOut),
        ):
            await client.check(ORDERS)
        expect.between(watch.seconds, 0.15, PROMPT)


async def pitfall_icmp_port_unreachable_from_a_dead_replica(world: World) -> None:
    """Linux keeps such errors from an unconnected socket, so they are raised as Windows does."""
    errors = itertools.cycle([True, False])

    def reset(condition: bool) -> None:
        if condition:
            raise ConnectionResetError(errno.ECONNRESET, "an ICMP error")

    world.replicas[2].stop()
    tap: Tap = Tap(lambda sent: reset(len(tap.sent) <= 3))
    tap.on_recv = lambda: reset(next(errors))
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        expect.all_granted([await client.check(ORDERS) for _ in range(5)])
        expect.equal(client.statistics().send_failures, 0)


async def pitfall_a_full_send_buffer_is_only_loss(world: World) -> None:
    def full(sent: Sent) -> None:
        if len(tap.sent) <= 3:
            raise OSError([errno.EAGAIN, errno.ENOBUFS][len(tap.sent) % 2], "full")

    tap = Tap(full)
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        expect.granted(await client.check(ORDERS))


async def pitfall_steering_advice_with_requests_in_flight(world: World) -> None:
    tap: Tap = Tap(lambda sent: "lose" if sent.request_id == tap.sent[0].request_id else None)
    world.replicas[0].advise_new_port()
    async with world.client(socket_factory=tap) as client:
        slow = world.spawn(client.check(ORDERS, timeout=1.9))
        await world.until(lambda: tap.sent, "a request to be sent")
        old = tap.sent[0]
        expect.all_granted([await client.check(ORDERS) for _ in range(2)])
        expect.that(tap.sent[-1].source_port != old.source_port, "a new source port")
        expect.equal((slow.done, tap.open_count), (False, 2))
        replies = [world.reply_to(old, _GRANT, replica=each) for each in world.replicas]
        world.inject(old, *reversed(replies))
        expect.all_granted(await world.results([slow]))
        watch = Stopwatch()
        while tap.sockets[0].fileno() != -1:
            expect.below(watch.seconds, 5)
            await client.check(ORDERS)


async def pitfall_close_during_a_replay(world: World) -> None:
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


async def pitfall_close_during_a_lookup(world: World) -> None:
    tap, resolver = Tap(), world.resolver(hung=True)
    async with world.client(resolver=resolver, socket_factory=tap) as client:
        callers: list[Task[Any]] = [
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


async def pitfall_late_duplicates_of_an_earlier_reply(world: World) -> None:
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        await client.check(ORDERS)
        stale = world.reply_to(tap.sent[0], _DENIAL)
        tap.on_send = lambda sent: world.inject(sent, *[stale] * 10)
        world.delay(50)
        expect.granted(await client.check(ORDERS))
        expect.at_least(sum(client.statistics().dropped.values()), 30)


async def pitfall_a_flood_of_junk_datagrams(world: World) -> None:
    def answer(sent: Sent) -> str:
        if len(tap.sent) == 1:
            grant = world.reply_to(sent, _GRANT)
            junk = [b"", os.urandom(60), grant[:-1], grant + bytes(5000), sent.data]
            world.inject(sent, *junk * 10, world.reply_to(sent, _DENIAL))
        return "lose"

    tap = Tap(answer)
    async with world.client(socket_factory=tap) as client:
        expect.denied(await client.check(ORDERS))
        expect.equal(sum(client.statistics().dropped.values()), 50)
        # From here on the socket is never empty, as under a sender that outruns us.
        world.inject(tap.sent[0], b"junk")
        tap.on_recv = lambda: b"junk"
        watch = Stopwatch()
        with expect.raises(TimedOut):
            await client.check(ORDERS, timeout=0.05)
        expect.below(watch.seconds, 2)


async def pitfall_no_resolv_conf(world: World) -> None:
    from unittest import mock

    import dns.resolver

    def missing(*arguments: object) -> None:
        raise dns.resolver.NoResolverConfiguration("cannot open /etc/resolv.conf")  # type: ignore[no-untyped-call]

    with (
        mock.patch.multiple(
            dns.resolver.BaseResolver, read_resolv_conf=missing, read_registry=missing
        ),
        mock.patch.dict(os.environ, {DNS_SERVER_VARIABLE: ""}),
    ):
        async with world.client(dns_server=None) as client:
            expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_DNS, None))
        await world.until(
            lambda: any("resolv.conf" in line for line in world.log), "the log to name resolv.conf"
        )
        async with world.client() as client:  # a named DNS server needs no such file
            expect.granted(await client.check(ORDERS))
