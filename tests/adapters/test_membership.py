"""A client's servers through faults in DNS and restarts. No such fault may lift a limit."""

import time
from contextlib import suppress

import pytest

from ratelimitly import Limit, NoDecision, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.local import LocalCluster
from ratelimitly.testing import SimulatedClient
from ratelimitly_core.testing import Cluster, Crash, Simulation
from tests.adapters.runtimes.faults import settle

API = Limit("api", "1000000/minute")


@pytest.mark.parametrize("failure", ["servfail", "timeout"])
def test_a_lost_address_answer_does_not_lift_a_limit(failure):
    def refresh():
        ended = client.statistics().lookups + 1
        settle(lambda: client.warm_up() or client.statistics().lookups > ended)

    hourly = Limit("hourly", "10/hour")
    with (
        LocalCluster(dns_faults=True) as cluster,
        Client(
            cluster.auth_key,
            policy=default_request_policy(600),
            dns_server=cluster.dns_server,
            dns_refresh_interval_ms=20,
            dns_wait_ms=20_000,
        ) as client,
    ):
        client.warm_up()
        cluster.replicas[0].fail_dns(failure)
        refresh()
        granted = sum(client.check(hourly).granted for _ in range(15))
        cluster.replicas[0].fail_dns(None)
        if failure == "servfail":  # a query that was lost is waited for, for seconds
            refresh()
        granted += sum(client.check(hourly).granted for _ in range(15))
        totals = client.statistics()
    assert (granted, totals.endpoints) == (10, 3)
    assert totals.lookup_failures


@pytest.mark.parametrize("same_ports", [True, False])
def test_restarted_replicas_are_found_though_no_call_waits_out_the_horizon(same_ports):
    with LocalCluster(dns_ttl_s=300) as before, LocalCluster(auth_key=before.auth_key) as after:
        clusters = [before]
        options = {
            "policy": default_request_policy(600),
            "resolver": lambda _: clusters[-1].endpoints,
        }
        with Client(before.auth_key, **options) as client:
            assert client.check(API)
            for replica in before.replicas:
                replica.restart() if same_ports else replica.stop()
            clusters += [] if same_ports else [after]
            give_up, decision = time.monotonic() + 8, None
            while decision is None and time.monotonic() < give_up:
                with suppress(NoDecision):
                    decision = client.check(API, timeout=0.05)
            assert decision


def test_that_takes_about_a_second():
    simulation = Simulation(
        Cluster(3), [Crash(replica=each, after_ms=5000, for_ms=1) for each in range(3)]
    )
    with SimulatedClient(simulation) as client:
        client.check(API)
        client.sleep(5.01)
        while True:
            with suppress(NoDecision):
                client.check(API, timeout=0.05)
                break
            assert client.monotonic() < 6.2
