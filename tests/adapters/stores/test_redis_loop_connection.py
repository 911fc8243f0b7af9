"""The connection that asyncio and trio read themselves, once a client has made a few calls."""

import asyncio
import socket
import time

import anyio
import pytest

from ratelimitly import ClientClosed, Limit, NoDecision, SendFailed, TimedOut
from ratelimitly.anyio import Client
from tests.support.programs import run_forked
from tests.support.redis_server import RedisServer, free_port, wait_until

ORDERS = Limit("orders", "5/hour")
ROOMY = Limit("roomy", "1000/hour")
LARGE = Limit("large", "10000/hour")


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


def with_own_connection(server, work, backend="asyncio", url=None):
    async def main():
        async with Client(url or server.url) as client:
            connection = client._store()._loop_connection
            with anyio.fail_after(30):
                while connection._socket is None:
                    await client.peek(ORDERS)
            await work(client)

    anyio.run(main, backend=backend)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_crowd_that_overfills_the_socket_gets_each_its_own_reply(server, backend):
    async def work(client):
        async def call(cost):
            used[cost] = (await client.check(LARGE.per(cost).cost(cost))).limits[0].used

        sock = client._store()._loop_connection._socket
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        server.stall()
        async with anyio.create_task_group() as group:
            for cost in range(1, 3001):
                group.start_soon(call, cost)
            await anyio.wait_all_tasks_blocked()
            assert client._store()._loop_connection._unwritten
            server.resume()

    used = {}
    with_own_connection(server, work, backend)
    assert used == {cost: cost for cost in range(1, 3001)}


@pytest.mark.parametrize("user", ["", "shop"])
def test_it_signs_in_and_uses_the_urls_database(server, user):
    async def work(client):
        await client.check(ORDERS)

    server.admin.execute_command("ACL", "SETUSER", user or "default", "on", ">p@ss", "+@all", "~*")
    with_own_connection(server, work, url=f"redis://{user}:p@ss@127.0.0.1:{server.port}/3")
    assert list(server.admin.info("keyspace")) == ["db3"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_server_that_dies_during_a_call_ends_it_at_once(server, backend):
    async def work(client):
        async def call():
            with pytest.raises(SendFailed) as caught:
                await client.check(ORDERS)
            assert caught.value.may_have_charged

        server.stall()
        async with anyio.create_task_group() as group:
            group.start_soon(call)
            await anyio.wait_all_tasks_blocked()
            server.kill()

    with_own_connection(server, work, backend)


def test_after_one_call_has_met_a_stalled_server_the_next_is_not_sent(server):
    async def work(client):
        server.stall()
        with pytest.raises(TimedOut):
            await client.check(ORDERS)
        with pytest.raises(SendFailed, match="did not answer in time") as caught:
            await client.check(ORDERS)
        assert not caught.value.may_have_charged
        server.resume()

    with_own_connection(server, work, url=f"redis://{server.address}?socket_timeout=2")


def test_the_first_call_after_a_restart_succeeds(server):
    async def work(client):
        server.kill()
        server.start()
        time.sleep(0.02)  # the loop has had no turn in which to see it
        assert (await client.check(ORDERS)).limits[0].used == 1

    with_own_connection(server, work)
    wait_until(lambda: len(server.admin.client_list()) == 1)


def test_an_error_reply_is_followed_up_or_named(server):
    async def work(client):
        server.admin.script_flush()
        assert (await client.check(ORDERS)).limits[0].used == 1
        server.admin.replicaof("127.0.0.1", free_port())
        with pytest.raises(NoDecision, match="is read-only"):
            await client.check(ORDERS)

    with_own_connection(server, work)


@pytest.mark.parametrize("ending", ["timeout", "cancellation"])
def test_a_call_that_is_given_up_leaves_its_reply_for_nobody(server, ending):
    async def work(client):
        server.stall()
        with pytest.raises(TimedOut if ending == "timeout" else TimeoutError):
            async with asyncio.timeout(0.05 if ending == "cancellation" else None):
                await client.check(ORDERS.cost(9), timeout=0.05 if ending == "timeout" else None)
        server.resume()
        assert [(await client.check(ROOMY)).limits[0].used for _ in range(50)] == [*range(1, 51)]

    with_own_connection(server, work)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_loop_that_is_held_up_past_the_deadline_still_gets_its_decisions(server, backend):
    async def work(client):
        async def call():
            assert await client.check(ORDERS)

        def hold_up(exchange):
            """As a task would that blocks just after the third has made its call."""
            was_taken = submit(exchange)
            if client.statistics().in_flight == 3:
                assert connection._held
                time.sleep(2.1)
            return was_taken

        connection = client._store()._loop_connection
        submit, connection.submit = connection.submit, hold_up
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(call)

    with_own_connection(server, work, backend, f"redis://{server.address}?socket_timeout=2")


def test_closing_ends_its_call(server):
    async def work(client):
        server.stall()
        call = asyncio.create_task(client.check(ORDERS))
        await asyncio.sleep(0.05)
        assert client.statistics().in_flight == 1
        client.close()
        with pytest.raises(ClientClosed) as caught:
            await asyncio.wait_for(call, 20)
        assert caught.value.may_have_charged

    with_own_connection(server, work)


def end_loops_and_fork(url):
    import asyncio
    import gc
    import os
    import warnings

    from ratelimitly import Limit
    from ratelimitly.asyncio import Client

    async def call(client):
        for _ in range(40):
            assert await client.check(Limit("roomy", "1000/hour"))

    async def call_and_close(client):
        await call(client)
        client.close()

    async def fork(client):
        await call(client)
        if not os.fork():
            client.close()
            gc.collect()
            os._exit(0)
        os.wait()
        await asyncio.wait_for(call(client), 20)

    warnings.simplefilter("always", ResourceWarning)  # a leak shows on standard error
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    client = Client(url)
    for main in (call, call, fork, call_and_close):
        asyncio.run(main(client))
        gc.collect()
    print(client.statistics().granted)


def test_it_ends_quietly_with_its_loop_and_outlives_a_fork(redis_url):
    assert run_forked(end_loops_and_fork, redis_url, tears_down=True) == "200\n"
