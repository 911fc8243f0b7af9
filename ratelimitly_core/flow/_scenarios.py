"""What the tester puts a strategy through."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, get_args

from . import _checks

Server = Literal["pipeline", "message-slots", "request-slots"]


@dataclass(frozen=True, slots=True)
class ScriptedRequest:
    """`size` messages, offered at `at_ms`, of which `failures` fail after `latency_ms`."""

    size: int
    latency_ms: float
    failures: int = 0
    _: KW_ONLY
    at_ms: float = 0

    def __post_init__(self) -> None:
        _checks.integer("size", self.size)
        _checks.not_negative("latency_ms", self.latency_ms)
        _checks.integer("failures", self.failures, 0)
        _checks.in_order("failures", self.failures, "size", self.size)
        _checks.not_negative("at_ms", self.at_ms)


@dataclass(frozen=True, slots=True, kw_only=True)
class Phase:
    """A stretch of time in which the destination and the load stay the same.

    The destination serves `capacity` messages a second (0 is an outage), and takes `latency_ms`
    on average, give or take the share `jitter`. A `tail` multiplies that by a log-normal factor
    with this sigma: at 1, the 99th percentile is ten times the median.

    Whatever the load, `loss` is the share of messages that fail, `errors` the share of requests
    that fail whole, and `hang` the share that get no answer and cost the destination nothing.
    `demand` is the messages a second that the writers have to send; `None` is no end of them.
    """

    duration_ms: float
    capacity: float
    latency_ms: float
    loss: float = 0
    hang: float = 0
    demand: float | None = None
    errors: float = 0
    jitter: float = 0.1
    tail: float = 0

    def __post_init__(self) -> None:
        _checks.positive("duration_ms", self.duration_ms)
        _checks.not_negative("capacity", self.capacity)
        _checks.positive("latency_ms", self.latency_ms)
        for name in ("loss", "hang", "errors", "jitter"):
            _checks.share(name, getattr(self, name))
        _checks.in_order("tail", _checks.not_negative("tail", self.tail), "the longest tail", 10)
        if self.demand is not None:
            _checks.not_negative("demand", self.demand)

    @property
    def best_goodput(self) -> float:
        """The most messages a second that could be delivered."""
        return self.capacity if self.demand is None else min(self.capacity, self.demand)


@dataclass(frozen=True, slots=True)
class Scenario:
    """A destination whose queue holds `queue_size` messages, and its writers.

    Each writer has its own strategy, and sends failed messages again at once.

    Attributes:
        name: What reports call it.
        phases: What happens, in order.
        queue_size: How many messages may wait at the destination.
        writers: How many writers share it.
        max_batch_size: The most messages in a writer's request.
        max_in_flight_requests: The most requests that a writer has open.
        request_timeout_ms: When a writer gives up on a request.
        server: A "pipeline" serves messages in turn, answers a latency later, and refuses the
            overflow. With "message-slots", a message holds a slot for a latency, and whole batches
            are refused quickly. "request-slots" is the same, but any batch takes as much room as
            one of `max_batch_size`. There are as many slots as give the phase's capacity.
    """

    name: str
    phases: tuple[Phase, ...]
    _: KW_ONLY
    queue_size: int
    writers: int = 1
    max_batch_size: int = 100
    max_in_flight_requests: int = 50
    request_timeout_ms: float = 1_000
    server: Server = "pipeline"

    def __post_init__(self) -> None:
        object.__setattr__(self, "phases", tuple(self.phases))
        for phase in self.phases:
            _checks.instance("each of phases", phase, Phase)
        if not any(phase.best_goodput for phase in self.phases):
            raise ValueError("phases must include one with both capacity and demand")
        for name in ("queue_size", "writers", "max_batch_size", "max_in_flight_requests"):
            _checks.integer(name, getattr(self, name))
        _checks.positive("request_timeout_ms", self.request_timeout_ms)
        if self.server not in get_args(Server):
            raise ValueError(
                f"server must be one of {', '.join(get_args(Server))}, not {self.server!r}"
            )


def built_in_scenarios(*, capacity: float = 2_000, latency_ms: float = 50) -> dict[str, Scenario]:
    """The standard scenarios by name, for a destination of this capacity and base latency.

    Each lasts 1,200 base latencies, a minute by default. The destination's queue holds as much
    as it serves in one base latency, but for `shallow-queue` and `few-requests`. The writers can
    send at least four times as much at once. With the default latency, these have a pipeline:

    - `steady`: nothing happens.
    - `capacity-step`: the capacity falls to a quarter for 20 s.
    - `outage`: everything is refused for 10 s.
    - `hung-requests`: for 20 s, one request in ten gets no answer and times out after 1 s.
    - `random-loss`: 1% of messages fail, whatever the load.
    - `latency-doubling`: the base latency doubles, at the same capacity.
    - `idle-then-burst`: 40 s at 2% of the capacity, then all that the writer can send.
    - `several-writers`: four writers share the destination.

    These have slots, and refuse whole batches:

    - `whole-batches`: nothing else happens.
    - `shallow-queue`: the queue is a tenth as long.
    - `steady-hangs`: one request in 20 gets no answer and times out after 1 s.
    - `random-errors`: one request in 20 fails whole, whatever the load.
    - `noisy-latency`: service times vary by 60% either way.
    - `long-tail`: service times are log-normal, with the 99th percentile at ten times the median.
    - `few-requests`: the server works on five requests of any size, and queues one.
    """
    _checks.positive("capacity", capacity)
    _checks.positive("latency_ms", latency_ms)
    queue_size = math.ceil(capacity * latency_ms / 1000)

    def phase(
        twelfths: int,
        speed: float = 1,
        slowness: float = 1,
        loss: float = 0,
        hang: float = 0,
        demand: float | None = None,
    ) -> Phase:
        return Phase(
            duration_ms=twelfths * 100 * latency_ms,
            capacity=speed * capacity,
            latency_ms=slowness * latency_ms,
            loss=loss,
            hang=hang,
            demand=demand,
        )

    def scenario(name: str, *phases: Phase, writers: int = 1) -> Scenario:
        return Scenario(
            name,
            phases,
            queue_size=queue_size,
            writers=writers,
            max_batch_size=max(100, math.ceil(queue_size / 10)),
            max_in_flight_requests=40,
            request_timeout_ms=20 * latency_ms,
        )

    def with_slots(name: str, room: int = queue_size, **changes: float) -> Scenario:
        steady = scenario(name, replace(phase(12), **changes))
        return replace(steady, server="message-slots", queue_size=room)

    def with_few_slots() -> Scenario:
        batch = math.ceil(queue_size / 5)
        steady = with_slots("few-requests", room=batch)
        return replace(steady, server="request-slots", max_batch_size=batch)

    scenarios = (
        scenario("steady", phase(12)),
        scenario("capacity-step", phase(4), phase(4, speed=0.25), phase(4)),
        scenario("outage", phase(4), phase(2, speed=0), phase(6)),
        scenario("hung-requests", phase(4), phase(4, hang=0.1), phase(4)),
        scenario("random-loss", phase(12, loss=0.01)),
        scenario("latency-doubling", phase(4), phase(8, slowness=2)),
        scenario("idle-then-burst", phase(8, demand=capacity / 50), phase(4)),
        scenario("several-writers", phase(12), writers=4),
        with_slots("whole-batches"),
        with_slots("shallow-queue", room=math.ceil(queue_size / 10)),
        with_slots("steady-hangs", hang=0.05),
        with_slots("random-errors", errors=0.05),
        with_slots("noisy-latency", jitter=0.6),
        with_slots("long-tail", tail=1),
        with_few_slots(),
    )
    return {each.name: each for each in scenarios}
