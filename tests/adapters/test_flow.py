import pytest
import trio

import ratelimitly.trio
from ratelimitly import RCLIENT_ERR_NOMEM, ClientClosed, Guard, HeldBack, Limit, TimedOut
from ratelimitly.flow import AsyncFlowControlledClient, FlowControlledClient
from ratelimitly.local import new_auth_key
from ratelimitly_core.flow import (
    AIMDScalingStrategy,
    CircuitBreakerRateLimitingStrategy,
    CongestionControlRateLimitingStrategy,
    MetricsEnabledRateLimitingStrategy,
    MultiTierRateLimitingStrategy,
    State,
)
from ratelimitly_core.testing import Partition
from tests.adapters.virtual import in_virtual_time, sync_client, trio_client
from tests.core.flow.helpers import RecordedMetrics

API = Limit("api", "1000/second")


def breaker():
    return CircuitBreakerRateLimitingStrategy(3, 1000, 1)


def one_at_a_time():
    return CongestionControlRateLimitingStrategy(1, 1, AIMDScalingStrategy(1))


def test_a_breaker_makes_an_outage_instant_and_recovers_by_itself():
    inner = sync_client(Partition(for_ms=500))
    with FlowControlledClient(inner, breaker()) as client:
        for _ in range(3):
            with pytest.raises(TimedOut):
                client.check(API)
        assert inner.monotonic() == pytest.approx(0.18)
        with pytest.raises(HeldBack) as caught:
            client.check(API)
        assert not caught.value.may_have_charged
        with pytest.raises(HeldBack):
            client.acquire(API)
        with pytest.raises(HeldBack), client.admit(API):
            pytest.fail("the work ran")
        assert client.check_rate_limit([API]) == (RCLIENT_ERR_NOMEM, None)
        assert client.check(), "nothing to ask needs no server"
        assert (inner.monotonic(), inner.simulation.requests_sent) == (pytest.approx(0.18), 3)
        inner.sleep(1.001)
        assert all(client.check(API) for _ in range(5))
    with pytest.raises(ClientClosed):
        inner.check(API)


def test_metrics_count_every_call_that_is_held_back():
    metrics = RecordedMetrics()
    measured = MetricsEnabledRateLimitingStrategy(breaker(), metrics)
    strategy = MultiTierRateLimitingStrategy(one_at_a_time(), measured)
    with FlowControlledClient(sync_client(Partition()), strategy) as client:
        for _ in range(10):
            client.check_rate_limit([API])
    assert metrics.counters == {"requests_allowed": 3, "requests_blocked": 7}


def test_denials_and_bad_arguments_are_not_failures():
    strategy = breaker()
    with FlowControlledClient(sync_client(), strategy) as client:
        for _ in range(10):
            assert not client.check(Limit("off", "0/second"))
            with pytest.raises(ValueError, match="fit"):
                client.check(API, label="x" * 2000)
        assert client.report(Guard("db", 5), 1)
        assert client.statistics().denied == 10
    assert strategy.state(100) is State.CLOSED


@in_virtual_time
async def test_a_cancelled_call_frees_its_slot():
    async with AsyncFlowControlledClient(trio_client(rtt_ms=10), one_at_a_time()) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.check, API)
            await trio.sleep(0.001)
            with pytest.raises(HeldBack), trio.testing.assert_checkpoints():
                await client.check(API)
            nursery.cancel_scope.cancel()
        assert await client.check(API)


@in_virtual_time
async def test_an_async_breaker_opens_on_silence():
    async with AsyncFlowControlledClient(trio_client(Partition()), breaker()) as client:
        statuses = [(await client.check_rate_limit([API]))[0] for _ in range(5)]
    assert statuses == [-2, -2, -2, -7, -7]


@in_virtual_time
async def test_serve_hands_the_wrapper_to_the_starter():
    client = AsyncFlowControlledClient(ratelimitly.trio.Client(new_auth_key()), breaker())
    async with trio.open_nursery() as nursery:
        assert await nursery.start(client.serve) is client
        await client.aclose()


def test_the_wrong_kind_of_argument_is_named():
    with pytest.raises(TypeError, match="use AsyncFlowControlledClient"):
        FlowControlledClient(trio_client(), breaker())
    with pytest.raises(TypeError, match="use FlowControlledClient"):
        AsyncFlowControlledClient(sync_client(), breaker())
    with pytest.raises(TypeError, match="strategy"):
        FlowControlledClient(sync_client(), AIMDScalingStrategy(1))


def test_a_listener_that_raises_is_logged_and_changes_nothing(caplog):
    def on_transition(old, new, at_ms):
        raise KeyError(new)

    faulty = CircuitBreakerRateLimitingStrategy(1, 1000, 1, on_transition=on_transition)
    inner = sync_client(Partition(for_ms=500))
    strategy = MultiTierRateLimitingStrategy(one_at_a_time(), faulty)
    with FlowControlledClient(inner, strategy) as client:
        with pytest.raises(TimedOut):
            client.check(API)
        inner.sleep(1.001)
        assert all(client.check(API) for _ in range(3))
    logged = [record.exc_info[1].args[0] for record in caplog.records if record.exc_info]
    assert logged == [State.OPEN, State.HALF_OPEN, State.CLOSED]


def test_leaving_the_wrapper_runs_the_inner_clients_exit():
    with (
        pytest.raises(KeyError) as caught,
        FlowControlledClient(sync_client(), breaker()) as client,
    ):
        client.check(API)
        raise KeyError
    assert caught.value.__notes__, "the simulated client adds its timeline as it exits"
