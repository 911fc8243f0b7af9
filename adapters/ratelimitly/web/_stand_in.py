"""Decides in this process while the servers can't."""

import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from ratelimitly_core import Decision, Denied, Guard, Limit
from ratelimitly_core.ledger import Ledger, samples_for_work


class StandIn:
    """A ledger behind a lock and a clock."""

    def __init__(self, capacity: int, now_ms: Callable[[], float]) -> None:
        self.ledger = Ledger(capacity, capacity)
        self._now_ms = now_ms
        # Reentrant, for a finalizer or a signal handler that serves a request of its own.
        self._lock = threading.RLock()

    @asynccontextmanager
    async def admit(self, items: Sequence[Limit | Guard]) -> AsyncIterator[Decision]:
        """As a client's `admit`. It never suspends."""
        limits = [item for item in items if isinstance(item, Limit)]
        guards = [item for item in items if isinstance(item, Guard)]
        with self._lock:
            started_ms = self._now_ms()
            result = self.ledger.decide(limits, guards, now_ms=started_ms)
        decision = Decision(result, limits, guards)
        if not decision:
            raise Denied(decision)
        failed = True
        try:
            yield decision
            failed = False
        finally:
            with self._lock:
                now_ms = self._now_ms()
                samples = samples_for_work(guards, now_ms - started_ms, failed=failed)
                self.ledger.report(samples, now_ms=now_ms)
