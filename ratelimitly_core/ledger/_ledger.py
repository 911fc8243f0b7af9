"""The one set of books: a replica's, an outage stand-in's, or a process's record of its grants."""

from collections.abc import Iterable, Sequence
from typing import Literal

from .._checks import U32_MAX, require_int
from .._values import (
    GuardResult,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ResourceResult,
    ServiceLatencyReport,
)
from ..limits import Guard, Limit
from ._stores import Bucket, Tracker
from ._tables import Key, QuotaTable, RecentTable

_Resource = Limit | ResourceRequest


class Ledger:
    """Sliding windows and latency trackers, with time as an argument. It is not thread-safe.

    When it is full, "refuse" denies new buckets and ignores new trackers, as a server does.
    "forget" drops the one least recently used, so a flood of made-up keys locks nobody out.
    """

    def __init__(
        self,
        max_buckets: int,
        max_trackers: int = 0,
        *,
        max_samples: int = U32_MAX,
        when_full: Literal["forget", "refuse"] = "forget",
    ) -> None:
        if when_full not in ("forget", "refuse"):
            raise ValueError(f"when_full must be 'forget' or 'refuse', not {when_full!r}")
        table = RecentTable if when_full == "forget" else QuotaTable
        self._buckets: RecentTable[Bucket] | QuotaTable[Bucket]
        self._trackers: RecentTable[Tracker] | QuotaTable[Tracker]
        self._buckets = table(require_int("max_buckets", max_buckets, 0))
        self._trackers = table(require_int("max_trackers", max_trackers, 0))
        self._max_samples = require_int("max_samples", max_samples, 0)

    @property
    def bucket_count(self) -> int:
        return len(self._buckets)

    @property
    def tracker_count(self) -> int:
        return len(self._trackers)

    def decide(
        self,
        resources: Sequence[_Resource],
        guards: Sequence[Guard | LatencyGuard] = (),
        *,
        now_ms: float,
    ) -> RateLimitResult:
        """Grant and charge all of a request, or none of it. The result's `server_id` is 0."""
        verdicts = tuple([self._judge(guard, now_ms) for guard in guards])
        granted = all(verdict.passed for verdict in verdicts)
        wanted: dict[Key, int] = {}
        new_buckets = 0
        entries = []
        for resource in resources:
            key, tokens = _bucket_key(resource), resource.tokens_requested
            bucket = self._buckets.get(key)
            used = bucket.used(now_ms) if bucket else 0
            is_first_entry = tokens and key not in wanted
            if is_first_entry and (bucket or self._buckets.has_room_for(new_buckets + 1)):
                wanted[key] = 0
                new_buckets += bucket is None
            if key in wanted:
                wanted[key] += tokens
                deficit = min(tokens, max(0, used + wanted[key] - resource.rate_limit))
            else:
                deficit = tokens  # a read, or a bucket beyond the quota
            granted &= not deficit
            entries.append((key, deficit, used))
        if granted:
            self.charge(resources, now_ms=now_ms)
        else:
            wanted.clear()
        outcomes = [
            ResourceResult(key[0], deficit, used + wanted.get(key, 0))
            for key, deficit, used in entries
        ]
        return RateLimitResult(granted, 0, False, verdicts, tuple(outcomes))

    def charge(self, resources: Iterable[_Resource], *, now_ms: float) -> None:
        """Enter tokens that were granted, whether or not they fit."""
        for resource in resources:
            if not resource.tokens_requested:
                continue
            key = _bucket_key(resource)
            if bucket := self._buckets.get(key):
                bucket.charge(resource.tokens_requested, now_ms)
            elif self._buckets.has_room_for(1):
                bucket = Bucket(resource.window_size_ms)
                bucket.charge(resource.tokens_requested, now_ms)
                self._buckets.add(key, bucket)

    def used(self, resource: _Resource, *, now_ms: float) -> int:
        """The tokens in a bucket's window."""
        bucket = self._buckets.get(_bucket_key(resource))
        return bucket.used(now_ms) if bucket else 0

    def returned_by_ms(self, resource: _Resource, tokens: float, *, now_ms: float) -> float:
        """When that many of a bucket's tokens will be back, whoever else uses the bucket.

        Where this ledger has entered fewer, that is a whole window from now.
        """
        bucket = self._buckets.get(_bucket_key(resource))
        whole_window_ms = now_ms + resource.window_size_ms
        if bucket is None:
            return whole_window_ms
        return min(bucket.returned_by_ms(tokens, now_ms), whole_window_ms)

    def report(self, samples: Iterable[ServiceLatencyReport], *, now_ms: float) -> int:
        """Enter latency samples. Returns how many were kept."""
        kept = 0
        for sample in samples:
            key = _tracker_key(sample)
            if tracker := self._trackers.get(key):
                tracker.add(sample.observed_latency_ms, now_ms)
            elif self._trackers.has_room_for(1):
                tracker = Tracker(sample.ttl_ms, min(sample.max_samples, self._max_samples))
                tracker.add(sample.observed_latency_ms, now_ms)
                self._trackers.add(key, tracker)
            kept += tracker is not None
        return kept

    def expire(self, *, now_ms: float) -> None:
        """Free the room of buckets and trackers that have run empty, a few hundred at a time."""
        self._buckets.expire(now_ms)
        self._trackers.expire(now_ms)

    def _keep_recent(self, grants: int) -> None:
        """Forget buckets until at most that many grants are kept, if this ledger may forget."""
        if isinstance(self._buckets, RecentTable):
            self._buckets.shrink(grants, Bucket.grant_count)

    def _judge(self, guard: Guard | LatencyGuard, now_ms: float) -> GuardResult:
        tracker = self._trackers.get(_tracker_key(guard))
        latency_ms = tracker.latency_ms(guard.min_sample_threshold, now_ms) if tracker else 0
        passed = latency_ms < guard.threshold_ms
        return GuardResult(guard.latency_tracker_id, guard.threshold_ms, latency_ms, passed)


def samples_for_work(
    guards: Iterable[Guard], latency_ms: float, *, failed: bool
) -> list[ServiceLatencyReport]:
    """What to report of work that ran under `guards`: at most one sample for each tracker.

    Trackers report their minimum, so a fast failure would make a sick backend look well. Work
    that failed is therefore reported only to the guards whose threshold it reached.
    """
    samples = {
        guard.latency_tracker_id: guard.sample(latency_ms)
        for guard in guards
        if not failed or latency_ms >= guard.threshold_ms
    }
    return list(samples.values())


def _bucket_key(resource: _Resource) -> Key:
    return resource.bucket_id, resource.window_size_ms, resource.rate_limit


def _tracker_key(entry: Guard | LatencyGuard | ServiceLatencyReport) -> Key:
    return entry.latency_tracker_id, entry.ttl_ms, entry.max_samples, entry.min_sample_threshold
