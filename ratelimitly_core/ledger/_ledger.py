"""The counts of a replica, of the in-process store, and of the web's stand-in."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, Literal

from .._values import (
    Entries,
    GuardResult,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ResourceResult,
    ServiceLatencyReport,
    lazy_result,
)
from ..arguments import Amount
from ..checks import U32_MAX, require_int
from ..decision import Decision
from ..limits import Guard, Limit
from ..settling import Spent
from ._tables import EvictingTable, Table
from ._windows import Bucket, Tracker

_Resource = Limit | ResourceRequest
# A bucket's id, and the window and the rate that were sent with it.
_Key = tuple[bytes, int, int]
# For one entry of a request: its bucket's key, its deficit, and the tokens that were in use.
_Row = tuple[_Key, int, int]


class Ledger:
    """Sliding windows and latency trackers, with time as an argument. It is not thread-safe.

    A token counts from its grant until one window later. Every `now_ms` is a reading of one
    monotonic clock, in milliseconds.

    Args:
        max_buckets: How many buckets it keeps.
        max_trackers: How many latency trackers it keeps. With none, it keeps no sample.
        max_samples: The most samples that one tracker keeps, whatever its guard asks for.
        when_full: What it does when it is full of live buckets or trackers. "refuse" denies new
            buckets and ignores new trackers, as a server does. "forget" drops the one least
            recently used, so a flood of made-up keys locks nobody out.
        max_grants: With "forget", about how many grants it keeps in all its buckets together.

    Raises:
        ValueError: A count is negative, or `when_full` is neither of those.
    """

    def __init__(
        self,
        max_buckets: int,
        max_trackers: int = 0,
        *,
        max_samples: int = U32_MAX,
        when_full: Literal["forget", "refuse"] = "forget",
        max_grants: float = inf,
    ) -> None:
        if when_full not in ("forget", "refuse"):
            raise ValueError(f"when_full must be 'forget' or 'refuse', not {when_full!r}")
        require_int("max_buckets", max_buckets, 0)
        require_int("max_trackers", max_trackers, 0)
        self._buckets: Table[Bucket] = Table(max_buckets)
        self._trackers: Table[Tracker] = Table(max_trackers)
        if when_full == "forget":
            self._buckets = EvictingTable(max_buckets, max_grants)
            self._trackers = EvictingTable(max_trackers)
        self._max_samples = require_int("max_samples", max_samples, 0)

    @property
    def bucket_count(self) -> int:
        """How many buckets it holds. One that has run empty counts until the next `expire`."""
        return len(self._buckets)

    @property
    def tracker_count(self) -> int:
        """How many trackers it holds. One that has run empty counts until the next `expire`."""
        return len(self._trackers)

    @property
    def evictions(self) -> int:
        """How many live buckets and trackers it has forgotten."""
        return self._buckets.evictions + self._trackers.evictions

    def decide(
        self,
        resources: Sequence[_Resource],
        guards: Sequence[Guard | LatencyGuard] = (),
        *,
        now_ms: float,
    ) -> RateLimitResult:
        """Grant and charge all of a request, or none of it. The result's `server_id` is 0."""
        return self.take(resources, guards, now_ms=now_ms)._result

    def take(
        self,
        limits: Sequence[Any],
        guards: Sequence[Any] = (),
        *,
        now_ms: float,
        server_id: int = 0,
        spends: bool = True,
    ) -> Decision:
        """As `decide`, but it returns a `Decision`, whose waits are exact.

        Args:
            limits: They are charged together, or not at all.
            guards: All of them must pass.
            now_ms: The time of the decision.
            server_id: What the decision gives as its `server_id`.
            spends: If false, it charges nothing and only predicts.
        """
        verdicts, repeat_ms = self._judge(guards, now_ms) if guards else ((), 0.0)
        rows, costs, buckets, fits = self._measure(limits, now_ms)
        granted = fits and not repeat_ms
        charged = costs if granted and spends else {}
        for key, cost in charged.items():
            buckets[key] = self._charge(key, buckets[key], cost, now_ms)

        resets_ms = {}
        for key, _, used in rows:
            used += charged.get(key, 0)
            if used and (bucket := buckets[key]):
                resets_ms[key[0]] = bucket.returned_by_ms(1, now_ms) - now_ms
                if key in costs and (missing := used + costs[key] - key[2]) > 0:
                    repeat_ms = max(repeat_ms, bucket.returned_by_ms(missing, now_ms) - now_ms)
        result = lazy_result(granted, server_id, False, _entries, (verdicts, rows, charged))
        decision = Decision(result, limits, guards)
        decision._waits = repeat_ms, resets_ms
        if spends:
            decision._receipt = buckets, now_ms
        else:
            decision._settled = None
        return decision

    def has_room_for(
        self, resources: Iterable[_Resource], guards: Iterable[Any], *, now_ms: float
    ) -> bool:
        """Whether it can keep every bucket and tracker that a request needs."""
        buckets = {_bucket_key(each) for each in resources if each.tokens_requested}
        trackers = {_tracker_key(each) for each in guards}
        return all(
            table.has_room_for(sum(table.get(key) is None for key in keys), now_ms)
            for table, keys in ((self._buckets, buckets), (self._trackers, trackers))
        )

    def charge(self, resources: Iterable[_Resource], *, now_ms: float) -> None:
        """Enter tokens that were granted, whether or not they fit."""
        for resource in resources:
            if resource.tokens_requested:
                bucket = self._buckets.get(key := _bucket_key(resource))
                if bucket or self._buckets.has_room_for(1, now_ms):
                    self._charge(key, bucket, resource.tokens_requested, now_ms)

    def spend(self, amount: Amount, *, now_ms: float) -> Spent:
        """Charge what fits. The rest, up to twice the limit, is charged as tokens return.

        Args:
            amount: A limit, and the tokens to charge, counted in its units.
            now_ms: The time of the charge.

        Returns:
            "charged" if all of it fitted, "carried" if the rest will be charged, or "unpaid" if
            some of it never will.
        """
        limit, tokens = amount
        if bucket := self._buckets.get(key := _bucket_key(limit)):
            spent = bucket.spend(tokens, limit.rate_limit, now_ms)
        elif self._buckets.has_room_for(1, now_ms):
            bucket = Bucket(limit.window_size_ms)
            spent = bucket.spend(tokens, limit.rate_limit, now_ms)
            self._buckets.add(key, bucket, now_ms)
        else:
            return "unpaid"
        self._buckets.note_growth(now_ms)
        return spent

    def refund(self, grant: Decision, amount: Amount, *, now_ms: float) -> None:
        """Give back tokens of a grant, once for each bucket, unless they have returned already.

        Args:
            grant: A grant from this ledger's `take`.
            amount: One of its limits, and no more tokens than it took, counted in its units.
            now_ms: The time of the refund.
        """
        (buckets, granted_ms), (limit, tokens) = grant._receipt, amount
        # The grant's own bucket, and not the one that has taken its place after a reset.
        if bucket := buckets.pop(_bucket_key(limit), None):
            bucket.refund(tokens, granted_ms, now_ms)

    def reset(self, resource: _Resource) -> None:
        """Empty a bucket, and forget what `spend` has left it owing."""
        self._buckets.remove(_bucket_key(resource))

    def used(self, resource: _Resource, *, now_ms: float) -> int:
        """The tokens in a bucket's window."""
        bucket = self._buckets.get(_bucket_key(resource))
        return bucket.used(now_ms) if bucket else 0

    def returned_by_ms(self, resource: _Resource, tokens: float, *, now_ms: float) -> float:
        """When that many of a bucket's tokens will be back, whoever else uses the bucket.

        Where this ledger has entered fewer, that is a whole window from now.
        """
        bucket = self._buckets.get(_bucket_key(resource))
        if bucket and bucket.used(now_ms) >= tokens:
            return bucket.returned_by_ms(tokens, now_ms)
        return now_ms + resource.window_size_ms

    def report(self, samples: Iterable[ServiceLatencyReport], *, now_ms: float) -> int:
        """Enter latency samples. Returns how many were kept."""
        kept = 0
        for sample in samples:
            key = _tracker_key(sample)
            if tracker := self._trackers.get(key):
                tracker.add(sample.observed_latency_ms, now_ms)
            elif self._trackers.has_room_for(1, now_ms):
                tracker = Tracker(sample.ttl_ms, min(sample.max_samples, self._max_samples))
                tracker.add(sample.observed_latency_ms, now_ms)
                self._trackers.add(key, tracker, now_ms)
            kept += tracker is not None
        return kept

    def expire(self, *, now_ms: float) -> None:
        """Free the room of buckets and trackers that have run empty, a few hundred at a time."""
        self._buckets.expire(now_ms)
        self._trackers.expire(now_ms)

    def _measure(
        self, resources: Sequence[_Resource], now_ms: float
    ) -> tuple[list[_Row], dict[_Key, int], dict[_Key, Bucket | None], bool]:
        """Each entry's row, each bucket's whole cost, the buckets, and whether all of it fits."""
        rows: list[_Row] = []
        costs: dict[_Key, int] = {}
        buckets: dict[_Key, Bucket | None] = {}
        new_buckets, fits = 0, True
        for resource in resources:
            key, tokens = _bucket_key(resource), resource.tokens_requested
            bucket = buckets[key] = self._buckets.get(key)
            used = bucket.used(now_ms) if bucket else 0
            if bucket and not used:  # making room for another could drop it before it is charged
                self._buckets.remove(key)
                bucket = buckets[key] = None
            is_first_entry = tokens and key not in costs
            if is_first_entry and (bucket or self._buckets.has_room_for(new_buckets + 1, now_ms)):
                costs[key] = 0
                new_buckets += bucket is None
            deficit = tokens  # for a read, or a bucket that there is no room for
            if key in costs:
                costs[key] += tokens
                excess = used + costs[key] - resource.rate_limit
                deficit = min(tokens, excess) if excess > 0 else 0
            fits = fits and not deficit
            rows.append((key, deficit, used))
        return rows, costs, buckets, fits

    def _charge(self, key: _Key, bucket: Bucket | None, tokens: int, now_ms: float) -> Bucket:
        if bucket is None:
            bucket = Bucket(key[1])
            bucket.charge(tokens, now_ms)
            self._buckets.add(key, bucket, now_ms)
        else:
            bucket.charge(tokens, now_ms)
        self._buckets.note_growth(now_ms)
        return bucket

    def _judge(
        self, guards: Sequence[Guard | LatencyGuard], now_ms: float
    ) -> tuple[tuple[GuardResult, ...], float]:
        """Each guard's verdict, and the wait until all pass, which is 0 only if they do now."""
        verdicts, wait_ms = [], 0.0
        for guard in guards:
            tracker = self._trackers.get(_tracker_key(guard))
            latency_ms = tracker.latency_ms(guard.min_sample_threshold, now_ms) if tracker else 0
            passed = latency_ms < guard.threshold_ms
            if tracker and latency_ms and not passed:
                wait_ms = max(wait_ms, tracker.passes_by_ms(guard.min_sample_threshold) - now_ms)
            elif not passed:  # a threshold of 0
                wait_ms = inf
            verdicts.append(
                GuardResult(guard.latency_tracker_id, guard.threshold_ms, latency_ms, passed)
            )
        return tuple(verdicts), wait_ms


def _entries(parts: tuple[tuple[GuardResult, ...], list[_Row], dict[_Key, int]]) -> Entries:
    verdicts, rows, charged = parts
    return verdicts, tuple(
        ResourceResult(key[0], deficit, used + charged.get(key, 0)) for key, deficit, used in rows
    )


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


def _bucket_key(resource: _Resource) -> _Key:
    return resource.bucket_id, resource.window_size_ms, resource.rate_limit


def _tracker_key(entry: Guard | LatencyGuard | ServiceLatencyReport) -> tuple[object, ...]:
    return entry.latency_tracker_id, entry.ttl_ms, entry.max_samples, entry.min_sample_threshold
