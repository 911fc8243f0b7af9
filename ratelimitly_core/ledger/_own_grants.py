"""The one estimator of waits for the service, whose replies carry no reset time.

A token that was granted to this client is back one window later, whoever else uses the bucket. So
once enough of its own tokens have returned, a denied request fits. Where it holds too few, a whole
window is always enough. Forgetting a grant therefore only makes an estimate longer.

A server charges a token at some moment between the question and the reply. A token is entered at
the reply, so it is surely back when this record says so. But it may be back a round trip sooner,
and a denial has then counted without it. So an estimate passes over tokens about to return.
"""

from collections import deque
from collections.abc import Sequence
from math import inf

from ..limits import Limit
from ._tables import EvictingTable
from ._windows import SLOTS, Bucket

# A slower grant is not entered, or one stall would lengthen every later wait.
_SLOWEST_REPLY_MS = 1000
_MOST_GRANTS = 2**17  # about 12 MB
_BATCH_SIZE = 64
_LONGEST_BATCH_MS = 1000


class _OwnBucket(Bucket):
    __slots__ = ("slowest_reply_ms",)

    slowest_reply_ms: float


class OwnGrants:
    """A bounded record of one client's grants, to estimate waits. Only `enter` is thread-safe.

    It knows nothing of other clients' grants, so a wait may be too long, by up to a window.

    Args:
        max_buckets: How many buckets it keeps. Beyond that it forgets the least recently used.
    """

    def __init__(self, max_buckets: int = 16_384) -> None:
        self._buckets: EvictingTable[_OwnBucket] = EvictingTable(max_buckets, _MOST_GRANTS)
        self._batch: deque[tuple[Sequence[Limit], float, float]] = deque(maxlen=64 * _BATCH_SIZE)
        self._batch_ends_ms = -inf

    def enter(self, limits: Sequence[Limit], *, asked_ms: float, now_ms: float) -> bool:
        """Record a grant that was asked for at `asked_ms`, and has just arrived.

        Returns:
            Whether it is time to call `catch_up`.
        """
        self._batch.append((limits, asked_ms, now_ms))
        return len(self._batch) >= _BATCH_SIZE or now_ms >= self._batch_ends_ms

    def catch_up(self, now_ms: float) -> None:
        """Sort the latest grants into their buckets, and free the buckets that have run empty."""
        batch, buckets = self._batch, self._buckets
        while batch:
            limits, asked_ms, granted_ms = batch.popleft()
            reply_ms = granted_ms - asked_ms
            for limit in limits if reply_ms <= _SLOWEST_REPLY_MS else ():
                if not limit.tokens_requested:
                    continue
                bucket = buckets.get(limit.bucket_id)
                if bucket is None:
                    bucket = _OwnBucket(limit.window_size_ms)
                    bucket.slowest_reply_ms = reply_ms
                    bucket.expires_ms = granted_ms + limit.window_size_ms
                    buckets.add(limit.bucket_id, bucket, granted_ms)
                elif reply_ms > bucket.slowest_reply_ms:
                    bucket.slowest_reply_ms = reply_ms
                bucket.charge(limit.tokens_requested, granted_ms)
                buckets.note_growth(granted_ms)
        self._batch_ends_ms = now_ms if buckets.expire(now_ms) else now_ms + _LONGEST_BATCH_MS

    def used(self, limit: Limit, *, now_ms: float) -> int:
        """This client's tokens in a bucket's window."""
        bucket = self._bucket(limit, now_ms)
        return bucket.used(now_ms) if bucket else 0

    def returned_by_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        """When that many of those will be back. If there are fewer, that is a window from now."""
        bucket = self._bucket(limit, now_ms)
        returned_ms = bucket.returned_by_ms(tokens, now_ms) if bucket else inf
        return min(returned_ms, now_ms + limit.window_size_ms)

    def wait_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        """After a reply at `now_ms`: a wait after which the bucket has that many tokens more."""
        bucket = self._bucket(limit, now_ms)
        if bucket is None:
            return limit.window_size_ms
        # This record, like a server's, keeps very many grants only to the nearest slot.
        slot_ms = limit.window_size_ms / SLOTS if limit.rate_limit > SLOTS else 0
        returned_ms = bucket.returned_by_ms(tokens, now_ms + bucket.slowest_reply_ms + slot_ms)
        return min(returned_ms + slot_ms - now_ms, limit.window_size_ms)

    def _bucket(self, limit: Limit, now_ms: float) -> _OwnBucket | None:
        if self._batch:
            self.catch_up(now_ms)
        return self._buckets.get(limit.bucket_id)
