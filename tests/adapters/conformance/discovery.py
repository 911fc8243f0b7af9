"""Lookups as a caller sees them. tests/adapters/test_discovery.py has the DNS itself."""

from dataclasses import replace

import pytest

from ratelimitly import RCLIENT_ERR_DNS, NoServers, TimedOut, default_request_policy

from .world import ORDERS, PROMPT, Stopwatch, Tap


async def warm_up_looks_up_once_and_sends_nothing(world):
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        assert client.statistics().lookups == 0
        await client.warm_up()
        await client.warm_up()
        assert (client.statistics().endpoints, tap.sent) == (3, [])
        assert await client.check(ORDERS)
        assert client.statistics().lookups == 1


async def first_callers_share_one_lookup_that_blocks_nothing_else(world):
    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver) as client:
        callers = [world.spawn(client.check(ORDERS)) for _ in range(10)]
        callers.append(world.spawn(client.warm_up()))
        await world.until(lambda: resolver.calls and client.statistics().queued == 10)
        assert await client.check()
        assert not resolver.returned
        resolver.hung = False
        assert all((await world.results(callers))[:10])
    assert resolver.calls == 1


async def a_hung_lookup_is_waited_for_only_so_long(world):
    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver, dns_wait_ms=100) as client:
        watch = Stopwatch()
        with pytest.raises(NoServers) as caught:
            await client.check(ORDERS)
        assert 0.1 <= watch.seconds < PROMPT
        assert not caught.value.may_have_charged
        resolver.hung = False
        await world.until(lambda: client.statistics().endpoints)
        assert await client.check(ORDERS)


async def timeout_covers_the_lookup(world):
    async with world.client(resolver=world.resolver(hung=True)) as client:
        watch = Stopwatch()
        with pytest.raises(TimedOut) as caught:
            await client.check(ORDERS, timeout=0.05)
        assert watch.seconds < PROMPT
    assert not caught.value.may_have_charged


async def failed_lookups_back_off_and_then_recover(world):
    resolver = world.resolver(OSError("DNS is down"))
    async with world.client(resolver=resolver) as client:
        with pytest.raises(NoServers):
            await client.warm_up()
        for _ in range(50):
            assert await client.check_rate_limit([ORDERS]) == (RCLIENT_ERR_DNS, None)
        assert resolver.calls < 6
        resolver.answer = world.cluster.endpoints
        watch = Stopwatch()
        while (await client.check_rate_limit([ORDERS]))[0]:
            assert watch.seconds < 5
            await world.sleep(0.02)
    assert sum("DNS is down" in line for line in world.log) == 1


async def a_resolver_that_misbehaves_is_a_failed_lookup(world):
    endpoint = world.cluster.endpoints[0]
    for answer in ([], 5, ["x"], [replace(endpoint, server_id=-1)], KeyError(), SystemExit()):
        async with world.client(resolver=world.resolver(answer)) as client:
            watch = Stopwatch()
            assert await client.check_rate_limit([ORDERS]) == (RCLIENT_ERR_DNS, None)
            assert watch.seconds < PROMPT, answer
            assert client.statistics().lookup_failures == 1


async def endpoints_without_ids_take_the_first_reply(world):
    world.replicas[0].mute()
    endpoints = [replace(each, server_id=None) for each in world.cluster.endpoints]
    async with world.client(resolver=world.resolver(endpoints)) as client:
        watch = Stopwatch()
        assert await client.check(ORDERS)
        assert watch.seconds < PROMPT


async def a_refresh_follows_the_membership(world):
    first, second, _ = world.replicas
    async with world.client(dns_refresh_interval_ms=20) as client:
        assert (await client.check(ORDERS)).server_id == first.server_id
        first.stop(unlist=True)
        await world.sleep(0.03)
        await client.warm_up()
        await world.until(lambda: client.statistics().endpoints == 2)
        assert (await client.check(ORDERS)).server_id == second.server_id


async def restarted_servers_are_found_long_before_the_ttl(world):
    async with world.client(default_request_policy(unit_ms=50)) as client:
        await client.warm_up()
        for replica in world.replicas:
            replica.restart()
        watch = Stopwatch()
        while (await client.check_rate_limit([ORDERS]))[0]:
            assert watch.seconds < 5
        assert client.statistics().dropped["unknown_server"]
