import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given

from ratelimitly import (
    ClientClosed,
    Denied,
    Guard,
    Limit,
    NoDecision,
    NoServers,
    SendFailed,
    TimedOut,
    default_request_policy,
)
from ratelimitly.testing import SimulatedClient
from ratelimitly_core.testing import (
    Cluster,
    Crash,
    DnsFailure,
    Drop,
    FailSend,
    Partition,
    Simulation,
    Stall,
    StepLimitExceeded,
    strategies,
)
from tests.core.generated import fewer_examples

API = Limit("api", "2/second")


def test_it_decides_and_keeps_a_ledger():
    with SimulatedClient() as client:
        assert [bool(client.check(API)) for _ in range(3)] == [True, True, False]
        assert client.monotonic() == pytest.approx(0.006)
        client.sleep(1)
        assert client.check(API.cost(2))
    assert client.simulation.charged(API) == [4, 4, 4]
    assert client.simulation.requests_sent == client.statistics().requests == 4


def test_acquire_waits_an_hour_in_virtual_time():
    hourly = Limit("report", "1/hour")
    with SimulatedClient() as client:
        client.acquire(hourly)
        with pytest.raises(Denied):
            client.acquire(hourly, timeout=60)
        assert client.monotonic() == pytest.approx(60, abs=0.01)
        assert client.acquire(hourly)
        assert 3600 < client.monotonic() < 4100


def test_the_jitter_of_acquire_comes_from_the_seed():
    def grant_times(seed):
        with SimulatedClient(Simulation(seed=seed)) as client:
            for _ in range(8):
                client.acquire(API)
        return [charge.at_ms for charge in client.simulation.charges()]

    assert grant_times(1) == grant_times(1) != grant_times(2)


def test_admit_reports_virtual_time():
    database = Guard("database", 50, min_sample_threshold=1)
    with SimulatedClient() as client:
        with client.admit(database):
            client.sleep(0.25)
        assert client.check(database).guards[0].latency_ms == 250


@pytest.mark.parametrize(
    ("fault", "error", "requests_sent"),
    [(Partition(), TimedOut, 1), (FailSend(), SendFailed, 0), (DnsFailure(), NoServers, 0)],
)
def test_an_outage_and_its_end(fault, error, requests_sent, caplog):
    caplog.set_level("INFO", "ratelimitly")
    with SimulatedClient() as client:
        client.simulation.inject(fault)
        with pytest.raises(error):
            client.check(API)
        assert client.simulation.requests_sent == requests_sent
        client.simulation.heal()
        client.sleep(0.1)
        assert client.check(API)
    logged = [each.text for each in client.simulation.timeline if each.text.startswith("logs")]
    assert logged == [f"logs: {message}" for message in caplog.messages]
    assert "no decision" in logged[-1] and len(logged[-1]) > 80
    assert {record.levelname for record in caplog.records} == {"INFO"}


@pytest.mark.parametrize("timeout", [None, 0.01])
def test_a_restart_costs_a_quiet_client_one_call(timeout):
    with SimulatedClient(Simulation(Cluster(1, dns_ms=5))) as client:
        old_id = client.check(API).server_id
        client.simulation.inject(Crash(for_ms=1000))
        client.sleep(2)
        with pytest.raises(TimedOut):
            client.check(API, timeout=timeout)
        client.sleep(2)
        assert client.check(API, timeout=timeout).server_id > old_id


def test_a_client_cut_off_from_the_oldest_replica_doubles_a_limit_in_every_window():
    simulation = Simulation(faults=[Partition(client=0, replica=0)])
    logins = Limit("logins", "3/minute")
    with SimulatedClient(simulation) as cut_off, SimulatedClient(simulation) as other:
        for _ in range(5):
            assert sum(each.check(logins).granted for each in [cut_off] * 5 + [other] * 5) == 6
            simulation.run(61_000)


def test_the_timeline_tells_users_apart_without_their_text():
    with SimulatedClient() as client:
        for limit in (API.per("alice"), API.per("bob"), API.with_suffix("eve"), API.per("alice")):
            client.check(limit)
    timeline = client.simulation.timeline
    alice, bob, eve, again = [each.text[9:] for each in timeline if each.text.startswith("asks")]
    assert alice == again == f"{API.per('')!r} in bucket {API.per('alice').bucket_id.hex()[:8]}"
    assert len({alice, bob, eve}) == 3 and "in bucket" in eve
    assert not any(name in str(timeline) for name in ("alice", "bob", "eve"))


def test_policy_and_options_reach_the_engine():
    simulation = Simulation(Cluster(dns_ms=100), [Drop()])
    with SimulatedClient(simulation, default_request_policy(100), dns_wait_ms=30) as client:
        with pytest.raises(NoServers):
            client.check(API)
        assert simulation.now_ms == 30
        client.sleep(0.07)
        with pytest.raises(TimedOut):
            client.check(API)
        assert simulation.now_ms == 400


def test_a_stall_holds_calls_and_sleeps_but_loses_no_reply():
    faults = [Stall(for_ms=100), Stall(after_ms=101, for_ms=399), Stall(after_ms=510, for_ms=90)]
    with SimulatedClient(Simulation(faults=faults)) as client:
        assert client.check(API)
        assert client.simulation.charges()[0].at_ms == 101
        assert client.monotonic() == 0.5
        client.sleep(0.02)
        assert client.monotonic() == 0.6


def test_clients_share_a_simulation():
    simulation = Simulation(faults=[Partition(client=2)], checked=False)
    first, second, third = (SimulatedClient(simulation) for _ in range(3))
    with first, second, third:
        assert first.check(API) and second.check(API) and not first.check(API)
        with pytest.raises(TimedOut):
            third.check(API)


def test_it_follows_steering_advice():
    with SimulatedClient() as client:
        client.simulation.replicas[0].keep_port = False
        for _ in range(3):
            assert client.check(API)
            client.sleep(1.5)
        assert client.statistics().port_changes == 3


@pytest.mark.parametrize("calls", [0, 1])
@pytest.mark.parametrize("close_early", [False, True])
def test_it_closes_used_or_not(calls, close_early):
    with SimulatedClient() as client:
        assert all(client.check(API) for _ in range(calls))
        if close_early:
            client.close()
    with pytest.raises(ClientClosed):
        client.check(API)


def test_a_failure_carries_the_timeline():
    with pytest.raises(AssertionError) as failure, SimulatedClient() as client:
        assert client.check(API.cost(3))
    assert "replica 0  denies #1" in failure.value.__notes__[0]
    with pytest.raises(ClientClosed):
        client.check(API)


def test_an_endless_retry_loop_hits_the_step_bound():
    client = SimulatedClient(Simulation(faults=[Drop()], max_steps=200))
    with pytest.raises(StepLimitExceeded), client:
        while True:
            with suppress(NoDecision):
                client.check(API)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SimulatedClient("rl-aes1"), "must be a Simulation"),
        (lambda: SimulatedClient(resolver=list), "resolver comes from the simulation"),
        (lambda: SimulatedClient().sleep(-1), "seconds must be 0 or more"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@fewer_examples(4)
@given(strategies.simulations(), strategies.policies(), strategies.requests())
def test_the_real_driver_keeps_the_rules_and_a_grant_was_charged(simulation, policy, request_):
    with SimulatedClient(simulation, policy) as client:
        for _ in range(5):
            with suppress(NoDecision, Denied), client.admit(*request_):
                assert any(map(simulation.charges, range(simulation.cluster.replicas)))
            client.sleep(0.03)


def test_it_imports_no_runtime_and_no_hypothesis():
    program = (
        "import sys, ratelimitly.testing;"
        "print({'trio', 'asyncio', 'gevent', 'hypothesis', 'pytest'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
