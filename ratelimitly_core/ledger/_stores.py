"""One bucket, and one latency tracker."""

from bisect import insort
from collections import deque
from math import inf

# Up to this many grants a bucket is exact. Later ones share slots of this fraction of the window.
SLOTS = 1024


class Bucket:
    """A sliding window. A token counts from its grant until one window later."""

    __slots__ = ("_grants", "_used", "_window_ms", "expires_ms")

    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        # When each grant's tokens return, and how many. An empty deque is ten times as large.
        self._grants: list[tuple[float, int]] = []
        self._used = 0
        self.expires_ms = 0.0

    def grant_count(self) -> int:
        return len(self._grants)

    def used(self, now_ms: float) -> int:
        grants = self._grants
        while grants and grants[0][0] <= now_ms:
            self._used -= grants.pop(0)[1]
        return self._used

    def returned_by_ms(self, tokens: float, now_ms: float) -> float:
        """When that many of the tokens in use will have returned. Infinity if there are fewer."""
        self.used(now_ms)
        for returns_ms, returning in self._grants:
            tokens -= returning
            if tokens <= 0:
                return returns_ms
        return inf

    def charge(self, tokens: int, now_ms: float) -> None:
        grants = self._grants
        self._used = self.used(now_ms) + tokens
        expires_ms = now_ms + self._window_ms
        if grants and expires_ms < self.expires_ms:  # replies overtake each other
            if len(grants) < SLOTS:
                insort(grants, (expires_ms, tokens))
                return
            expires_ms = self.expires_ms
        self.expires_ms = expires_ms
        if len(grants) >= SLOTS:
            # Merged tokens leave with the newest of them, so the limit is never exceeded.
            slot_ms = self._window_ms / SLOTS
            if grants[-1][0] // slot_ms == expires_ms // slot_ms:
                tokens += grants.pop()[1]
        grants.append((expires_ms, tokens))


class Tracker:
    """The minimum of the newest latency samples."""

    __slots__ = ("_added", "_candidates", "_expiries", "_ttl_ms", "expires_ms")

    def __init__(self, ttl_ms: int, capacity: int) -> None:
        self._ttl_ms = ttl_ms
        self._expiries: deque[float] = deque(maxlen=capacity)
        # (sample number, latency) of each sample that no later one undercuts, so both ascend.
        self._candidates: deque[tuple[int, int]] = deque()
        self._added = 0
        self.expires_ms = 0.0

    def add(self, latency_ms: int, now_ms: float) -> None:
        candidates = self._candidates
        while candidates and candidates[-1][1] >= latency_ms:
            candidates.pop()
        candidates.append((self._added, latency_ms))
        self._added += 1
        self.expires_ms = now_ms + self._ttl_ms
        self._expiries.append(self.expires_ms)
        self._forget(now_ms)

    def latency_ms(self, min_samples: int, now_ms: float) -> int:
        self._forget(now_ms)
        return self._candidates[0][1] if len(self._expiries) >= max(1, min_samples) else 0

    def _forget(self, now_ms: float) -> None:
        expiries, candidates = self._expiries, self._candidates
        while expiries and expiries[0] <= now_ms:
            expiries.popleft()
        while candidates and candidates[0][0] < self._added - len(expiries):
            candidates.popleft()
