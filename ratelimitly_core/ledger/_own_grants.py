"""What a process can tell from its own grants, although replies carry no reset time.

A token that was granted to this process is back one window later, whoever else uses the bucket.
So once enough of its own tokens have returned, a denied request fits. Where it holds too few, a
whole window is always enough.

A server charges a token at some moment between the question and the reply. A token is entered at
the question, so that it is never counted on after the server has let it go. Each wait is then
made longer by the slowest reply, so that it never ends before the server lets the token go.
"""

from collections.abc import Iterable, Sequence

from .._decision import Decision, LimitOutcome
from ..limits import Guard, Limit
from ._ledger import Ledger, samples_for_work
from ._stores import SLOTS

# A slower grant is not counted on, or one stall would lengthen every later wait.
_SLOWEST_REPLY_MS = 1000
# About 25 MB. The record is cut back to this each time that a quarter as many were entered.
_MOST_GRANTS = 2**18


class OwnGrants:
    """A bounded record of one process's grants, and its stand-in for the servers.

    When it is full it forgets the buckets least recently used. It is not thread-safe.
    """

    def __init__(self, max_buckets: int) -> None:
        self._all = Ledger(max_buckets, max_buckets)
        # Those of them whose return a server may never see, or not when we expect it.
        self._unsure = Ledger(max_buckets)
        self._slowest_ms = 0.0
        self._room = _MOST_GRANTS // 4

    def enter(self, limits: Sequence[Limit], *, asked_ms: float, now_ms: float) -> None:
        """Record a server's grant."""
        self._all.charge(limits, now_ms=asked_ms)
        if now_ms - asked_ms > _SLOWEST_REPLY_MS:
            self._unsure.charge(limits, now_ms=asked_ms)
        elif now_ms - asked_ms > self._slowest_ms:
            self._slowest_ms = now_ms - asked_ms
        self._use_room(len(limits))

    def decide(
        self, limits: Sequence[Limit], guards: Sequence[Guard] = (), *, now_ms: float
    ) -> Decision:
        """Decide in the servers' place, from all that this process has granted."""
        result = self._all.decide(limits, guards, now_ms=now_ms)
        if result.success:
            self._unsure.charge(limits, now_ms=now_ms)
            self._use_room(len(limits))
        return Decision(result, limits, guards)

    def report(
        self, guards: Iterable[Guard], latency_ms: float, *, failed: bool, now_ms: float
    ) -> None:
        """Enter the latency of work that `decide` granted."""
        self._all.report(samples_for_work(guards, latency_ms, failed=failed), now_ms=now_ms)

    def wait_ms(self, decision: Decision, *, now_ms: float) -> float | None:
        """A wait after which the same request fits, unless others take its tokens first.

        It is 0 if the request fits now, and `None` if it never will.
        """
        waits_ms: list[float] = [each.guard.ttl_ms for each in decision.guards if not each.passed]
        buckets: dict[bytes, list[LimitOutcome]] = {}
        for outcome in decision.limits:
            buckets.setdefault(outcome.limit.bucket_id, []).append(outcome)
        for outcomes in buckets.values():  # entries for one bucket add up
            limit = outcomes[0].limit
            cost = sum(each.limit.tokens_requested for each in outcomes)
            if cost > limit.rate_limit:
                return None
            missing = max(
                sum(-(-each.deficit // each.limit.unit) for each in outcomes),
                outcomes[0].used // limit.unit + cost - limit.rate_limit if cost else 0,
            )
            if missing > 0:
                waits_ms.append(self._return_ms(decision, limit, missing, now_ms))
        return max(waits_ms, default=0)

    def reset_ms(self, decision: Decision, outcome: LimitOutcome, *, now_ms: float) -> float:
        """A wait after which one of a decision's limits has more tokens than it has now."""
        return self._return_ms(decision, outcome.limit, 1, now_ms) if outcome.used else 0

    def _return_ms(self, decision: Decision, limit: Limit, tokens: int, now_ms: float) -> float:
        if not decision.server_id:  # decided from this very record
            return self._all.returned_by_ms(limit, tokens, now_ms=now_ms) - now_ms
        doubt_ms = 0.0
        if limit.rate_limit > SLOTS:  # a ledger keeps so many grants only roughly
            doubt_ms = limit.window_size_ms / SLOTS + self._slowest_ms
        tokens += self._unsure.used(limit, now_ms=now_ms)
        returned_ms = self._all.returned_by_ms(limit, tokens, now_ms=now_ms + doubt_ms)
        return min(returned_ms + self._slowest_ms + doubt_ms - now_ms, limit.window_size_ms)

    def _use_room(self, grants: int) -> None:
        self._room -= grants
        if self._room <= 0:
            self._room = _MOST_GRANTS // 4
            self._all._keep_recent(_MOST_GRANTS)
            self._unsure._keep_recent(_MOST_GRANTS)


def tightness(outcome: LimitOutcome) -> tuple[bool, int, int]:
    """Least for the tightest limit: one that denied, then the emptiest, then the slowest."""
    return outcome.passed, outcome.remaining, -outcome.limit.window_size_ms
