"""What goes wrong between a client and its server, on real servers."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ratelimitly import ClientClosed, Denied, Limit, NoDecision, TimedOut
from ratelimitly.asyncio import Client as AsyncClient
from ratelimitly.blocking import Client
from tests.adapters.conformance.runtimes import RUNTIMES
from tests.support.programs import kind_for, run_forked
from tests.support.redis_server import PATIENT, RedisServer, free_port, wait_until

ORDERS = Limit("orders", "5/hour")
ROOMY = Limit("roomy", "1000000/hour")


@pytest.fixture
def server(program):
    with RedisServer(program=program) as server:
        yield server


def used(client, limit):
    return client.peek(limit).limits[0].used


def is_answered(client):
    with suppress(NoDecision):
        return client.peek(ORDERS) is not None


class ReplyLoser:
    """A proxy that passes requests on, and hangs up in place of a reply while `loses` is set."""

    def __init__(self, port):
        self.loses = False
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}?{PATIENT}"
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, carries_replies):
        with suppress(OSError), source:
            while (data := source.recv(65_536)) and not (carries_replies and self.loses):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def test_the_first_call_after_a_restart_succeeds_though_script_is_forbidden(program):
    no_script = "user default on nopass ~* +@all -script"
    with RedisServer(no_script, program=program) as server, Client(server.url) as client:
        assert client.check(ORDERS)
        server.kill()
        server.start()
        time.sleep(0.02)
        assert client.check(ORDERS).limits[0].used == 1


def test_the_documented_permissions_are_enough(program):
    user = "user app on >pw ~ratelimitly:* +eval +evalsha +time +get +set +del"
    with RedisServer(user, program=program) as server:
        url = server.url.replace("//", "//app:pw@")
        with Client(url) as client:
            client.warm_up()
            assert client.check(ORDERS) and client.reset(ORDERS)
        with Client(url, key_prefix="x") as client, pytest.raises(NoDecision, match="denies"):
            client.check(ORDERS)


@pytest.mark.parametrize("call", ["check", "spend"])
def test_a_lost_reply_is_never_charged_twice(shared_redis, redis_url, call):
    proxy = ReplyLoser(shared_redis.port)
    with proxy.listener, Client(f"{proxy.url}&retry_on_timeout=true") as client:
        client.warm_up()
        proxy.loses = True
        if call == "spend":
            assert not client.spend(ORDERS)
        else:
            with pytest.raises(NoDecision) as caught:
                client.check(ORDERS)
            assert caught.value.may_have_charged
        proxy.loses = False
        wait_until(lambda: is_answered(client))
    with Client(redis_url) as client:
        assert used(client, ORDERS) == 1


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (("CONFIG", "SET", "maxmemory", "1"), "is full"),
        (("REPLICAOF", "127.0.0.1", "PORT"), "is read-only"),
        (("SET", "KEY", "garbage"), "refused the request"),
        (("ACL", "SETUSER", "default", "-@scripting"), "denies this user"),
    ],
)
def test_no_error_of_the_servers_is_a_grant_or_a_denial(server, harm, cause, caplog):
    with Client(server.url) as client:
        client.check(ORDERS)
        words = {"KEY": server.admin.keys()[0], "PORT": free_port()}
        server.admin.execute_command(*[words.get(word, word) for word in harm])
        with pytest.raises(NoDecision, match=cause) as caught:
            client.check(ROOMY, ORDERS)
    assert not caught.value.may_have_charged and cause in caplog.text
    assert server.admin.dbsize() == 1


@pytest.mark.parametrize("settings", [["requirepass right"], ['rename-command AUTH ""']])
def test_a_wrong_password_is_named_and_not_shown(settings, caplog):
    password = "right" if "requirepass" in settings[0] else None
    with RedisServer(*settings, password=password) as server:
        with Client(server.url.replace("//", "//:s3cret@")) as client:
            with pytest.raises(NoDecision, match=r"another password|AUTH") as caught:
                client.check(ORDERS)
            shown = [client, caught.value, vars(client._session.settings), caplog.text]
        assert "s3cret" not in repr(shown)


def test_the_clients_clock_has_no_effect(redis_url, monkeypatch):
    with Client(redis_url) as client:
        client.check(ORDERS.cost(5))
    monkeypatch.setattr(time, "time", lambda: 4e9)
    with Client(redis_url, clock_ms=lambda: 4e12) as client:
        assert client.check(ORDERS).retry_after == pytest.approx(3600, abs=60)


def test_a_burst_from_many_threads_and_tasks_is_counted_exactly(redis_url):
    limit = Limit("burst", "700/hour")

    async def crowd():
        async with AsyncClient(redis_url) as client:
            return await asyncio.gather(*[client.check(limit) for _ in range(600)])

    with Client(redis_url) as client, ThreadPoolExecutor(20) as pool:
        on_a_loop = pool.submit(asyncio.run, crowd())
        decisions = [*pool.map(client.check, [limit] * 600), *on_a_loop.result()]
    assert sorted(each.limits[0].used for each in decisions if each) == list(range(1, 701))


def test_a_stalled_server_holds_up_no_loop_and_then_no_call(server):
    async def main():
        client, beats = AsyncClient(f"redis://{server.address}"), 0
        await client.warm_up()
        server.stall()
        call, started = asyncio.create_task(client.check(ORDERS)), time.monotonic()
        while not call.done():
            beats += 1
            await asyncio.sleep(0.01)
        assert beats > 5 and time.monotonic() - started < 5
        assert isinstance(call.exception(), TimedOut) and call.exception().may_have_charged

        failures = []
        for _ in range(50):
            with pytest.raises(NoDecision, match="did not answer") as caught:
                await client.check(ROOMY)
            failures.append(caught.value)
        assert sum(isinstance(each, TimedOut) for each in failures) <= 5  # the rest at once
        server.resume()
        while (await client.check_rate_limit([ROOMY]))[1] is None:
            await asyncio.sleep(0.01)
        assert (await client.peek(ORDERS)).limits[0].used <= 1
        await client.aclose()

    asyncio.run(main())


def test_a_call_that_times_out_leaves_its_reply_for_nobody(server):
    with Client(server.url) as client:
        client.warm_up()
        server.stall()
        for _ in range(2):  # one that has been sent, and one that waits behind it
            with pytest.raises(TimedOut):
                client.check(ORDERS.cost(9), timeout=0.05)
        server.resume()
        assert [client.check(ROOMY).limits[0].used for _ in range(3)] == [1, 2, 3]


def test_a_cancelled_call_leaves_its_reply_for_nobody_and_a_cancelled_spend_counts(server):
    async def main():
        async with AsyncClient(server.url) as client:
            await client.warm_up()
            server.stall()
            for call in (client.check(ORDERS.cost(9)), client.spend(ORDERS.cost(3))):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 0.05)
            server.resume()
            assert (await client.check(ORDERS)).limits[0].used == 4
            assert client.statistics().cancelled == 1

    asyncio.run(main())


def test_closing_ends_a_call_that_waits(server):
    client = Client(server.url)
    server.stall()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.check, ORDERS)
        wait_until(lambda: client.statistics().in_flight)
        time.sleep(0.05)
        client.close()
        assert isinstance(call.exception(timeout=20), ClientClosed)


def test_what_is_spent_in_an_outage_is_paid_after_it_or_logged(server, caplog):
    server.kill()
    with Client(server.url) as unlucky:
        unlucky.spend(ROOMY)
    assert "forgiven tokens that never reached Redis: 'roomy'" in caplog.text
    with Client(server.url) as client:
        assert not client.spend(ORDERS.cost(2)) and not client.spend(ORDERS)
        server.start()
        wait_until(lambda: is_answered(client) and used(client, ORDERS) == 3)


def test_waiters_outlast_an_outage(server):
    server.kill()
    with Client(server.url) as client, ThreadPoolExecutor(5) as pool:
        waiters = [pool.submit(client.acquire, ORDERS, on_no_decision="wait") for _ in range(5)]
        wait_until(lambda: client.statistics().failed)
        server.start()
        assert all(each.result(timeout=60) for each in waiters)


def test_acquire_sleeps_until_the_known_time_and_a_refund_wakes_it(redis_url):
    with Client(redis_url) as client, ThreadPoolExecutor() as pool:
        grant = client.check(ORDERS.cost(5))
        with pytest.raises(Denied):
            client.acquire(ORDERS, timeout=0.3)
        assert client.statistics().requests <= 3
        waiter = pool.submit(client.acquire, ORDERS)
        time.sleep(0.1)
        client.settle(grant, ORDERS.cost(4))
        assert waiter.result(timeout=20)


def test_acquire_notices_another_clients_refund(redis_url):
    tokens = Limit("tokens", "10000000/hour", unit=1000)
    with Client(redis_url) as client, Client(redis_url) as other, ThreadPoolExecutor() as pool:
        grant = other.check(tokens.cost(10_000_000))
        waiter = pool.submit(client.acquire, tokens)
        wait_until(lambda: client.statistics().denied)
        other.settle(grant, tokens.cost(0))
        assert waiter.result(timeout=30)


def test_each_loop_gets_a_new_connection_and_the_old_ones_end(server):
    client = AsyncClient(server.url)
    assert [bool(asyncio.run(client.check(ORDERS))) for _ in range(6)] == [True] * 5 + [False]
    client.close()
    wait_until(lambda: len(server.admin.client_list()) == 1)
    assert client.statistics().requests == 6


def fork_after_use(url):
    import os
    import warnings

    from ratelimitly import Limit
    from ratelimitly.blocking import Client

    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    client, limit = Client(url), Limit("orders", "1000/hour")
    client.check(limit)
    is_parent = os.fork()
    own = limit.per(os.getpid())
    assert [client.check(own).limits[0].used for _ in range(200)] == list(range(1, 201))
    if not is_parent:
        client.close()
        os._exit(0)
    print(os.wait()[1], client.check(limit).limits[0].used)


def test_a_forked_child_makes_its_own_connection(redis_url):
    assert run_forked(fork_after_use, redis_url) == "0 2\n"


def share_a_limit(name, url):
    from tests.adapters.conformance.runtimes import RUNTIMES

    runtime = RUNTIMES[name]()

    from ratelimitly import Guard, Limit

    async def main():
        limit, quick = Limit("orders", "3/hour"), Limit("quick", "1/50ms")
        async with runtime.new_client(url) as client:
            print(*[bool(await client.check(limit, Guard("db", 50))) for _ in range(4)])
            assert await client.acquire(quick) and await client.acquire(quick)
            assert await client.reset(limit) and await client.spend(limit)

    runtime.run(main())


@pytest.mark.parametrize("name", sorted(RUNTIMES.keys() - {"threads", "threads_no_poll", "qt"}))
def test_every_runtime_shares_a_limit(name, redis_url):
    printed = run_forked(share_a_limit, name, redis_url, kind=kind_for(name))
    assert printed == "True True True False\n"
