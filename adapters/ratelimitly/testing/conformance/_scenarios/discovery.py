"""Lookups as a caller sees them."""

from dataclasses import replace

from .... import (
    RCLIENT_ERR_DNS,
    NoServers,
    TimedOut,
    default_request_policy,
)
from .. import _expect as expect
from .._instruments import Stopwatch, Tap
from .._world import ORDERS, PROMPT, World


async def warm_up_looks_up_once_and_sends_nothing(world: World) -> None:
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        expect.equal(client.statistics().lookups, 0)
        await client.warm_up()
        await client.warm_up()
        expect.equal((client.statistics().endpoints, tap.sent), (3, []))
        expect.granted(await client.check(ORDERS))
        expect.equal(client.statistics().lookups, 1)


async def first_callers_share_one_lookup_that_blocks_nothing_else(world: World) -> None:
    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver) as client:
        callers = [world.spawn(client.check(ORDERS)) for _ in range(10)]
        warming = world.spawn(client.warm_up())
        await world.until(
            lambda: resolver.calls and client.statistics().queued == 10,
            "ten calls queued behind a lookup",
        )
        expect.granted(await client.check())
        expect.that(not resolver.returned, "an empty check not to wait for the lookup")
        resolver.hung = False
        expect.all_granted(await world.results(callers))
        await world.results([warming])
    expect.equal(resolver.calls, 1)


async def a_hung_lookup_is_waited_for_only_so_long(world: World) -> None:
    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver, dns_wait_ms=100) as client:
        watch = Stopwatch()
        with expect.raises(NoServers) as caught:
            await client.check(ORDERS)
        expect.between(watch.seconds, 0.1, PROMPT)
        expect.same(caught.error.may_have_charged, False)
        resolver.hung = False
        await world.until(lambda: client.statistics().endpoints, "the lookup's result to be taken")
        expect.granted(await client.check(ORDERS))


async def timeout_covers_the_lookup(world: World) -> None:
    async with world.client(resolver=world.resolver(hung=True)) as client:
        watch = Stopwatch()
        with expect.raises(TimedOut) as caught:
            await client.check(ORDERS, timeout=0.05)
        expect.below(watch.seconds, PROMPT)
    expect.same(caught.error.may_have_charged, False)


async def failed_lookups_back_off_and_then_recover(world: World) -> None:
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


async def a_resolver_that_misbehaves_is_a_failed_lookup(world: World) -> None:
    endpoint = world.cluster.endpoints[0]
    answers = [[], 5, ["x"], [replace(endpoint, server_id=-1)], KeyError(), SystemExit()]
    for answer in answers:
        async with world.client(resolver=world.resolver(answer)) as client:
            watch = Stopwatch()
            expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_DNS, None))
            expect.that(watch.seconds < PROMPT, f"a prompt failure for the answer {answer!r}")
            expect.equal(client.statistics().lookup_failures, 1)


async def endpoints_without_ids_take_the_first_reply(world: World) -> None:
    world.replicas[0].mute()
    endpoints = [replace(each, server_id=None) for each in world.cluster.endpoints]
    async with world.client(resolver=world.resolver(endpoints)) as client:
        watch = Stopwatch()
        expect.granted(await client.check(ORDERS))
        expect.below(watch.seconds, PROMPT)


async def a_refresh_follows_the_membership(world: World) -> None:
    first, second, _ = world.replicas
    async with world.client(dns_refresh_interval_ms=20) as client:
        expect.equal((await client.check(ORDERS)).server_id, first.server_id)
        first.stop(unlist=True)
        await world.sleep(0.03)
        await client.warm_up()
        await world.until(
            lambda: client.statistics().endpoints == 2, "the unlisted server to be dropped"
        )
        expect.equal((await client.check(ORDERS)).server_id, second.server_id)


async def restarted_servers_are_found_long_before_the_ttl(world: World) -> None:
    async with world.client(default_request_policy(unit_ms=50)) as client:
        await client.warm_up()
        for replica in world.replicas:
            replica.restart()
        watch = Stopwatch()
        while (await client.check_rate_limit([ORDERS]))[0]:
            expect.below(watch.seconds, 5)
        expect.at_least(client.statistics().dropped["unknown_server"], 1)
