"""Structured concurrency, for the trio client and for the anyio client on both backends."""

import asyncio
import functools
import time

import anyio
import pytest
import trio.testing

import ratelimitly.anyio
import ratelimitly.asyncio
import ratelimitly.trio
from ratelimitly import ClientClosed, Guard, NoDecision, TimedOut
from tests.adapters.conformance.world import ORDERS, PROMPT, Resolver, Stopwatch, Tap

DATABASE = Guard("database", 50)
CALLS = {
    "check": lambda client: client.check(ORDERS),
    "local grant": lambda client: client.check(),
    "check_rate_limit": lambda client: client.check_rate_limit([ORDERS]),
    "bad check_rate_limit": lambda client: client.check_rate_limit(["junk"]),
    "report": lambda client: client.report(DATABASE, 1),
    "report_latency": lambda client: client.report_latency([DATABASE.sample(1)]),
    "bad report_latency": lambda client: client.report_latency(["junk"]),
    "warm_up": lambda client: client.warm_up(),
    "aclose": lambda client: client.aclose(),
}

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["trio-trio", "anyio-trio", "anyio-asyncio"])
def pairing(request):
    return request.param.split("-")


@pytest.fixture
def anyio_backend(pairing):
    return pairing[1]


@pytest.fixture
def tap():
    return Tap()


@pytest.fixture
def new_client(pairing, settings, tap):
    return functools.partial(
        getattr(ratelimitly, pairing[0]).Client, **settings, socket_factory=tap
    )


async def until(condition):
    with anyio.fail_after(30):
        while not condition():
            await anyio.sleep(0.002)


async def record(outcomes, call):
    try:
        outcomes.append(await call)
    except NoDecision as error:
        outcomes.append(type(error))


def task_ids():
    return {task.id for task in anyio.get_running_tasks()}


async def test_a_client_that_was_never_started_says_so(new_client):
    with pytest.raises(RuntimeError, match="not been started"):
        await new_client().check(ORDERS)


async def test_a_client_starts_only_once(new_client):
    async with new_client() as client:
        with pytest.raises(RuntimeError, match="started already"):
            await client.serve()
        with pytest.raises(RuntimeError, match="started already"):
            await client.__aenter__()
        assert await client.check(ORDERS)
    with pytest.raises(RuntimeError, match="closed"):
        await client.serve()


@pytest.mark.parametrize("error", [None, KeyError()])
async def test_no_task_or_socket_outlives_the_block(new_client, tap, error):
    before, caught = task_ids(), None
    try:
        async with new_client() as client:
            assert await client.check(ORDERS)
            if error:
                raise error
    except KeyError as bare:
        caught = bare
    assert (caught, task_ids() - before, tap.open_count) == (error, set(), 0)


async def test_a_deadline_around_the_block_ends_it_promptly(new_client, tap, muted):
    before, watch = task_ids(), Stopwatch()
    with anyio.move_on_after(0.1) as scope:
        async with new_client() as client:
            await client.check(ORDERS)
    assert scope.cancelled_caught
    assert watch.seconds < 0.1 + PROMPT
    assert (task_ids() - before, tap.open_count) == (set(), 0)


async def test_entering_in_a_cancelled_scope_leaves_no_task(new_client):
    before = task_ids()
    with anyio.CancelScope() as scope:
        scope.cancel()
        async with new_client():
            pytest.fail("entering is a checkpoint")
    assert task_ids() <= before


async def test_shielded_clean_up_can_still_use_the_client(new_client):
    with anyio.CancelScope() as scope:
        async with new_client() as client:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                decision = await client.check(ORDERS)
    assert decision


async def test_serve_returns_after_a_graceful_close(new_client, cluster, tap):
    cluster.replicas[0].delay(50)
    client, outcomes = new_client(), []
    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            assert await group.start(client.serve) is client
            group.start_soon(record, outcomes, client.check(ORDERS))
            await until(lambda: client.statistics().requests)
            await client.aclose()
    assert ([each.granted for each in outcomes], tap.open_count) == ([True], 0)


async def test_cancelling_serve_closes_the_client_for_callers_elsewhere(new_client, tap, muted):
    client, outcomes = new_client(), []
    async with anyio.create_task_group() as callers, anyio.create_task_group() as owner:
        await owner.start(client.serve)
        for _ in range(3):
            callers.start_soon(record, outcomes, client.check(ORDERS))
        await until(lambda: client.statistics().in_flight == 3)
        owner.cancel_scope.cancel()
    await record(outcomes, client.check(ORDERS))
    assert (outcomes, tap.open_count) == ([ClientClosed] * 4, 0)


async def test_every_call_in_a_cancelled_scope_raises_and_sends_nothing(new_client, tap):
    async with new_client() as client:
        await client.warm_up()
        for name, call in CALLS.items():
            with anyio.CancelScope() as scope:
                scope.cancel()
                await call(client)
            assert scope.cancelled_caught, name
    assert tap.sent == []


async def test_cancelling_a_crowd_sends_nothing_for_those_still_queued(new_client, tap, muted):
    async with new_client(max_in_flight=2) as client, anyio.create_task_group() as group:
        for _ in range(50):
            group.start_soon(client.check, ORDERS)
        await until(lambda: tap.sent and client.statistics().requests == 50)
        group.cancel_scope.cancel()
    assert (len(tap.sent), client.statistics().cancelled) == (6, 50)


async def test_cancelling_at_every_step_of_a_call_leaves_nothing_behind(new_client):
    async with new_client() as client:
        for steps in range(30):
            async with anyio.create_task_group() as group:
                group.start_soon(client.check, ORDERS)
                for _ in range(steps % 10):
                    await anyio.lowlevel.checkpoint()
                group.cancel_scope.cancel()
        assert await client.check(ORDERS)
        assert (client.statistics().in_flight, client.statistics().queued) == (0, 0)


def test_every_trio_call_is_a_checkpoint(settings):
    async def main():
        async with ratelimitly.trio.Client(**settings) as client:
            for call in [*CALLS.values(), CALLS["report_latency"]]:
                with trio.testing.assert_checkpoints():
                    await call(client)

    trio.run(main)


def test_trios_mock_clock_runs_the_deadlines(settings, cluster, muted):
    async def main():
        async with ratelimitly.trio.Client(**settings) as client:
            await client.warm_up()
            clock.autojump_threshold = 0
            with pytest.raises(TimedOut):
                await client.check(ORDERS)
            return trio.current_time()

    clock, started = trio.testing.MockClock(), time.monotonic()
    assert trio.run(main, clock=clock) == pytest.approx(2, abs=0.001)
    assert time.monotonic() - started < PROMPT


def test_a_lookup_that_ends_after_trio_has_is_harmless(settings, cluster, recwarn):
    async def main():
        async with ratelimitly.trio.Client(**settings, resolver=resolver) as client:
            with trio.move_on_after(0.05):
                await client.warm_up()
        return client

    resolver = Resolver(cluster.endpoints, hung=True)
    client = trio.run(main)
    resolver.hung = False
    for _ in range(3):
        with pytest.raises(ClientClosed):
            trio.run(client.check, ORDERS)


def test_pitfall_asyncio_then_trio_in_one_process(settings):
    async def check(module):
        async with module.Client(**settings) as client:
            return await client.check(ORDERS)

    for module in (ratelimitly.asyncio, ratelimitly.anyio):
        assert asyncio.run(check(module))
    for module in (ratelimitly.trio, ratelimitly.anyio):
        assert trio.run(check, module)
