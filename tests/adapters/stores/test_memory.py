"""`Client("memory://")`: on every runtime, between threads, and across forks."""

import logging
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimitly import ClientClosed, Denied, Guard, InvalidKey, Limit, NoDecision
from ratelimitly._stores.memory import PROCESS
from ratelimitly.blocking import Client
from ratelimitly.local import memory
from ratelimitly.web import Judge
from ratelimitly_core.ledger import Ledger
from tests.adapters.web.helpers import environ_for
from tests.support.programs import kind_for, run_forked

HOURLY = Limit("orders", "5/hour")


@pytest.fixture
def client():
    memory.reset()
    with Client("memory://") as client:
        yield client


def used(client, limit):
    return client.check(limit.cost(0)).limits[0].used


def use_the_store(name):
    import logging
    import sys
    import threading

    from ratelimitly import ClientClosed, Guard, Limit
    from ratelimitly.local import memory
    from tests.adapters.conformance.runtimes import RUNTIMES

    harness, once, guard = RUNTIMES[name](), Limit("once", "1/hour"), Guard("db", 50)
    logged, opened, granted = [], [], []
    handler = logging.Handler()
    handler.emit = logged.append
    logging.getLogger("ratelimitly").addHandler(handler)

    def audit(event, arguments):
        if event.startswith(("socket.", "_thread.start")):
            opened.append(event)

    async def until_granted(count):
        for _ in range(2000):
            if len(granted) == count:
                return
            await harness.sleep(0.005)
        raise AssertionError(f"{granted} after 10 s, and not {count} grants")

    async def main():
        sys.addaudithook(audit)
        async with harness.new_client("memory://") as client:
            await client.warm_up()
            assert await client.acquire(once) and not await client.check(once)
            for _ in range(guard.min_sample_threshold):
                assert await client.report(guard, 80)
            assert not await client.check(guard)
            assert opened == []

            async def wait():
                granted.append(await client.acquire(once))

            harness.start(wait())
            harness.start(wait())
            await harness.sleep(0.05)
            memory.advance(1800)
            await harness.sleep(0.05)
            assert granted == []
            memory.advance(1800)
            await until_granted(1)
            threading.Thread(target=memory.reset).start()
            await until_granted(2)
            assert client.statistics().granted == 3
        try:
            await client.check(once)
        except ClientClosed:
            print(*[record.getMessage() for record in logged])

    harness.run(main())


@pytest.mark.parametrize(
    "name",
    "blocking asyncio trio anyio_asyncio anyio_trio gevent blocking_patched twisted".split(),  # noqa: SIM905
)
def test_every_runtime_decides_and_wakes_with_no_socket_or_thread(name):
    [line] = run_forked(use_the_store, name, kind=kind_for(name)).splitlines()
    assert line.count("this process only") == 1


@pytest.mark.parametrize("text", ["memory://", " MEMORY://\n", '\ufeff"memory://"'])
def test_the_variable_chooses_it_as_an_environment_file_leaves_it(text, client, monkeypatch):
    monkeypatch.setenv("RATELIMITLY_AUTH_KEY", text)
    client.check(HOURLY.cost(2))
    with Client(dns_server="127.0.0.1:9", report_delay_ms=50, clock_ms=lambda: 1) as other:
        assert used(other, HOURLY) == 2
        assert "memory://" in repr(other)


@pytest.mark.parametrize("text", ["memory", "memory:/", "memory://cache"])
def test_a_near_miss_says_what_to_type(text):
    with pytest.raises(InvalidKey, match="must be memory:// and nothing more"):
        Client(text)


def test_the_web_layers_waits_follow_advance_and_reset(client):
    judge = Judge(client=client, on_unavailable="deny", reset_headers="draft-8")

    def headers(cost):
        return judge.decide(environ_for(), [HOURLY.cost(cost)]).headers()

    def is_about(seconds, text):
        return seconds - 30 < int(text.rpartition("=")[2]) <= seconds + 1

    headers(4)
    memory.advance(3000)
    assert is_about(600, headers(1)["RateLimit"])
    assert is_about(600, headers(1)["Retry-After"])
    assert is_about(3600, headers(5)["Retry-After"])

    # Grants from before a reset would make the wait too short.
    memory.reset()
    memory.advance(3000)
    headers(5)
    assert is_about(3600, headers(1)["Retry-After"])


def test_it_is_never_a_fallback():
    with pytest.raises(InvalidKey, match="No API key"):
        Client()


def test_advance_returns_tokens_and_expires_samples(client):
    guard = Guard("db", 50, ttl_ms=10_000, min_sample_threshold=1)
    client.check(HOURLY.cost(5))
    client.report(guard, 80)
    assert not client.check(guard)
    memory.advance(3500)
    assert client.check(guard) and not client.check(HOURLY)
    memory.advance(100)
    assert client.check(HOURLY.cost(5))


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), 10**400, "60"])
def test_a_bad_advance_changes_nothing(client, seconds):
    client.check(HOURLY)
    with pytest.raises((TypeError, ValueError), match="seconds"):
        memory.advance(seconds)
    assert used(client, HOURLY) == 1


def test_a_wait_ends_by_itself_by_its_timeout_or_by_closing(client):
    quick = Limit("quick", "1/50ms")
    assert client.acquire(quick) and client.acquire(quick, timeout=10)
    client.check(HOURLY.cost(5))
    with pytest.raises(Denied):
        client.acquire(HOURLY, timeout=0.02)
    threading.Timer(0.05, client.close).start()
    with pytest.raises(ClientClosed):
        client.acquire(HOURLY)


def test_refused_arguments_leave_it_working(client, caplog):
    with pytest.raises(ValueError):
        client.check(*[HOURLY.per(number) for number in range(99)])
    with caplog.at_level(logging.WARNING):
        assert client.check_rate_limit(["nonsense"])[0] != 0
    assert "RCLIENT_ERR_PROTOCOL" in caplog.text
    assert client.check(HOURLY) and client.check()


def test_threads_get_exactly_the_limit(client):
    limit, interval = Limit("shared", "1000/hour"), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            granted = sum(pool.map(lambda _: bool(client.check(limit)), range(2000)))
    finally:
        sys.setswitchinterval(interval)
    assert granted == 1000
    assert client.statistics().denied == 1000


def test_memory_stays_level_as_buckets_come_and_go(client):
    def round_of_users(first):
        for number in range(first, first + 300):
            client.check(HOURLY.per(number))
        memory.advance(3600)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        sizes = [round_of_users(300 * number) for number in range(6)]
    finally:
        tracemalloc.stop()
    assert sizes[-1] < 1.5 * sizes[1]


def fork_and_count():
    import logging
    import os
    import warnings

    from ratelimitly import Limit
    from ratelimitly.blocking import Client

    logging.disable()
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside the watchdog
    client, orders = Client("memory://"), Limit("orders", "5/hour")
    client.check(orders.cost(3))
    if not os.fork():
        print(client.check(orders).limits[0].used, client.statistics().requests, flush=True)
        os._exit(0)
    os.wait()
    print(client.check(orders).limits[0].used, client.statistics().requests)


def test_a_forked_child_has_a_copy_of_the_counts():
    assert run_forked(fork_and_count).splitlines() == ["4 1", "4 2"]


def test_an_asyncio_client_keeps_its_counters_from_loop_to_loop(client):
    import asyncio

    from ratelimitly.asyncio import Client

    moving = Client("memory://")
    assert [bool(asyncio.run(moving.check(HOURLY.cost(2)))) for _ in range(3)] == [1, 1, 0]
    assert moving.statistics().requests == 3


def test_a_trio_client_must_still_be_started():
    import trio

    from ratelimitly.trio import Client

    with pytest.raises(RuntimeError, match="has not been started"):
        trio.run(Client("memory://").check, HOURLY)


def test_a_debt_is_paid_with_no_thread_and_dropped_by_a_reset(client):
    threads = threading.active_count()
    assert not client.spend(HOURLY.cost(8))
    memory.advance(3600)
    assert used(client, HOURLY) == 3
    assert not client.spend(HOURLY.cost(4))
    memory.reset()
    assert client.acquire(HOURLY.cost(5), timeout=0)

    quick, started = Limit("quick", "2/50ms"), time.monotonic()
    assert not client.spend(quick.cost(4))
    assert client.acquire(quick, timeout=10) and time.monotonic() - started >= 0.1
    assert threading.active_count() <= threads


def test_a_task_that_acquires_waits_behind_a_debt(client):
    import asyncio

    from ratelimitly.asyncio import Client

    async def main():
        quick, started = Limit("quick", "2/50ms"), time.monotonic()
        async with Client("memory://") as other:
            assert not await other.spend(quick.cost(4), HOURLY.cost(6))
            assert await other.acquire(quick, timeout=10) and time.monotonic() - started >= 0.1
            memory.advance(3600)
            assert (await other.acquire(HOURLY, timeout=10)).limits[0].used == 2

    asyncio.run(main())


def test_when_it_is_full_a_new_bucket_or_guard_gets_no_decision(client, monkeypatch, caplog):
    monkeypatch.setattr(PROCESS, "ledger", Ledger(3, 1, when_full="refuse"))
    assert client.check(Limit("brief", "1/minute"), HOURLY.per(1), HOURLY.per(2))
    with pytest.raises(NoDecision, match="memory:// is full"):
        client.check(HOURLY.per(3))
    assert "memory:// is full" in caplog.text
    assert client.check(HOURLY.per(1)) and not client.check(HOURLY.per(1).cost(5))
    memory.advance(61)
    assert client.check(HOURLY.per(3))
    assert client.report(Guard("first", 50), 1) and not client.report(Guard("second", 50), 99)
    with pytest.raises(NoDecision, match="memory:// is full"):
        client.check(Guard("second", 50))


def test_a_refund_wakes_a_waiter(client):
    grant = client.check(HOURLY.cost(5))
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(client.acquire, HOURLY, timeout=50)
        time.sleep(0.1)
        client.settle(grant, HOURLY.cost(4))
        assert waiter.result(timeout=20)


def fork_beside_busy_threads():
    import logging
    import os
    import signal
    import threading
    import warnings

    from ratelimitly import Limit
    from ratelimitly.blocking import Client
    from ratelimitly.flow import Gate
    from ratelimitly.web import Judge
    from ratelimitly_core.flow import AIMDScalingStrategy, CongestionControlRateLimitingStrategy
    from tests.adapters.web.helpers import environ_for

    def work():
        with gate.slot(timeout=20):
            return judge.decide(environ_for(), [Limit("roomy", "100000000/minute")]).decision

    def keep_working():
        while True:
            work()

    logging.disable()
    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    client, twice = Client("memory://"), Limit("twice", "2/hour")
    judge = Judge(client=client, on_unavailable="local")
    gate = Gate(CongestionControlRateLimitingStrategy(1, 1, AIMDScalingStrategy(1)))
    client.check(twice.cost(2))
    for _ in range(2):
        threading.Thread(target=keep_working, daemon=True).start()
    for _ in range(60):
        if not (pid := os.fork()):
            signal.alarm(30)
            os._exit(0 if work() and not client.check(twice) else 1)
        assert os.waitpid(pid, 0)[1] == 0
    os._exit(0)


def test_no_forked_child_hangs_loses_a_slot_or_forgets_a_count():
    run_forked(fork_beside_busy_threads)
