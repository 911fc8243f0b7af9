"""Runs random fault schedules through the checked simulator.

    python -m tests.core.testing.random_schedules --count 100000

Each schedule is a function of its seed alone. Hypothesis would spend ten times as long drawing one
as the simulator spends running it.
"""

import argparse
from collections import Counter
from dataclasses import replace
from math import inf
from random import Random
from time import process_time

from ratelimitly_core import (
    ExponentialSchedule,
    FixedSchedule,
    Guard,
    Limit,
    LinearSchedule,
    RequestPolicy,
    testing,
)
from ratelimitly_core.errors import ERROR_FOR_STATUS

from .audit import audit

AES_KEY = testing.Simulation().auth_info
KEYS = [AES_KEY, replace(AES_KEY, auth_type="cookie")]
GUARD = Guard("database", 50, min_sample_threshold=1)
ITEMS = [Limit("wide", "1000/second"), Limit("narrow", "2/50ms"), Limit("once", "1/minute"), GUARD]
SCHEDULES = [FixedSchedule(1), LinearSchedule(1, 1, 3), ExponentialSchedule(1, 2, 4)]


def moment(random, latest_ms=150):
    # Half are on a coarse grid, so that things coincide with each other and with deadlines.
    return random.choice([random.randrange(0, latest_ms, 10), random.uniform(0, latest_ms)])


def random_fault(random, replicas, clients):
    pick = random.choice
    when = {"after_ms": pick([0, moment(random)]), "for_ms": pick([inf, 10 + moment(random)])}
    client = {"client": pick([None, *range(clients)]), **when}
    path = {"replica": pick([None, *range(replicas)]), **client}
    some = {"count": pick([None, 1, 2]), "probability": pick([1, 0.5]), **path}
    kind = pick([None, "request", "reply"])
    listed = random.sample(range(replicas), random.randint(0, replicas))
    return pick(
        [
            lambda: testing.Drop(kind, **some),
            lambda: testing.Delay(kind, by_ms=moment(random, 70), jitter_ms=pick([0, 20]), **some),
            lambda: testing.Duplicate(kind, gap_ms=moment(random), **some),
            lambda: testing.Reorder(kind, **some),
            lambda: testing.Corrupt(kind, **some),
            lambda: testing.FailSend(**some),
            lambda: testing.Partition(**path),
            lambda: testing.Crash(replica=path["replica"], **when),
            lambda: testing.DnsFailure(**client),
            lambda: testing.DnsChange(replicas=listed, **client),
            lambda: testing.ClockSkew(by_ms=pick([-60_000, 1000, 60_000]), **client),
            lambda: testing.Stall(**{**client, "for_ms": 10 + moment(random)}),
        ]
    )()


def script(client, random):
    pick = random.choice
    requests = []
    for _ in range(random.randint(1, 5)):
        after_ms = pick([0, moment(random)])
        call = client.submit(
            *random.sample(ITEMS, random.randint(1, 2)),
            timeout_ms=pick([None, None, None, 10 + moment(random, 60)]),
            after_ms=after_ms,
        )
        requests.append(call)
        if random.random() < 0.1:
            client.cancel(call, after_ms=after_ms + moment(random, 30))
    if random.random() < 0.2:
        client.report(GUARD.sample(pick([10, 90])), after_ms=moment(random))
    if random.random() < 0.1:
        client.close(after_ms=moment(random))
    return requests


def run_schedule(seed):
    """Returns the simulation and its requests, or raises if a rule was broken."""
    random = Random(seed)
    pick = random.choice
    replicas, clients = random.randint(1, 4), pick([1, 1, 2])
    cluster = testing.Cluster(
        replicas,
        rtt_ms=[pick([0, 2, 10, 20, 35]) for _ in range(replicas)],
        jitter_ms=pick([0, 0, 15]),
        loss=pick([0, 0, 0.3]),
        dns_ms=pick([0, 10]),
        dns_ttl_ms=pick([20, 30_000]),
    )
    faults = [random_fault(random, replicas, clients) for _ in range(random.randint(1, 5))]
    requests, ttls_ms = [], []
    with testing.Simulation(cluster, faults, seed=seed, auth_info=pick(KEYS)) as simulation:
        for _ in range(clients):
            policy = RequestPolicy(
                pick([10, 20]), pick(range(4)), pick(SCHEDULES), pick(range(3)), pick([True, False])
            )
            client = simulation.add_client(
                policy,
                max_in_flight=pick([1, 2, 1024]),
                max_queued=pick([1, 1000]),
                max_queue_ms=pick([30, 5000]),
                report_delay_ms=pick([0, 10]),
            )
            requests += script(client, random)
            ttls_ms.append(policy.calculate_horizon_ms())
    audit(simulation, min(ttls_ms))
    return simulation, requests


def outcome(call):
    if call.result is not None:
        return "granted" if call.granted else "denied"
    return "cancelled" if call.status is None else ERROR_FOR_STATUS[call.status].__name__


def run_schedules(seeds):
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes.update(map(outcome, run_schedule(seed)[1]))
        except Exception as error:
            error.add_note(f"Replay it with --first {seed} --count 1")
            raise
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    started = process_time()
    outcomes = run_schedules(range(arguments.first, arguments.first + arguments.count))
    seconds = process_time() - started
    print(f"{arguments.count:,} schedules passed in {seconds:.0f} s of CPU")
    print(f"{outcomes.total():,} requests, {1000 * seconds / outcomes.total():.2f} ms of CPU each")
    for name, count in outcomes.most_common():
        print(f"{count:>9,} {name}")


if __name__ == "__main__":
    main()
