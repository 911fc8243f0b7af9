"""A server's reply, read in terms of the limits and guards that were asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ._values import GuardResult, RateLimitResult, ResourceResult
from .limits import Guard, Limit


@dataclass(frozen=True, slots=True)
class LimitOutcome:
    """How one limit fared, in the caller's own tokens whatever the limit's `unit`.

    `used` is the tokens in its window after the decision. `deficit` is the part of the cost that
    did not fit.
    """

    limit: Limit
    deficit: int
    used: int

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


class Decision:
    """A grant or a denial. Only a grant is truthy."""

    __slots__ = ("_guards", "_limits", "_result")

    def __init__(
        self, result: RateLimitResult, limits: Sequence[Limit] = (), guards: Sequence[Guard] = ()
    ) -> None:
        self._result = result
        self._limits = limits
        self._guards = guards

    def __bool__(self) -> bool:
        return self._result.success

    @property
    def granted(self) -> bool:
        return self._result.success

    @property
    def server_id(self) -> int:
        """The server that decided, or 0 when there was nothing to ask."""
        return self._result.server_id

    @property
    def limits(self) -> tuple[LimitOutcome, ...]:
        """Each limit's outcome, in the order asked. A denial may leave some out."""
        entries: dict[bytes, list[ResourceResult]] = {}
        for entry in self._result.resources:
            entries.setdefault(entry.bucket_id, []).append(entry)
        outcomes = []
        for limit in self._limits:
            if same_bucket := entries.get(limit.bucket_id):
                entry = same_bucket.pop(0) if len(same_bucket) > 1 else same_bucket[0]
                # The last unit of a cost may be partly rounding, which the caller never asked for.
                rounding = limit.tokens_requested * limit.unit - limit.tokens
                deficit = max(0, entry.tokens_deficit * limit.unit - rounding)
                outcomes.append(LimitOutcome(limit, deficit, entry.actual_rate * limit.unit))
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
        """An estimate, in seconds, of when to ask again: replies carry no reset time.

        For a limit it is the time that the rate takes to yield the deficit, and for a guard the
        life of its samples. It is `None` for a grant, and when waiting can't help.
        """
        waits_ms: list[float] = [each.guard.ttl_ms for each in self.guards if not each.passed]
        for outcome in self.limits:
            limit = outcome.limit
            if not outcome.passed:
                # Entries for one bucket add up: their costs, and their deficits.
                same_bucket = (each for each in self._limits if each.bucket_id == limit.bucket_id)
                if max(1, sum(each.tokens_requested for each in same_bucket)) > limit.rate_limit:
                    return None
                deficit = sum(
                    entry.tokens_deficit
                    for entry in self._result.resources
                    if entry.bucket_id == limit.bucket_id
                )
                waits_ms.append(limit.window_size_ms * min(1, deficit / limit.rate_limit))
        return max(waits_ms) / 1000 if waits_ms else None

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
        return Decision(result, limits, self._guards)

    def __repr__(self) -> str:
        if self:
            return "<Decision granted>"
        return f"<Decision denied by {', '.join(map(repr, self.denied_by)) or 'the server'}>"
