"""What the tester measured."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class TimelinePoint:
    """The interval that ends at `at_ms`. Goodputs are messages a second.

    `limit` is how many messages the writers together may have in flight at `at_ms`: by their
    strategies' `limit` attribute where there is one, and by their own caps.
    """

    at_ms: float
    limit: int
    goodput: float
    best_goodput: float


@dataclass(frozen=True, slots=True, kw_only=True)
class ScenarioReport:
    """One strategy's run through one scenario. A figure that has no samples is `None`.

    `goodput_share` is the messages delivered over the most that could have been. The queueing
    delays are the time that delivered messages waited at the destination. `recovery_ms` is the
    time from the start of the last phase until goodput held 90% of the best, or `None` if it
    never did. `fairness` is Jain's index over the writers: 1 for equal shares.
    """

    scenario: str
    seed: int
    delivered: int
    goodput_share: float
    attempts_per_delivery: float | None
    queue_delay_p50_ms: float | None
    queue_delay_p95_ms: float | None
    queue_delay_p99_ms: float | None
    recovery_ms: float | None
    fairness: float | None
    timeline: tuple[TimelinePoint, ...] = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class ScriptReport:
    """One strategy's run through a script.

    `waits_ms` has, for each scripted request, the time from its `at_ms` until all of it had
    started. `max_batch_sizes` has the strategy's maximum batch after each completion.
    """

    delivered: int
    failed: int
    duration_ms: float
    waits_ms: tuple[float, ...]
    max_batch_sizes: tuple[int, ...]
