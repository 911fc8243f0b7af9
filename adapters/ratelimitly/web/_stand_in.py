"""Decides in this process while the servers can't, with the server model's buckets and trackers."""

import threading
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from ratelimitly_core import (
    Decision,
    Denied,
    Guard,
    GuardResult,
    Limit,
    RateLimitResult,
    ResourceResult,
)
from ratelimitly_core.server._stores import Bucket, Tracker

_Item = TypeVar("_Item")


class StandIn:
    """When it is full it forgets the bucket least recently used. A server would refuse new ones,
    but then a flood of made-up keys would lock every newcomer out until the outage ended."""

    def __init__(self, capacity: int, now_ms: Callable[[], float]) -> None:
        self._capacity = capacity
        self._now_ms = now_ms
        self._buckets: OrderedDict[bytes, Bucket] = OrderedDict()
        self._trackers: OrderedDict[bytes, Tracker] = OrderedDict()
        self._lock = threading.Lock()

    @asynccontextmanager
    async def admit(self, items: Sequence[Limit | Guard]) -> AsyncIterator[Decision]:
        """As a client's `admit`. It never suspends."""
        limits = [item for item in items if isinstance(item, Limit)]
        guards = [item for item in items if isinstance(item, Guard)]
        with self._lock:
            started_ms = self._now_ms()
            decision = Decision(self._decide(limits, guards, started_ms), limits, guards)
        if not decision:
            raise Denied(decision)
        failed = True
        try:
            yield decision
            failed = False
        finally:
            with self._lock:
                self._report(guards, started_ms, failed)

    def _decide(self, limits: list[Limit], guards: list[Guard], now_ms: float) -> RateLimitResult:
        verdicts = tuple(self._judge(guard, now_ms) for guard in guards)
        used = {limit.bucket_id: self._used(limit, now_ms) for limit in limits}
        wanted: Counter[bytes] = Counter()
        deficits = []
        for limit in limits:
            wanted[limit.bucket_id] += limit.tokens_requested
            excess = used[limit.bucket_id] + wanted[limit.bucket_id] - limit.rate_limit
            deficits.append(min(limit.tokens_requested, max(0, excess)))
        granted = not any(deficits) and all(verdict.passed for verdict in verdicts)
        for limit in limits:
            if granted and limit.tokens_requested:
                bucket = self._keep(self._buckets, limit.bucket_id, Bucket(limit.window_size_ms))
                bucket.charge(limit.tokens_requested, now_ms)
                used[limit.bucket_id] += limit.tokens_requested
        resources = tuple(
            ResourceResult(limit.bucket_id, deficit, used[limit.bucket_id])
            for limit, deficit in zip(limits, deficits, strict=True)
        )
        return RateLimitResult(granted, 0, False, verdicts, resources)

    def _used(self, limit: Limit, now_ms: float) -> int:
        if limit.bucket_id not in self._buckets:
            return 0
        self._buckets.move_to_end(limit.bucket_id)  # a caller who is being denied stays known
        return self._buckets[limit.bucket_id].used(now_ms)

    def _judge(self, guard: Guard, now_ms: float) -> GuardResult:
        tracker = self._trackers.get(guard.latency_tracker_id)
        latency_ms = tracker.latency_ms(guard.min_sample_threshold, now_ms) if tracker else 0
        passed = latency_ms < guard.threshold_ms
        return GuardResult(guard.latency_tracker_id, guard.threshold_ms, latency_ms, passed)

    def _report(self, guards: list[Guard], started_ms: float, failed: bool) -> None:
        now_ms = self._now_ms()
        latency_ms = int(now_ms - started_ms)
        told = {
            guard.latency_tracker_id: guard
            for guard in guards
            if not failed or latency_ms >= guard.threshold_ms
        }
        for tracker_id, guard in told.items():
            fresh = Tracker(guard.ttl_ms, guard.max_samples)
            self._keep(self._trackers, tracker_id, fresh).add(latency_ms, now_ms)

    def _keep(self, table: OrderedDict[bytes, _Item], key: bytes, fresh: _Item) -> _Item:
        item = table.setdefault(key, fresh)
        table.move_to_end(key)
        if len(table) > self._capacity:
            table.popitem(last=False)
        return item
