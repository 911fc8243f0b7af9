"""Calls made by a crowd that has just been woken share pumps."""

import asyncio

from ratelimitly import Limit, default_request_policy
from ratelimitly.asyncio import Client
from ratelimitly.local import LocalCluster

API = Limit("api", "1000/minute")
CROWD = 30


def with_a_crowd(then):
    """Run `then(client)` in each of a crowd of tasks that were all decided in one pass."""

    async def caller(client):
        await client.check(API)
        return await then(client)

    async def main():
        policy = default_request_policy(600)
        async with Client(cluster.auth_key, None, policy, dns_server=cluster.dns_server) as client:
            await client.warm_up()
            tasks = [asyncio.create_task(caller(client)) for _ in range(CROWD)]
            await asyncio.sleep(0)
            while replica.statistics().granted < CROWD:
                pass  # holds the loop, so that the replies gather in the socket
            return await asyncio.gather(*tasks), client.statistics()

    with LocalCluster(replicas=1) as cluster:
        [replica] = cluster.replicas
        return asyncio.run(main())


def test_batched_calls_leave_within_the_same_turn_of_the_loop():
    async def then(client):
        queued_before = client.statistics().queued
        next_turn = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(lambda: next_turn.set_result(client.statistics()))
        assert await client.check(API)
        return queued_before, await next_turn

    outcomes, totals = with_a_crowd(then)
    assert max(queued_before for queued_before, _ in outcomes) > 1
    assert outcomes[0][1].queued == 0
    assert (totals.granted, totals.replays) == (2 * CROWD, 0)


def test_closing_ends_batched_calls():
    async def then(client):
        if client.statistics().queued == 5:
            client.close()
        return (await client.check_rate_limit([API]))[0]

    statuses, totals = with_a_crowd(then)
    assert statuses == [-6] * CROWD
    assert totals.datagrams_sent == CROWD
