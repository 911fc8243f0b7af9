"""Clients in virtual time, for the tests of what is built on top of `check`."""

import functools

import trio
from trio.testing import MockClock

from ratelimitly.testing import SimulatedClient
from ratelimitly.testing.trio import SimulatedClient as SimulatedTrioClient
from ratelimitly_core.testing import Cluster, Simulation


def simulation(*faults, replicas=1, rtt_ms=2, seed=0):
    return Simulation(Cluster(replicas, rtt_ms=rtt_ms), faults, seed=seed)


def sync_client(*faults, **options):
    return SimulatedClient(simulation(*faults), **options)


def trio_client(*faults, **cluster):
    return SimulatedTrioClient(simulation(*faults, **cluster))


def in_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        trio.run(functools.partial(test, **arguments), clock=MockClock(autojump_threshold=0))

    return run
