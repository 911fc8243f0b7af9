"""A store's answer, read in terms of the limits and guards that were asked about."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ._values import GuardResult, RateLimitResult, ResourceResult
from .limits import Guard, Limit


@dataclass(frozen=True, slots=True)
class LimitOutcome:
    """How one limit fared, in the caller's own tokens whatever the limit's `unit`.

    `used` is the tokens in its window after the decision. `deficit` is the part of the cost that
    did not fit. `reset_after` is the seconds until its next token returns, or 0 if none is used.
    """

    limit: Limit
    deficit: int
    used: int
    reset_after: float = field(default=0.0, compare=False)

    @property
    def passed(self) -> bool:
        return self.deficit == 0

    @property
    def remaining(self) -> int:
        return max(0, self.limit.capacity - self.used)


@dataclass(frozen=True, slots=True)
class GuardOutcome:
    """How one guard fared. `latency_ms` is 0 while its tracker has too few samples."""

    guard: Guard
    latency_ms: int
    passed: bool


Waits = tuple[float, Mapping[bytes, float]]
"""Milliseconds until the same request fits again, and until each bucket's next token returns."""

ReturnsIn = Callable[[Limit, int], float]
"""Milliseconds until that many of a bucket's tokens are sure to have returned."""


def _whole_window(limit: Limit, tokens: int) -> float:
    return limit.window_size_ms


class Decision:
    """A grant or a denial. Only a grant is truthy."""

    __slots__ = ("_guards", "_limits", "_receipt", "_result", "_settled", "_waits")

    def __init__(
        self, result: RateLimitResult, limits: Sequence[Limit] = (), guards: Sequence[Guard] = ()
    ) -> None:
        self._result = result
        self._limits = limits
        self._guards = guards
        # A store sets these two: what it knows of the waits, and what it needs for a refund.
        self._waits: Waits | ReturnsIn = _whole_window
        self._receipt: Any = None
        # What the store holds for each bucket that `settle` was given. A prediction has `None`.
        self._settled: dict[bytes, int | None] | None = {}

    def __bool__(self) -> bool:
        return self._result.success

    @property
    def granted(self) -> bool:
        return self._result.success

    @property
    def server_id(self) -> int:
        """The server that decided, or 0 when none was asked."""
        return self._result.server_id

    @property
    def limits(self) -> tuple[LimitOutcome, ...]:
        """Each limit's outcome, in the order asked. A denial may leave some out."""
        entries: dict[bytes, list[ResourceResult]] = {}
        for entry in self._result.resources:
            entries.setdefault(entry.bucket_id, []).append(entry)
        outcomes, resets_ms = [], self._known_waits()[1]
        for limit in self._limits:
            if same_bucket := entries.get(limit.bucket_id):
                entry = same_bucket.pop(0) if len(same_bucket) > 1 else same_bucket[0]
                # The last unit of a cost may be partly rounding, which the caller never asked for.
                rounding = limit.tokens_requested * limit.unit - limit.tokens
                deficit = max(0, entry.tokens_deficit * limit.unit - rounding)
                used, reset_ms = entry.actual_rate * limit.unit, resets_ms.get(limit.bucket_id, 0)
                outcomes.append(LimitOutcome(limit, deficit, used, reset_ms / 1000))
        return tuple(outcomes)

    @property
    def guards(self) -> tuple[GuardOutcome, ...]:
        """Each guard's outcome, in the order asked. A denial may leave some out."""
        # Two guards can watch one tracker with different thresholds.
        entries: dict[object, GuardResult] = {}
        for entry in self._result.guards:
            tracker_id = entry.latency_tracker_id
            entries[tracker_id] = entries[tracker_id, entry.threshold_ms] = entry
        outcomes = []
        for guard in self._guards:
            tracker_id = guard.latency_tracker_id
            if found := entries.get((tracker_id, guard.threshold_ms)) or entries.get(tracker_id):
                outcomes.append(GuardOutcome(guard, found.current_latency_ms, found.passed))
        return tuple(outcomes)

    @property
    def denied_by(self) -> tuple[Limit | Guard, ...]:
        """The limits, and then the guards, that did not pass."""
        return (
            *(outcome.limit for outcome in self.limits if not outcome.passed),
            *(outcome.guard for outcome in self.guards if not outcome.passed),
        )

    @property
    def retry_after(self) -> float | None:
        """Seconds after which the same request fits, unless others take the tokens first.

        It is `None` for a grant, and when waiting can't help.
        """
        wait_ms = None if self else self._repeat_ms()
        return wait_ms / 1000 if wait_ms else None

    def supposing(self, limits: Sequence[Limit]) -> "Decision":
        """From this reading of some buckets, the decision that `limits` would get. It is what
        `peek` returns. `used` stays as it was read, and a bucket that was not read doesn't pass.
        """
        readings = {entry.bucket_id: entry for entry in self._result.resources}
        wanted: dict[bytes, int] = {}
        entries = []
        for limit in limits:
            if reading := readings.get(limit.bucket_id):
                tokens = limit.tokens_requested
                wanted[limit.bucket_id] = total = wanted.get(limit.bucket_id, 0) + tokens
                deficit = min(tokens, reading.actual_rate + total - limit.rate_limit)
                entries.append(
                    replace(reading, tokens_deficit=max(deficit, reading.tokens_deficit))
                )
        all_fit = len(entries) == len(limits) and not any(each.tokens_deficit for each in entries)
        result = replace(self._result, success=self.granted and all_fit, resources=tuple(entries))
        prediction = Decision(result, limits, self._guards)
        prediction._settled = None
        return prediction

    def _repeat_ms(self) -> float | None:
        """The wait before the same request fits again, also after a grant. `None` means never."""
        if any(cost > limit.rate_limit for limit, cost in self._costs().values()):
            return None
        return self._known_waits()[0]

    def _costs(self) -> dict[bytes, tuple[Limit, int]]:
        costs: dict[bytes, tuple[Limit, int]] = {}
        for limit in self._limits:
            _, earlier = costs.get(limit.bucket_id, (limit, 0))
            costs[limit.bucket_id] = limit, earlier + limit.tokens_requested
        return costs

    def _known_waits(self) -> Waits:
        """Worked out on first use, as most callers never ask."""
        returns_in_ms = self._waits
        if not callable(returns_in_ms):
            return returns_in_ms
        waits_ms: list[float] = [each.guard.ttl_ms for each in self.guards if not each.passed]
        resets_ms = {}
        for bucket_id, (limit, cost) in self._costs().items():
            entries = [each for each in self._result.resources if each.bucket_id == bucket_id]
            used = entries[0].actual_rate if entries else 0
            if used:
                resets_ms[bucket_id] = returns_in_ms(limit, 1)
            # A server may deny a bucket that has room, as when the key's quota is used up.
            deficit = sum(each.tokens_deficit for each in entries)
            missing = max(deficit, used + cost - limit.rate_limit if cost else 0)
            if missing > 0 and limit.rate_limit:
                waits_ms.append(returns_in_ms(limit, missing))
        waits = self._waits = max(waits_ms, default=0), resets_ms
        return waits

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps its waits, but can't be settled: the tokens would be refunded twice."""
        state = {"_waits": self._known_waits(), "_settled": None}
        return Decision, (self._result, self._limits, self._guards), (None, state)

    def __repr__(self) -> str:
        if self:
            return "<Decision granted>"
        return f"<Decision denied by {', '.join(map(repr, self.denied_by)) or 'the server'}>"
