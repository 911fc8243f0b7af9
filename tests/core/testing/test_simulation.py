from dataclasses import replace
from math import sqrt

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_TIMEOUT,
    Complete,
    FixedSchedule,
    Guard,
    LatencyGuard,
    Limit,
    RequestPolicy,
    ResourceRequest,
    Send,
)
from ratelimitly_core.testing import (
    ClockSkew,
    Cluster,
    Corrupt,
    Crash,
    Delay,
    DnsChange,
    DnsFailure,
    Drop,
    Duplicate,
    FailSend,
    Partition,
    Reorder,
    Simulation,
    Stall,
    StepLimitExceeded,
    Timeline,
)

from .random_schedules import run_schedule, run_schedules

API = Limit("api", "1000/second")


def one_request(*faults, cluster=None, after_ms=0):
    with Simulation(cluster or Cluster(), faults) as simulation:
        call = simulation.add_client().submit(API, after_ms=after_ms)
    return simulation, call


def decider(simulation, call):
    return [each.server_id for each in simulation.replicas].index(call.result.server_id)


def test_a_timeline_reads_as_what_happened():
    simulation, _ = one_request(
        Drop("request", count=1), Delay("reply", by_ms=25), cluster=Cluster(1)
    )
    assert [line.strip() for line in str(simulation.timeline).splitlines()] == [
        "0.000 ms  fault      Drop(kind='request', count=1) begins",
        "0.000 ms  fault      Delay(kind='reply', by_ms=25) begins",
        "0.000 ms  client 0   asks #1: Limit('api', '1000/second')",
        "0.000 ms  client 0   looks up the servers: replica 0",
        "0.000 ms  client 0   sends #1 to replica 0: lost",
        "20.000 ms  client 0   sends #1 to replica 0",
        "21.000 ms  replica 0  grants #1; the reply is delayed by 25 ms",
        "47.000 ms  client 0   gets the reply of replica 0 to #1",
        "47.000 ms  client 0   ends #1: granted by replica 0",
    ]


@pytest.mark.parametrize(
    ("faults", "latency_ms", "replica", "charged"),
    [
        ([], 2, 0, [1, 1, 1]),
        ([Drop("request", count=1), Delay("reply", replica=0, by_ms=25)], 22, 1, [1, 1, 1]),
        ([Drop("request", replica=0, count=1)], 20, 1, [1, 1, 1]),  # by completion delivery
        ([Drop(skip=1, count=1)], 22, 0, [1, 1, 1]),
        ([Drop("report"), Drop(client=1), Drop(probability=0)], 2, 0, [1, 1, 1]),
        ([Delay("reply", replica=0, by_ms=18)], 20, 0, [1, 1, 1]),  # on the deadline, so in time
        ([Duplicate("request", gap_ms=59)], 2, 0, [1, 1, 1]),
        ([Duplicate("request", replica=2, gap_ms=60)], 2, 0, [1, 1, 2]),  # forgotten by then
        ([Corrupt("reply", replica=0)], 20, 1, [1, 1, 1]),
        ([Corrupt("request", replica=0)], 20, 1, [0, 1, 1]),
        ([Reorder("reply", max_ms=5)], 7, 0, [1, 1, 1]),
        ([Partition(replica=0)], 20, 1, [0, 1, 1]),
        ([Partition(for_ms=20)], 22, 0, [1, 1, 1]),
        ([Crash(replica=0), Crash(replica=1)], 20, 2, [0, 0, 1]),
        ([FailSend(replica=0)], 20, 1, [0, 1, 1]),
        ([DnsChange(replicas=[1, 2])], 2, 1, [0, 1, 1]),
        ([ClockSkew(by_ms=29_000)], 2, 0, [1, 1, 1]),
        ([Stall(after_ms=1, for_ms=200), Stall(after_ms=100, for_ms=400)], 500, 0, [1, 1, 1]),
    ],
    ids=str,
)
def test_faults_that_a_request_survives(faults, latency_ms, replica, charged):
    simulation, call = one_request(*faults)
    assert call.granted and call.may_have_charged
    assert (call.latency_ms, decider(simulation, call)) == (latency_ms, replica)
    assert simulation.charged(API) == charged
    assert simulation.charged(API.per("someone else")) == [0, 0, 0]


@pytest.mark.parametrize(
    ("fault", "status", "latency_ms", "charged"),
    [
        (Drop("reply"), RCLIENT_ERR_TIMEOUT, 60, 1),
        (Crash(), RCLIENT_ERR_TIMEOUT, 60, 0),
        (ClockSkew(by_ms=-31_000), RCLIENT_ERR_TIMEOUT, 60, 0),
        (FailSend(), RCLIENT_ERR_IO, 0, 0),
        (DnsFailure(), RCLIENT_ERR_DNS, 0, 0),
    ],
    ids=str,
)
def test_faults_that_leave_no_decision(fault, status, latency_ms, charged):
    simulation, call = one_request(fault)
    assert (call.status, call.latency_ms, call.granted) == (status, latency_ms, False)
    assert len(simulation.charges(2)) == charged


def test_reordering_swaps_neighbours():
    with Simulation(Cluster(1), [Reorder("request")]) as simulation:
        client = simulation.add_client()
        for n, label in enumerate("abcd"):
            client.submit(API, label=label, after_ms=n)
    assert [charge.label for charge in simulation.charges()] == [b"b", b"a", b"d", b"c"]


def test_a_restarted_replica_is_empty_and_the_youngest():
    once = Limit("once", "1/hour")
    crashes = [Crash(replica=0, after_ms=10, for_ms=20), Crash(replica=0, after_ms=20, for_ms=20)]
    with Simulation(Cluster(2, dns_ttl_ms=0), crashes) as simulation:
        simulation.add_client().submit(once)
        call = simulation.add_client().submit(once, after_ms=40)
    assert (call.granted, decider(simulation, call)) == (False, 1)
    assert simulation.charged(once) == [2, 1]
    assert [each.at_ms for each in simulation.timeline if "restarts" in each.text] == [40]


def test_inject_counts_from_now_and_heal_ends_faults_begun_or_not():
    simulation = Simulation(faults=[Drop(after_ms=5000)])
    client = simulation.add_client()
    simulation.run(1000)
    simulation.inject(Partition(after_ms=10), Delay(by_ms=1))
    before, during = client.submit(API), client.submit(API, after_ms=10)
    simulation.run(100)
    simulation.heal(Partition(after_ms=10))
    delayed = client.submit(API)
    simulation.run(100)
    simulation.heal()
    healed = client.submit(API, after_ms=9000)
    simulation.run()
    assert [call.latency_ms for call in (before, during, delayed, healed)] == [4, 60, 4, 2]
    assert (simulation.requests_sent, simulation.datagrams_sent) == (4, 15)


def test_a_script_can_report_cancel_and_close():
    database = Guard("database", 50, min_sample_threshold=1)
    with Simulation() as simulation:
        client = simulation.add_client(steering=True)
        simulation.replicas[0].keep_port = False
        sent = client.report(database.sample(80))
        guarded = client.submit(database, after_ms=5)
        raw = client.submit(ResourceRequest(bytes(16), 1, 1), LatencyGuard(bytes(16), 1, 1, 1, 1))
        never, abandoned = client.submit(API, after_ms=10), client.submit(API)
        client.cancel(never)
        client.cancel(abandoned, after_ms=1)
        closed = client.close(after_ms=6)
    assert (client.index, sent.status, closed.latency_ms, raw.granted) == (0, 0, 1, True)
    assert guarded.result.guards[0].current_latency_ms == 80
    assert never.status is abandoned.status is None
    assert simulation.charged(API) == [1, 1, 1]
    assert client.engine.statistics().port_changes == 1


def test_a_driver_loop_of_ones_own():
    simulation = Simulation(faults=[Drop("request", count=1), Stall(after_ms=21, for_ms=9)])
    host = simulation.add_host()
    engine = host.make_engine(max_tick_delay_ms=0)
    engine.set_endpoints(host.resolve(), now_ms=host.now_ms)
    engine.submit([API], now_ms=host.now_ms)
    outcomes = []
    while engine.deadline_ms is not None:
        host.wait(engine.deadline_ms)
        while (data := host.receive()) is not None:
            engine.receive_datagram(data, now_ms=host.now_ms)
        engine.tick(now_ms=host.now_ms)
        for event in engine.events(now_ms=host.now_ms):
            if isinstance(event, Send):
                for endpoint in event.endpoints:
                    host.sendto(event.data, endpoint.address)
            elif isinstance(event, Complete):
                outcomes.append((host.now_ms, event.result.success))
    engine.assert_idle()
    assert outcomes == [(30, True)]


def test_a_host_may_send_junk_but_only_to_replicas():
    simulation = Simulation(faults=[Corrupt()])
    host = simulation.add_host()
    host.sendto(b"", host.resolve()[0].address)
    host.wait()
    assert host.receive() is None
    assert simulation.replicas[0].statistics().ignored["malformed"] == 1
    with pytest.raises(OSError, match="no simulated replica"):
        host.sendto(b"", ("127.0.0.1", 1))


def test_a_seed_replays_a_run_exactly():
    def record(seed):
        simulation, _ = run_schedule(seed)
        return list(simulation.timeline), simulation.charges()

    assert all(record(seed) == record(seed) for seed in range(5))
    lossy = Cluster(loss=0.5, jitter_ms=9)
    runs = [Simulation(lossy, seed=seed) for seed in (1, 2)]
    for simulation in runs:
        simulation.add_client().submit(API)
        simulation.run()
    assert list(runs[0].timeline) != list(runs[1].timeline)


def test_random_schedules_pass_and_reach_every_outcome():
    outcomes = run_schedules(range(300))
    assert len(outcomes) == 8 and min(outcomes.values()) > 5


@pytest.mark.parametrize(("replicas", "loss", "replays"), [(3, 0.6, 1), (1, 0.5, 3)])
def test_timeouts_agree_with_the_closed_form(replicas, loss, replays):
    requests = 1000
    with Simulation(Cluster(replicas, loss=loss), checked=False) as simulation:
        client = simulation.add_client(RequestPolicy(20, replays, FixedSchedule(1)))
        calls = [client.submit(API, after_ms=100 * n) for n in range(requests)]

    def agrees(count, chance):
        return abs(count / requests - chance) < 4 * sqrt(chance * (1 - chance) / requests)

    exchange = (1 - loss) ** 2
    timeouts = sum(call.status == RCLIENT_ERR_TIMEOUT for call in calls)
    assert agrees(timeouts, (1 - exchange) ** (replicas * (replays + 1)))
    assert agrees(sum(call.latency_ms == 2 for call in calls), exchange)
    assert not list(simulation.timeline)


def test_the_step_bound():
    simulation = Simulation(max_steps=5)
    simulation.add_client().submit(API)
    with pytest.raises(StepLimitExceeded, match="raise max_steps") as failure, simulation:
        simulation.run()
    [note] = failure.value.__notes__
    assert "asks #1" in note


def test_a_run_cannot_start_inside_a_run():
    simulation = Simulation()
    simulation.add_client(unix_ms=int).submit(API)
    simulation._scheduler.at(1, 0, simulation.run)
    with pytest.raises(RuntimeError, match="running already"):
        simulation.run()


def test_time_can_follow_an_outside_clock():
    simulation = Simulation()
    wakes = []
    simulation._scheduler.listeners.append(wakes.append)
    client = simulation.add_client()
    call = client.submit(API, after_ms=5)
    assert wakes == [simulation._scheduler.next_ms] == [5]
    simulation._scheduler.clock = lambda: 8
    assert (simulation.now_ms, call.granted) == (8, True)
    assert simulation._scheduler.next_ms == float("inf")


def test_a_timeline_keeps_its_newest_entries():
    timeline = Timeline()
    for n in range(10_002):
        timeline.add(n, "test", "step")
    assert next(iter(timeline)).at_ms == 2
    assert str(timeline).startswith("(2 earlier entries are left out)\n")


def test_reprs_are_short_and_hold_no_secret():
    simulation = Simulation(Cluster(2, rtt_ms=[1, 9]), [Crash(replica=1, for_ms=5)], seed=7)
    assert repr(simulation) == (
        "Simulation(Cluster(replicas=2, rtt_ms=(1, 9)), [Crash(replica=1, for_ms=5)], seed=7)"
    )
    key = replace(simulation.auth_info, secret=b"s3cret!!" * 4)
    assert "key_id=1" in repr(Simulation(auth_info=key))
    assert "s3cret" not in repr(Simulation(auth_info=key))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Simulation(3), "must be a Cluster"),
        (lambda: Simulation(faults=[Drop]), "faults must be like"),
        (lambda: Simulation(faults=[Crash(replica=3)]), "replica must be from 0 to 2"),
        (lambda: Simulation(faults=[DnsChange(replicas=[0, 3])]), "replica must be from 0 to 2"),
        (lambda: Simulation().run(-1), "for_ms must be 0 or more"),
        (lambda: Cluster(0), "replicas must be from 1"),
        (lambda: Cluster(rtt_ms=[1]), "one for each of 3"),
        (lambda: Cluster(loss=10), "loss must be from 0 to 1"),
        (lambda: Drop("replies"), "kind must be"),
        (lambda: Drop(count=-1), "count must be from 0"),
        (lambda: Delay(by_ms=float("inf")), "by_ms must be finite"),
        (lambda: FailSend("reply"), "use Drop"),
        (lambda: Stall(), "finite for_ms"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
