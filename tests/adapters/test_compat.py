"""The surface that programs written for the official client rely on, and construction."""

import dataclasses
import importlib
import inspect
import time
import traceback

import pytest

import ratelimitly
from ratelimitly.local import LocalCluster, new_auth_key
from tests.support.official import official_python
from tests.support.programs import run_alone

KEY = new_auth_key()
RUNTIMES = ["blocking", "asyncio", "trio", "anyio", "gevent"]


def client_class(runtime):
    return importlib.import_module(f"ratelimitly.{runtime}").Client


def describe_surface():
    import dataclasses
    import importlib
    import inspect

    import ratelimitly

    statuses = ["OK", "IO", "TIMEOUT", "PROTOCOL", "AUTH", "DNS", "CONFIG", "NOMEM"]
    values = "ResourceRequest LatencyGuard ServiceLatencyReport GuardResult ResourceResult"
    modules = {
        "auth": "parse_auth_key AuthKeyInfo",
        "policy": "RequestPolicy FixedSchedule LinearSchedule ExponentialSchedule "
        "default_request_policy",
        "types": f"{values} RateLimitResult RCLIENT_OK RCLIENT_ERR_"
        + " RCLIENT_ERR_".join(statuses[1:]),
        "protocol": "r_client_derive_bucket_id r_client_derive_latency_tracker_id",
        "discovery": "ServerEndpoint discover_server_endpoints server_id_from_target",
    }
    for module, names in modules.items():
        for name in names.split():
            value = getattr(importlib.import_module(f"ratelimitly.{module}"), name)
            assert module == "discovery" or getattr(ratelimitly, name) is value
            print(name, list(inspect.signature(value).parameters) if callable(value) else value)
            if dataclasses.is_dataclass(value):
                print(value.__dataclass_params__.frozen)
    assert issubclass(ratelimitly.policy.FixedSchedule, ratelimitly.Schedule)
    for name in ("RateLimitlyClient", "AsyncRateLimitlyClient"):
        kind = getattr(ratelimitly.client, name)
        assert getattr(ratelimitly, name) is kind
        for method in (kind.check_rate_limit, kind.report_latency, kind.close):
            print(list(inspect.signature(method).parameters), inspect.iscoroutinefunction(method))


def use_as_the_official_client(servers, name):
    import asyncio
    import logging
    import os
    import socket
    import time

    import ratelimitly as r
    from ratelimitly.discovery import ServerEndpoint

    logging.disable()
    used = set()
    key = os.environ["RATELIMITLY_AUTH_KEY"]
    options = {
        "resolver": lambda domain: (
            used.add(domain)
            or [
                ServerEndpoint(socket.AF_INET, ("127.0.0.1", port), id, "t") for port, id in servers
            ]
        ),
        "clock_ms": lambda: used.add("clock") or int(time.time() * 1000),
        "socket_factory": lambda family, kind: used.add("socket") or socket.socket(family, kind),
        "dns_refresh_interval_ms": 60_000,
    }
    policy = r.default_request_policy(unit_ms=600)
    order = r.ResourceRequest(r.r_client_derive_bucket_id(name, 60_000, 3), 60_000, 3, 2)
    tracker = r.r_client_derive_latency_tracker_id(name, 60_000, 10, 1)
    guard = r.LatencyGuard(tracker, 50, 60_000, 10, 1)

    def show(status, result):
        print(status, bool(result), result and (result.success, result.steering_feedback))
        if result:
            print([(each.tokens_deficit, each.actual_rate) for each in result.resources])
            print([(each.current_latency_ms, each.passed) for each in result.guards])
            print(result.server_id, type(result.guards), type(result.resources))

    client = r.RateLimitlyClient(key, "tenant.test", policy, **options)
    print(client.dns_srv, client.policy == policy, client.auth_info.auth_type)
    show(*client.check_rate_limit())
    show(*client.check_rate_limit([order], [guard], "label"))
    show(*client.check_rate_limit(resources=[order], metrics_label="label"))
    show(*client.check_rate_limit([order] * 50))
    show(*client.check_rate_limit([r.ResourceRequest(b"short", 1, 1, 1)]))
    print(client.report_latency([]))
    print(client.report_latency([r.ServiceLatencyReport(tracker, 80, 60_000, 10, 1)]))
    show(*client.check_rate_limit(guards=[guard]))
    client.close()
    show(*client.check_rate_limit([order]))

    async def main():
        async with r.AsyncRateLimitlyClient(auth_key=key, policy=policy, **options) as inner:
            show(*await inner.check_rate_limit([order]))
        show(*await outer.check_rate_limit([order]))

    outer = r.AsyncRateLimitlyClient(key, dns_srv="tenant.test", policy=policy, **options)
    asyncio.run(main())
    outer.close()
    print(sorted(used))


def test_names_fields_and_signatures_are_the_official_clients():
    assert run_alone(describe_surface) == run_alone(describe_surface, python=official_python())


def test_a_program_for_the_official_client_prints_the_same():
    with LocalCluster() as cluster:
        servers = [(each.address[1], each.server_id) for each in cluster.endpoints]
        ours = run_alone(use_as_the_official_client, servers, "ours", cluster=cluster)
        theirs = run_alone(
            use_as_the_official_client, servers, "theirs", cluster=cluster, python=official_python()
        )
    assert ours == theirs
    assert "[(80, False)]" in ours


def test_the_official_names_are_the_blocking_and_asyncio_clients():
    assert ratelimitly.RateLimitlyClient is client_class("blocking")
    assert ratelimitly.AsyncRateLimitlyClient is client_class("asyncio")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_client_has_the_same_arguments_and_methods(runtime):
    ours, blocking = client_class(runtime), client_class("blocking")
    is_sync = runtime in ("blocking", "gevent")
    assert (ratelimitly.SyncClient if is_sync else ratelimitly.AsyncClient) in ours.__mro__
    for name, method in inspect.getmembers(blocking, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            theirs = inspect.signature(getattr(ours, name))
            assert theirs.parameters == inspect.signature(method).parameters


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_the_key_comes_from_the_environment_or_the_error_says_so(runtime, monkeypatch):
    with pytest.raises(ValueError, match="RATELIMITLY_AUTH_KEY"):
        client_class(runtime)()
    monkeypatch.setenv("RATELIMITLY_AUTH_KEY", KEY)
    client = client_class(runtime)()
    assert client.auth_info == ratelimitly.parse_auth_key(KEY)
    assert client.dns_srv == client.auth_info.default_dns_srv
    assert client.policy == ratelimitly.default_request_policy()
    with pytest.raises(dataclasses.FrozenInstanceError):
        client.statistics().requests = 1


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("dns_srv", 5),
        ("dns_srv", KEY),
        ("policy", "fast"),
        ("resolver", []),
        ("dns_server", ("127.0.0.1", 53)),
        ("dns_server", KEY),
        ("dns_refresh_interval_ms", 0),
        ("dns_wait_ms", float("nan")),
        ("max_in_flight", 0),
        ("max_queued", -1),
        ("max_queue_ms", "1"),
        ("report_delay_ms", -1),
        ("steering", "no"),
        ("clock_ms", 5),
        ("socket_factory", 5),
    ],
    ids=lambda value: "key" if value is KEY else None,
)
def test_a_bad_option_is_named_at_construction(option, value):
    with pytest.raises((TypeError, ValueError), match=option) as caught:
        ratelimitly.RateLimitlyClient(KEY, **{option: value})
    assert KEY[-40:] not in str(caught.value)


def test_a_policy_longer_than_the_key_allows_is_refused_at_construction():
    with pytest.raises(ValueError, match="dedup_ttl_ms_max"):
        ratelimitly.RateLimitlyClient(KEY, policy=ratelimitly.default_request_policy(unit_ms=700))


def test_a_mistyped_key_is_in_no_frame_of_the_traceback():
    with pytest.raises(ValueError) as caught:
        ratelimitly.RateLimitlyClient(KEY + "q")
    report = traceback.TracebackException(
        caught.type, caught.value, caught.tb.tb_next, capture_locals=True
    )
    assert KEY[-40:] not in "".join(report.format())


def test_clock_ms_may_return_a_float():
    policy = ratelimitly.default_request_policy(unit_ms=600)
    with (
        LocalCluster(replicas=1) as cluster,
        ratelimitly.RateLimitlyClient(
            cluster.auth_key,
            policy=policy,
            dns_server=cluster.dns_server,
            clock_ms=lambda: time.time() * 1000,
        ) as client,
    ):
        assert client.check(ratelimitly.Limit("orders", "1/minute"))
