"""The ledger that decides for "local" in an outage, and so also records what the store grants."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arguments import split
from ..decision import Decision
from ..errors import NoDecision
from ..ledger import Ledger, samples_for_work
from ..limits import Guard, Limit
from ..steps import SectionLock

# Its memory is bounded by its grants as well: this many a bucket, or else the minimum.
_GRANTS_PER_BUCKET, _MIN_GRANTS = 5, 100_000


class StandIn:
    def __init__(
        self,
        max_buckets: int,
        lock: SectionLock,
        now_ms: Callable[[], float],
        warn: Callable[[str, str], None],
    ) -> None:
        max_grants = max(_GRANTS_PER_BUCKET * max_buckets, _MIN_GRANTS)
        self._ledger = Ledger(max_buckets, max_buckets, max_grants=max_grants)
        self._lock = lock
        self._now_ms = now_ms
        self._warn = warn

    def take(self, items: Sequence[Limit | Guard], now_ms: float) -> Decision | None:
        decision: Decision | None = self._use(self._ledger.take, split(items), now_ms)
        return decision

    def charge(self, limits: Sequence[Limit], now_ms: float) -> None:
        self._use(self._ledger.charge, (limits,), now_ms)

    def report(self, guards: Sequence[Guard], latency_ms: float, failed: bool) -> None:
        samples = samples_for_work(guards, latency_ms, failed=failed)
        self._use(self._ledger.report, (samples,), self._now_ms())

    def refund(self, limits: Sequence[Limit], granted_ms: float) -> None:
        def refund_each(*, now_ms: float) -> None:
            for limit in limits:
                # A reading as of the grant's time serves as its receipt.
                receipt = self._ledger.take([limit.cost(0)], now_ms=granted_ms)
                self._ledger.refund(receipt, (limit, limit.tokens_requested), now_ms=now_ms)

        self._use(refund_each, (), self._now_ms())

    def reset(self, limits: Sequence[Limit]) -> None:
        for limit in limits:
            self._lock.soon(self._ledger.reset, limit)

    def _use(self, method: Callable[..., Any], arguments: Sequence[object], now_ms: float) -> Any:
        """The method's answer, or `None` for a request that has interrupted a critical section."""
        try:
            answer, has_evicted = self._lock.run(self._step, method, arguments, now_ms)
        except NoDecision:
            return None
        if has_evicted:
            self._warn(
                "evicted",
                "the 'local' stand-in is full, and has forgotten a live bucket. In an outage its "
                "caller would start afresh: raise max_local_buckets",
            )
        return answer

    def _step(
        self, method: Callable[..., Any], arguments: Sequence[object], now_ms: float
    ) -> tuple[Any, bool]:
        ledger = self._ledger
        evictions = ledger.evictions
        ledger.expire(now_ms=now_ms)
        return method(*arguments, now_ms=now_ms), ledger.evictions > evictions
