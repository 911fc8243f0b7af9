import asyncio
import gc
import socket
import subprocess
import sys
import weakref
from contextlib import suppress

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import ratelimitly.asyncio
from ratelimitly import Limit, NoDecision, ResourceRequest, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.flow import FlowControlledClient
from ratelimitly.local import LocalCluster
from ratelimitly.metrics import OpenTelemetryFlowMetrics, instrument, uninstrument
from ratelimitly_core import flow
from ratelimitly_core.testing import Partition
from tests.adapters.virtual import sync_client

ONE = Limit("secret-name", "1/hour")


@pytest.fixture
def cluster():
    with LocalCluster(1) as cluster:
        yield cluster


def new_client(cluster, kind=Client, unit_ms=600, **options):
    options.setdefault("resolver", lambda _: cluster.endpoints)
    return kind(cluster.auth_key, policy=default_request_policy(unit_ms), **options)


class Collector:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def points(self, name):
        (resource,) = self.reader.get_metrics_data().resource_metrics
        metrics = [metric for scope in resource.scope_metrics for metric in scope.metrics]
        found = [metric for metric in metrics if metric.name == f"ratelimitly.{name}"]
        return [point for metric in found for point in metric.data.data_points]

    def values(self, name, by=None):
        return {each.attributes.get(by): each.value for each in self.points(name) if each.value}


@pytest.fixture
def collector():
    return Collector()


def test_decisions_and_their_latency(cluster, collector):
    cluster.replicas[0].delay(20)
    with new_client(cluster) as client:
        instrument(client, meter_provider=collector.provider, attributes={"service": "shop"})
        assert client.check(ONE.per("secret-user"), label="secret-label")
        assert not client.check(ONE.per("secret-user"))
        assert not client.check_rate_limit([ONE.per("secret-user")])[1].success
        with pytest.raises(TypeError):
            client.check(ONE, label=5)
    with suppress(NoDecision):
        client.check(ONE)
    assert collector.values("decisions", "outcome") == {"granted": 1, "denied": 2, "closed": 1}
    durations = {each.attributes["outcome"]: each for each in collector.points("decision.duration")}
    assert durations["denied"].count == 2
    assert 0.02 <= durations["denied"].min < 1.8
    assert durations["denied"].explicit_bounds[0] < 0.001
    assert collector.values("endpoints", "service") == {"shop": 1}
    assert "secret" not in collector.reader.get_metrics_data().to_json()


def test_an_async_clients_timeouts_replays_and_cancellations(cluster, collector):
    async def main():
        async with new_client(cluster, ratelimitly.asyncio.Client, unit_ms=200) as client:
            instrument(client, meter_provider=collector.provider)
            assert await client.check(ONE)
            cluster.replicas[0].mute()
            with pytest.raises(NoDecision):
                await client.check(ONE)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.check(ONE), 0.01)
            assert collector.values("replays") == {None: 1}

    asyncio.run(main())
    expected = {"granted": 1, "timed_out": 1, "cancelled": 1}
    assert collector.values("decisions", "outcome") == expected


def test_a_client_that_is_out_of_descriptors_is_counted(cluster, collector, monkeypatch):
    def fail():
        raise OSError(24, "Too many open files")

    monkeypatch.setattr("socket.socketpair", fail)
    with new_client(cluster) as client:
        instrument(client, meter_provider=collector.provider)
        with pytest.raises(NoDecision):
            client.check(ONE)
    assert collector.values("decisions", "outcome") == {"send_failed": 1}


def test_dropped_datagrams_by_reason(cluster, collector):
    def remember_socket(family, kind):
        sockets.append(socket.socket(family, kind))
        return sockets[-1]

    sockets = []
    with new_client(cluster, socket_factory=remember_socket) as client:
        instrument(client, meter_provider=collector.provider)
        client.check(ONE)
        sockets[0].sendto(b"junk", ("127.0.0.1", sockets[0].getsockname()[1]))
        client.check(ONE)
    assert collector.values("datagrams.dropped", "reason") == {"malformed": 1}
    assert collector.values("datagrams.received") == {None: 3}


def test_clients_add_up_and_totals_outlive_them(cluster, collector):
    clients = [new_client(cluster) for _ in range(3)]
    clients[0].check(ONE)  # before it is instrumented
    for number, name in enumerate("aab"):
        instrument(clients[number], meter_provider=collector.provider, attributes={"pool": name})
        clients[number].check(ONE)
    assert collector.values("datagrams.sent", "pool") == {"a": 2, "b": 1}
    clients[0].check(ONE)
    uninstrument(clients[0])
    clients[0].check(ONE)
    del clients[1]
    assert collector.values("datagrams.sent", "pool") == {"a": 3, "b": 1}
    assert collector.values("decisions", "pool") == {"a": 3, "b": 1}
    assert collector.values("endpoints", "pool") == {"b": 1}


def test_it_leaves_no_trace_and_keeps_no_client_alive(cluster, collector):
    client = new_client(cluster)
    before = dict(vars(client))
    instrument(client, meter_provider=collector.provider)
    with pytest.raises(ValueError, match="already"):
        instrument(client)
    uninstrument(client)
    uninstrument(client)
    assert vars(client) == before
    instrument(client, meter_provider=collector.provider)
    reference = weakref.ref(client)
    gc.disable()
    try:
        del client
        assert reference() is None
    finally:
        gc.enable()
    with pytest.raises(TypeError, match="this library's clients"):
        instrument(object())


def test_a_flow_wrapper_and_its_strategy(cluster, collector):
    metrics = OpenTelemetryFlowMetrics(meter_provider=collector.provider, attributes={"to": "db"})
    breaker = flow.CircuitBreakerRateLimitingStrategy(1, 60_000, 1)
    strategy = flow.MetricsEnabledRateLimitingStrategy(breaker, metrics)
    with FlowControlledClient(new_client(cluster, resolver=lambda _: []), strategy) as client:
        instrument(client, meter_provider=collector.provider)
        for _ in range(2):
            with pytest.raises(NoDecision):
                client.check(ONE)
    (gauge,) = collector.points("flow.current_batch_size")
    assert (gauge.attributes["to"], gauge.value) == ("db", 0)  # the breaker is open
    assert collector.values("decisions", "outcome") == {"no_servers": 1, "held_back": 1}
    assert collector.values("flow.requests_allowed", "to") == {"db": 1}
    assert collector.values("flow.requests_blocked", "to") == {"db": 1}
    assert [point.count for point in collector.points("flow.request_latency")] == [1]


GLOBAL_PROVIDER = """
from opentelemetry.metrics import set_meter_provider
from tests.adapters.test_metrics import *

with LocalCluster(1) as cluster:
    early, late, collector = new_client(cluster), new_client(cluster), Collector()
    instrument(early)
    set_meter_provider(collector.provider)
    instrument(late)
    early.check(ONE), late.check(ONE)
    print(collector.values("datagrams.sent"), len(collector.values("decisions", "outcome")))
"""


def test_the_global_provider_may_be_set_between_two_clients(pytestconfig):
    command = [sys.executable, "-c", GLOBAL_PROVIDER]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{None: 2} 2\n", "")


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['opentelemetry'] = None; import ratelimitly.metrics"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "install ratelimitly-core[metrics]" in done.stderr


def by_limit(collector):
    points = collector.points("limit.decisions")
    return {(each.attributes["limit"], each.attributes["outcome"]): each.value for each in points}


def test_by_limit_counts_names_and_never_users(collector):
    plan = [limit.per("secret-user") for limit in Limit.many("plan", "9/hour; 99/day")]
    login = Limit("login:", "1/hour").with_suffix("secret-user")
    with sync_client() as client:
        instrument(client, meter_provider=collector.provider, attributes={"a": 1}, by_limit=True)
        for _ in range(3):
            client.check(*plan, login)
        client.check_rate_limit([ResourceRequest(bytes(16), 1000, 5)])
        client.simulation.inject(Partition())
        with pytest.raises(NoDecision):
            client.check(login)
        assert by_limit(collector) == {
            ("plan", "granted"): 1,
            ("plan", "denied_by_other"): 2,
            ("login:", "granted"): 1,
            ("login:", "denied"): 2,
            ("login:", "timed_out"): 1,
        }
        assert {each.attributes["a"] for each in collector.points("limit.decisions")} == {1}
        assert "secret" not in collector.reader.get_metrics_data().to_json()


def test_limits_names_are_bounded(collector):
    with sync_client() as client:
        instrument(client, meter_provider=collector.provider, by_limit=True)
        for number in [*range(300), 0]:
            client.check(Limit(f"{number:<300}", "5/s"))
        counts = by_limit(collector)
    assert len(counts) == 257
    assert (counts["(other)", "granted"], counts[f"{0:<200}", "granted"]) == (44, 2)


def test_peek_and_spend_are_neither_grants_nor_denials(collector):
    with sync_client() as client:
        instrument(client, meter_provider=collector.provider)
        client.peek(ONE)
        client.spend(ONE)
        client.spend(ONE)
        assert collector.values("decisions", by="outcome") == {"peek": 1, "spend": 2}
        assert by_limit(collector) == {}
