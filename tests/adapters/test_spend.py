"""`spend`, mostly in virtual time. The conformance suite runs it on every runtime."""

import asyncio
import threading
import time

import pytest
import trio

import ratelimitly.asyncio
import ratelimitly.blocking
from ratelimitly import Denied, Limit, NoDecision, default_request_policy
from ratelimitly._stores.service.driver import Driver
from ratelimitly.flow import FlowControlledClient
from ratelimitly.local import LocalCluster
from ratelimitly.testing.trio import SimulatedClient as SimulatedTrioClient
from ratelimitly_core.flow import CircuitBreakerRateLimitingStrategy
from ratelimitly_core.testing import FailSend, Partition
from tests.adapters.virtual import in_virtual_time, simulation, sync_client, trio_client

TOKENS = Limit("tokens", "100,000/minute", unit=100)
QUICK = Limit("quick", "10/300ms")


def charged(client):
    return client.simulation.charged(TOKENS)[0] * TOKENS.unit


def test_what_fits_is_charged_before_spend_returns():
    with sync_client() as client:
        assert client.spend(TOKENS.cost(70_000)) is True
        assert client.simulation.requests_sent == 1
        assert client.spend(TOKENS.cost(70_000)) is False
        assert charged(client) == 100_000


def test_a_debt_is_paid_once_and_with_few_requests():
    with sync_client() as client:
        client.spend(TOKENS.cost(140_000))
        client.sleep(67)
        assert charged(client) == 140_000
        client.sleep(600)
        assert charged(client) == 140_000
        assert client.simulation.requests_sent <= 15


def test_acquire_is_denied_or_waits_until_the_debt_is_paid():
    with sync_client() as client:
        client.spend(TOKENS.cost(200_000))
        with pytest.raises(Denied):
            client.acquire(TOKENS, timeout=70)
        client.acquire(TOKENS)
        assert 120 <= client.monotonic() <= 133
        assert charged(client) == 200_100


def test_what_could_not_be_sent_is_paid_after_the_outage_and_does_not_hide_it():
    with sync_client(FailSend()) as client:
        assert client.spend(TOKENS.cost(500)) is False
        with pytest.raises(NoDecision):
            client.acquire(TOKENS)
        assert client.monotonic() < 1
        client.simulation.heal()
        client.sleep(1)
        assert charged(client) == 500


def test_what_a_wrapper_holds_back_is_owed():
    breaker = CircuitBreakerRateLimitingStrategy(1, timeout_ms=60_000, half_open_max_requests=1)
    inner = sync_client(Partition())
    with FlowControlledClient(inner, breaker) as client:
        with pytest.raises(NoDecision):
            client.check(QUICK)
        inner.simulation.heal()
        assert client.spend(TOKENS.cost(500)) is False
        inner.sleep(1)
        assert charged(inner) == 500


def test_forgiven_tokens_are_logged_without_the_users_part():
    with sync_client() as client:
        client.spend(TOKENS.per("secret").cost(1_000_000))
        client.sleep(0.01)
        timeline = str(client.simulation.timeline)
        assert "spend() has forgiven tokens of the limit" in timeline
        assert "secret" not in timeline
        client.sleep(600)
        assert client.simulation.charged(TOKENS.per("secret")) == [3000]


def test_an_interrupt_in_a_payment_leaves_no_line_stuck(monkeypatch):
    def interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with sync_client() as client:
        client.spend(TOKENS.cost(250_000))
        monkeypatch.setattr(Driver, "begin", interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.sleep(1)
        client.acquire(TOKENS, timeout=130)
        assert charged(client) == 250_100


def test_a_policy_that_no_longer_fits_is_logged_and_the_debt_is_kept():
    with sync_client() as client:
        client.spend(TOKENS.cost(100_500))
        client.policy = default_request_policy(unit_ms=5000)
        client.sleep(1)
        assert "a debt can't be paid" in str(client.simulation.timeline)
        client.policy = default_request_policy()
        client.sleep(70)
        assert charged(client) == 100_500


@in_virtual_time
async def test_a_task_that_is_cancelled_already_still_owes():
    async with trio_client() as client:
        with trio.CancelScope() as scope:
            scope.cancel()
            await client.spend(TOKENS.cost(500))
        assert scope.cancelled_caught
        await trio.sleep(1)
        assert charged(client) == 500


@in_virtual_time
async def test_a_fleet_that_underestimates_uses_its_budget_and_pays_for_all_of_it():
    shared, used = simulation(), []

    async def work(client, cost):
        while trio.current_time() < 600:
            await client.acquire(TOKENS.cost(4000))
            await trio.sleep(2)
            used.append((trio.current_time(), cost))
            await client.spend(TOKENS.cost(cost - 4000))

    async def process():
        async with SimulatedTrioClient(shared) as client:
            async with trio.open_nursery() as workers:
                workers.start_soon(work, client, 5000)
                workers.start_soon(work, client, 7000)
            await trio.sleep(120)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(process)
    assert shared.charged(TOKENS)[0] * 100 == sum(cost for _, cost in used)
    assert 900_000 <= sum(cost for at, cost in used if at < 600) <= 1_000_000 + 6 * 7000


@pytest.fixture
def cluster():
    with LocalCluster(1, record_charges=True) as cluster:
        yield cluster


def client_of(module, cluster):
    policy = default_request_policy(unit_ms=600)
    return module.Client(cluster.auth_key, policy=policy, resolver=lambda _: cluster.endpoints)


def costs(cluster):
    return [charge.resources[0].tokens_requested for charge in cluster.replicas[0].charges]


def test_a_debt_moves_with_its_client_to_the_next_event_loop(cluster):
    client = client_of(ratelimitly.asyncio, cluster)
    limit = Limit("slow", "10/s")

    async def spend_and_settle():
        await client.spend(limit.cost(14))
        while not client.statistics().denied:
            await asyncio.sleep(0.001)

    asyncio.run(spend_and_settle())
    asyncio.run(client.acquire(limit))
    client.close()
    assert costs(cluster) == [10, 4, 1]


def test_the_blocking_client_keeps_its_thread_for_a_debt_that_takes_long(cluster, monkeypatch):
    monkeypatch.setattr("ratelimitly._stores.service.background._LINGER_MS", 10)
    with client_of(ratelimitly.blocking, cluster) as client:
        client.spend(Limit("slow", "1/hour").cost(2))
        time.sleep(0.3)  # longer than the thread stays without work
        assert "ratelimitly-queue" in [thread.name for thread in threading.enumerate()]


def test_without_a_thread_a_debt_is_forgiven_and_holds_nobody(cluster, monkeypatch, caplog):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("ratelimitly._stores.service.background.start_thread", refuse)
    with client_of(ratelimitly.blocking, cluster) as client:
        assert client.spend(QUICK.cost(14)) is False
        client.acquire(QUICK)
    assert costs(cluster) == [10, 1]
    assert "has forgiven unpaid tokens, as no thread could start to pay: 4 of" in caplog.text
