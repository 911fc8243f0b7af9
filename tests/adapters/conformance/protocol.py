"""Scenarios for the driver on real sockets. No runtime has a part in them, so they run once.

`unittest.mock` and `dns.resolver` are imported where used, as few workers need them.
"""

import errno
import itertools
import os
import socket
from dataclasses import replace
from unittest import SkipTest

from ratelimitly import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_OK,
    FixedSchedule,
    Limit,
    NoServers,
    RequestPolicy,
    ResourceRequest,
    SendFailed,
    TimedOut,
    default_request_policy,
)
from ratelimitly._environment import DNS_SERVER_VARIABLE
from ratelimitly.testing.conformance import _expect as expect

from .world import (
    DATABASE,
    DENIAL,
    GRANT,
    ORDERS,
    PROMPT,
    REPLAY_SOON,
    Stopwatch,
    Tap,
    native_sleep,
)


async def grants_then_denies_with_either_key_on_either_family(world):
    limit = Limit("orders", "3/minute")
    for auth_type, host in [("aes", "127.0.0.1"), ("cookie", "::1")]:
        try:
            world.new_cluster(auth_type=auth_type, host=host)
        except OSError as error:
            raise SkipTest(f"this machine can't listen on {host}") from error
        async with world.client(resolver=None) as client:
            decisions = [await client.check(limit, label="api") for _ in range(5)]
            statistics = client.statistics()
        expect.equal([bool(each) for each in decisions], [True, True, True, False, False])
        expect.equal(decisions[-1].denied_by, (limit,))
        expect.equal((statistics.granted, statistics.denied, statistics.lookups), (3, 2, 1))
        expect.equal(world.replicas[0].statistics().labels, {"api": 5})


async def status_methods_return_codes(world):
    resource = ResourceRequest(bytes(16), 60_000, 1)
    async with world.client() as client:
        first, second = [await client.check_rate_limit([resource]) for _ in range(2)]
        for (status, result), success in [(first, True), (second, False)]:
            expect.equal(
                (status, None if result is None else result.success), (RCLIENT_OK, success)
            )
        too_dear = replace(resource, tokens_requested=65_536)
        bad_arguments = [[too_dear], [resource] * 50, ["x"], 5]
        for bad in bad_arguments:
            expect.equal(await client.check_rate_limit(bad), (RCLIENT_ERR_PROTOCOL, None))


async def silence_ends_at_the_horizon_and_charges_once(world):
    world.mute()
    tap = Tap()
    async with world.client(
        RequestPolicy(50, 1, FixedSchedule(1), 8), socket_factory=tap
    ) as client:
        await client.warm_up()
        watch = Stopwatch()
        with expect.raises(TimedOut) as caught:
            await client.check(ORDERS)
        expect.between(watch.seconds, 0.5, 0.5 + PROMPT)
    expect.equal(caught.error.may_have_charged, True)
    expect.equal(len(tap.sent), 6)
    expect.equal([len(replica.charges) for replica in world.replicas], [1, 1, 1])


async def a_stall_past_the_horizon_returns_the_waiting_reply_and_sends_nothing_late(
    world,
):
    world.replicas[0].mute()  # so that a round's end, a replay and a delivery all fall due
    tap = Tap()
    async with world.client(default_request_policy(unit_ms=100), socket_factory=tap) as client:
        tap.on_send = lambda sent: native_sleep(0.4) if len(tap.sent) == 3 else None
        decision = await client.check(ORDERS)
        await world.sleep(0.02)
    expect.equal(decision.server_id, world.replicas[1].server_id)
    expect.equal(len(tap.sent), 3)


async def a_stall_between_two_copies_holds_back_the_late_ones(world):
    tap = Tap(lambda sent: native_sleep(0.25))
    async with world.client(default_request_policy(unit_ms=70), socket_factory=tap) as client:
        world.replicas[0].mute()
        with expect.raises(TimedOut):
            await client.check(ORDERS)
    expect.equal(len(tap.sent), 1)


async def failed_lookups_back_off_and_then_recover(world):
    resolver = world.resolver(OSError("DNS is down"))
    async with world.client(resolver=resolver) as client:
        with expect.raises(NoServers):
            await client.warm_up()
        for _ in range(50):
            expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_DNS, None))
        expect.below(resolver.calls, 6)
        resolver.answer = world.cluster.endpoints
        watch = Stopwatch()
        while (await client.check_rate_limit([ORDERS]))[0]:
            expect.below(watch.seconds, 5)
            await world.sleep(0.02)
    expect.equal(sum("DNS is down" in line for line in world.log), 1)


async def a_resolver_that_misbehaves_is_a_failed_lookup(world):
    endpoint = world.cluster.endpoints[0]
    answers = [[], 5, ["x"], [replace(endpoint, server_id=-1)], KeyError(), SystemExit()]
    for answer in answers:
        async with world.client(resolver=world.resolver(answer)) as client:
            watch = Stopwatch()
            expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_DNS, None))
            expect.that(watch.seconds < PROMPT, f"a prompt failure for the answer {answer!r}")
            expect.equal(client.statistics().lookup_failures, 1)


async def a_refresh_follows_the_membership(world):
    first, second, _ = world.replicas
    async with world.client(resolver=None, dns_refresh_interval_ms=20) as client:
        expect.equal((await client.check(ORDERS)).server_id, first.server_id)
        first.stop(unlist=True)
        await world.sleep(0.03)
        await client.warm_up()
        await world.until(
            lambda: client.statistics().endpoints == 2, "the unlisted server to be dropped"
        )
        expect.equal((await client.check(ORDERS)).server_id, second.server_id)


async def steering_keeps_the_old_socket_when_no_port_can_be_bound(world):
    def refuse(port):
        if port:
            raise OSError(errno.EADDRNOTAVAIL, "no such address")

    world.advise_new_port()
    tap = Tap()
    tap.on_bind = refuse
    async with world.client(socket_factory=tap) as client:
        expect.all_granted([await client.check(ORDERS) for _ in range(3)])
        expect.at_least(len(tap.sockets), 2)
        expect.equal(tap.open_count, 1)
    expect.equal(len({each.source_port for each in tap.sent}), 1)


async def steering_can_be_switched_off(world):
    world.advise_new_port()
    tap = Tap()
    async with world.client(socket_factory=tap, steering=False) as client:
        expect.all_granted([await client.check(ORDERS) for _ in range(3)])
    expect.equal(len(tap.sockets), 1)


async def reports_that_cannot_leave_say_why(world):
    def refuse(sent):
        raise OSError(errno.ENETUNREACH, "no route")

    sample = DATABASE.sample(1)
    async with world.client(socket_factory=Tap(refuse)) as client:
        expect.equal(await client.report_latency([]), RCLIENT_ERR_CONFIG)
        expect.equal(await client.report_latency([sample] * 40), RCLIENT_ERR_PROTOCOL)
        expect.equal(await client.report_latency([sample]), RCLIENT_ERR_IO)
        expect.equal(await client.report(DATABASE, 1), False)
    async with world.client(resolver=world.resolver([])) as client:
        expect.equal(await client.report_latency([sample]), RCLIENT_ERR_DNS)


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
        expect.granted(await client.check(ORDERS))
        expect.equal(client.statistics().send_failures, 2)  # the malformed one is left out
    async with world.client(resolver=lambda _: unreachable, socket_factory=ipv4_only) as client:
        with expect.raises(SendFailed) as caught:
            await client.check(ORDERS)
        expect.equal(caught.error.may_have_charged, False)
        expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_IO, None))


async def pitfall_one_srv_target_has_no_address(world):
    gone, good = world.new_cluster(replicas=2, dns_faults=True).replicas
    gone.fail_dns("nxdomain")
    async with world.client(resolver=None) as client:
        expect.equal((await client.check(ORDERS)).server_id, good.server_id)
        expect.equal(client.statistics().endpoints, 1)


async def pitfall_repr_of_the_parsed_key_and_the_log_hold_no_secret(world):
    world.new_cluster(auth_type="cookie")  # whose secret is in every datagram
    world.mute()
    endpoints = world.cluster.endpoints
    resolver = world.resolver([*endpoints, replace(endpoints[0], address=("127.0.0.1", 0))])
    async with world.client(default_request_policy(unit_ms=70), resolver=resolver) as client:
        with expect.raises(TimedOut) as caught:
            await client.check(ORDERS)
        await client.check_rate_limit([world.cluster.auth_key])
    await world.until(lambda: len(world.log) == 3, "three lines in the log")
    text = repr([client, client.auth_info, client.statistics(), caught.error]) + " ".join(world.log)
    secret = client.auth_info.secret
    for form in (world.cluster.auth_key[-40:], secret.hex()[:16], repr(secret)[2:-1]):
        expect.that(form not in text, "no form of the secret in a repr or in the log")


async def pitfall_icmp_port_unreachable_from_a_dead_replica(world):
    """Linux keeps such errors from an unconnected socket, so they are raised as Windows does."""
    errors = itertools.cycle([True, False])

    def reset(condition):
        if condition:
            raise ConnectionResetError(errno.ECONNRESET, "an ICMP error")

    world.replicas[2].stop()
    tap = Tap(lambda sent: reset(len(tap.sent) <= 3))
    tap.on_recv = lambda: reset(next(errors))
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        expect.all_granted([await client.check(ORDERS) for _ in range(5)])
        expect.equal(client.statistics().send_failures, 0)


async def pitfall_a_full_send_buffer_is_only_loss(world):
    def full(sent):
        if len(tap.sent) <= 3:
            raise OSError([errno.EAGAIN, errno.ENOBUFS][len(tap.sent) % 2], "full")

    tap = Tap(full)
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        expect.granted(await client.check(ORDERS))


async def pitfall_a_flood_of_junk_datagrams(world):
    def answer(sent):
        if len(tap.sent) == 1:
            grant = world.reply_to(sent, GRANT)
            junk = [b"", os.urandom(60), grant[:-1], grant + bytes(5000), sent.data]
            world.inject(sent, *junk * 10, world.reply_to(sent, DENIAL))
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


async def pitfall_no_resolv_conf(world):
    from unittest import mock

    import dns.resolver

    def missing(*arguments):
        raise dns.resolver.NoResolverConfiguration("cannot open /etc/resolv.conf")

    with (
        mock.patch.multiple(
            dns.resolver.BaseResolver, read_resolv_conf=missing, read_registry=missing
        ),
        mock.patch.dict(os.environ, {DNS_SERVER_VARIABLE: ""}),
    ):
        async with world.client(resolver=None, dns_server=None) as client:
            expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_DNS, None))
        await world.until(
            lambda: any("resolv.conf" in line for line in world.log), "the log to name resolv.conf"
        )
        async with world.client(resolver=None) as client:  # a named DNS server needs no such file
            expect.granted(await client.check(ORDERS))
