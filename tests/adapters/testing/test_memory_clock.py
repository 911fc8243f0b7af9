"""`memory://` on a loop that keeps virtual time."""

import asyncio

import anyio
import pytest
import trio
from trio.testing import MockClock

import ratelimitly.anyio
import ratelimitly.asyncio
import ratelimitly.trio
from ratelimitly import Limit
from ratelimitly._stores.virtual_clock import current_virtual_clock
from ratelimitly.blocking import Client
from ratelimitly.local import memory
from ratelimitly.testing.asyncio import run

HOURLY = Limit("export", "1/hour")


def on_trio(main):
    return trio.run(main, clock=MockClock(autojump_threshold=0))


def on_asyncio(main):
    return run(main())


@pytest.fixture(
    params=[
        (on_trio, ratelimitly.trio),
        (on_trio, ratelimitly.anyio),
        (on_asyncio, ratelimitly.asyncio),
    ],
    ids=["trio", "anyio", "asyncio"],
)
def virtual(request):
    memory.reset()
    start, module = request.param
    yield start, lambda: module.Client("memory://")
    memory.reset()


def test_it_follows_the_clock_once_however_many_clients_there_are(virtual):
    start, new_client = virtual

    async def main():
        async with new_client() as first, new_client() as second:
            for client in (first, second, first):
                await client.acquire(HOURLY)
            assert anyio.current_time() == pytest.approx(7200, rel=0.02)
            assert first.statistics().requests < 30
        await anyio.sleep(1000)
        memory.advance(600)
        async with new_client() as third:
            assert (await third.check(HOURLY)).retry_after == pytest.approx(2000, abs=0.1)

    start(main)


def test_counts_carry_over_and_real_time_goes_on_afterwards(virtual):
    start, new_client = virtual

    async def main():
        async with new_client() as client:
            assert not await client.check(HOURLY)
            await anyio.sleep(600)

    with Client("memory://") as client:
        assert client.check(HOURLY)
        start(main)
        start(main)
        assert client.check(HOURLY).retry_after == pytest.approx(2400, abs=60)
        brief = Limit("brief", "1/10ms")
        assert client.acquire(brief) and client.acquire(brief, timeout=30)


def test_a_real_loop_is_not_followed():
    async def main():
        return current_virtual_clock()

    assert asyncio.run(main()) is trio.run(main) is current_virtual_clock() is None
