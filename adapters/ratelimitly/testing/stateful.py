"""A hypothesis state machine that runs an application's rules among faults and passing time."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import ClassVar

from ratelimitly_core.checks import require_int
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
    Fault,
    Partition,
    Reorder,
    Simulation,
    Stall,
)

from .._extras import needs_extra
from ._sync import SimulatedClient

with needs_extra("testing", "hypothesis"):
    from hypothesis import strategies as st
    from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

__all__ = ["SimulationMachine"]

_PAUSES_SECONDS = (0, 0.1, 1, 60, 3600, 86_400)
# Each fault ends, so that an application that waits an outage out doesn't wait for ever.
_LONG_MS = 60_000
# Under the default policy these span a few retries, one call, and one round of a call.
_SHORT_MS = (1000, 50, 10)


@cache
def _telling_faults(replicas: int, clients: int) -> tuple[Fault | None, ...]:
    """A short list, as most faults with all their fields drawn would never bite.

    One choice from it keeps a step small enough for hypothesis to delete. Hypothesis shrinks
    towards its start. Replica 0 decides while it is the oldest, so most faults aim at that one.
    """
    each_client = range(min(clients, 4)) if clients > 1 else [None]
    oldest_or_all = [0, None] if replicas > 1 else [None]
    # These two are repeated, as they break the most programs. A partition shows only if it meets
    # a bucket with room, and the right clients call in the right order.
    splits = [Partition(replica=0, client=client) for client in each_client]
    common = [*splits * (24 // len(splits)), *[Drop("reply")] * 8]
    others = [
        Partition(),
        *[Drop(kind, replica=0) for kind in ("request", "reply")],
        *[Delay(kind, by_ms=by_ms) for kind in ("request", "reply") for by_ms in (30, 100)],
        Delay("request", replica=0, by_ms=100),
        *[Duplicate(gap_ms=gap_ms) for gap_ms in (0, 100)],
        Reorder(),
        Corrupt("reply"),
        *[FailSend(replica=replica) for replica in oldest_or_all],
        *[Crash(replica=replica) for replica in [None, *range(min(replicas, 2))]],
        DnsFailure(),
        DnsChange(replicas=tuple(range(1, replicas)), client=0),
        *[ClockSkew(by_ms=by_ms, client=0) for by_ms in (1000, -60_000)],
    ]
    return (
        *[None] * 8,
        *[replace(fault, for_ms=_LONG_MS) for fault in [*common, *others]],
        *[Drop(kind, for_ms=for_ms) for kind in ("reply", "request") for for_ms in _SHORT_MS],
        Crash(for_ms=10),
        # These begin while the next call is in flight.
        *[Stall(after_ms=1, for_ms=for_ms) for for_ms in (1000, _LONG_MS)],
    )


_ALL_KINDS = tuple(dict.fromkeys(type(each) for each in _telling_faults(3, 1) if each))
_FAULTS = st.runner().flatmap(lambda machine: machine._faults)


class SimulationMachine(RuleBasedStateMachine):
    """A state machine with simulated clients. Subclass it, and add rules and invariants.

    Between your rules, hypothesis lets time pass and changes the fault. There is at most one fault
    at a time, and it ends within a minute. A failure carries a brief timeline as a note. If you
    override `__init__` or `teardown`, call the base class's too.

    Attributes:
        cluster: The servers to simulate. Set it on your class; the default has three replicas.
        client_count: How many clients share them. Set it on your class; the default is 1.
        fault_kinds: The classes of the faults to inject, such as `[Drop, Partition]`. Set it on
            your class; the default is all of them.
        simulation: This example's `Simulation`.
        clients: Its `SimulatedClient` objects. Faults name them by their index here.
        client: The first of them.
    """

    cluster: ClassVar[Cluster] = Cluster()
    client_count: ClassVar[int] = 1
    fault_kinds: ClassVar[Sequence[type[Fault]]] = _ALL_KINDS

    def __init__(self) -> None:
        super().__init__()
        kinds = self.fault_kinds
        if not (isinstance(kinds, Sequence) and all(kind in _ALL_KINDS for kind in kinds)):
            raise TypeError(
                f"fault_kinds must list classes of faults, as in [Drop, Partition], not {kinds!r}"
            )
        client_count = require_int("client_count", self.client_count, 1, 64)
        self.simulation = Simulation(self.cluster)
        self.clients = [self.new_client() for _ in range(client_count)]
        self.client = self.clients[0]
        faults = _telling_faults(self.cluster.replicas, client_count)
        self._faults = st.sampled_from([each for each in faults if not each or type(each) in kinds])
        self._injected: Fault | None = None

    def new_client(self) -> SimulatedClient:
        """Makes each of `clients`. Override it to give them a policy or options."""
        return SimulatedClient(self.simulation)

    @initialize(fault=_FAULTS)
    def inject(self, fault: Fault | None) -> None:
        """The first step: heal the last fault, and inject `fault` unless that is `None`."""
        if self._injected is not None:
            self.simulation.heal(self._injected)
        if fault is not None:
            self.simulation.inject(fault)
        self._injected = fault

    # One rule does both, because hypothesis leaves about half the rules out of each example.
    @rule(seconds=st.sampled_from(_PAUSES_SECONDS), then=_FAULTS)
    def pass_time(self, seconds: float, then: Fault | None) -> None:
        """The machine's rule: let up to a day pass, and then `inject` the next fault or none."""
        self.simulation.run(seconds * 1000)
        self.inject(then)

    def teardown(self) -> None:
        """Close the clients, and put the timeline under a failure."""
        # Hypothesis calls this in a `finally`, and has no other hook that sees the failure.
        if isinstance(error := sys.exception(), Exception):
            self.simulation.timeline.attach(error, brief=True)
        for client in self.clients:
            client.close()
