"""What a sink writer asks of a fleet-wide limit, and what it does with each answer."""

import math
from typing import Any, Literal

from ..checks import U16_MAX
from ..decision import Decision
from ..limits import Limit
from ..no_decision import OnNoDecision, require_choice, what_follows
from ._interfaces import ANY_SIZE
from ._writer import SinkWriterMachine

_TRIES_PER_WINDOW = 10


class QuotaPolicy:
    """Answers one `SinkWriterMachine`'s `AskQuota` events from a RateLimitly limit.

    Give the machine `max_records` as its `quota_records`. For each `AskQuota`, check
    `charge_for(event.records)` with a client, and pass what came of that to `decided` or `failed`.
    The arguments mean what they do for `ratelimitly.sink.Quota`.
    """

    def __init__(
        self,
        limit: Limit,
        *,
        on_no_decision: OnNoDecision,
        per: Literal["record", "request"] = "record",
    ) -> None:
        if not isinstance(limit, Limit):
            raise TypeError(f"limit must be a Limit, not {type(limit).__name__}")
        require_choice(on_no_decision)
        if per not in ("record", "request"):
            raise ValueError(f"per must be 'record' or 'request', not {per!r}")
        if not 1 <= limit.tokens_requested <= limit.rate_limit:
            raise ValueError(
                f"limit must cost from 1 to its rate ({limit.capacity}), not {limit.tokens}"
            )
        self._limit = limit
        self._on_no_decision = on_no_decision
        self._per_record = per == "record"
        self._has_warned = False

    @property
    def max_records(self) -> int:
        """The largest batch that one grant can cover."""
        if not self._per_record:
            return ANY_SIZE
        return min(self._limit.rate_limit, U16_MAX) * self._limit.unit // self._limit.tokens

    def charge_for(self, records: int) -> Limit:
        """The limit to check before a batch of that many records."""
        if not self._per_record:
            return self._limit
        return self._limit.cost(records * self._limit.tokens)

    def decided(
        self, machine: SinkWriterMachine[Any], records: int, decision: Decision, *, now_ms: float
    ) -> None:
        """The check for `records` records was granted or denied."""
        self._has_warned = False
        if decision:
            machine.grant()
            return
        fits, seconds = 0, decision.retry_after
        if self._per_record and decision.limits:
            fits = records - math.ceil(decision.limits[0].deficit / self._limit.tokens)
        # Other processes' tokens, and refunds, can come sooner than the wait that is sure.
        wait_ms = seconds and min(1000 * seconds, self._limit.window_size_ms / _TRIES_PER_WINDOW)
        machine.deny(fits=fits, retry_after_ms=wait_ms, now_ms=now_ms)

    def failed(
        self, machine: SinkWriterMachine[Any], error: BaseException, *, now_ms: float
    ) -> str | None:
        """The check raised `error`. Returns a warning to log, once in each outage."""
        choice = what_follows(error, self._on_no_decision)
        if choice == "fail":
            reason = f"the quota check raised {type(error).__name__}: {error}"
            machine.stop(reason, cause=error, now_ms=now_ms)
            return None
        if choice == "send":
            machine.grant()
        else:
            machine.deny(now_ms=now_ms)
        if self._has_warned:
            return None
        self._has_warned = True
        return f"no quota decision (on_no_decision={self._on_no_decision!r}): {error}"
