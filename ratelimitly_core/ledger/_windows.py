"""One bucket, and one latency tracker."""

from bisect import bisect_left, insort
from collections import deque
from math import inf

from ..settling import MOST_WINDOWS_OWED, Spent

# Up to this many grants a bucket is exact. Later ones share slots of this fraction of the window.
SLOTS = 1024


class Bucket:
    """A sliding window. A token counts from its grant until one window later.

    No call stands between a change to the grants and the change to their total. Python runs a
    signal handler only after a call or at a loop, so its exception can't leave the two at odds.
    """

    __slots__ = ("_grants", "_owed", "_used", "_window_ms", "expires_ms")

    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        # When each grant's tokens return, and how many. An empty deque is ten times as large.
        self._grants: list[tuple[float, int]] = []
        self._used = 0
        # Spent beyond the limit. Tokens that return are taken again until this is paid.
        self._owed = 0
        self.expires_ms = 0.0

    def size(self, now_ms: float) -> int:
        self.used(now_ms)
        return len(self._grants)

    def used(self, now_ms: float) -> int:
        grants = self._grants
        while grants and grants[0][0] <= now_ms:
            returned_ms, tokens = grants[0]
            paid = min(tokens, self._owed)
            del grants[0]
            self._used -= tokens - paid
            if paid:
                self._owed -= paid
                grants.append((returned_ms + self._window_ms, paid))
        return self._used

    def returned_by_ms(self, tokens: float, after_ms: float) -> float:
        """When that many tokens will have come free after `after_ms`, or else infinity."""
        windows = 0.0
        if self._owed:
            windows, tokens = divmod(tokens + self._owed - 1, self._used)
            tokens += 1
        for returns_ms, returning in self._grants:
            if returns_ms > after_ms:
                tokens -= returning
                if tokens <= 0:
                    return returns_ms + windows * self._window_ms
        return inf

    def charge(self, tokens: int, now_ms: float) -> None:
        grants = self._grants
        used = self.used(now_ms) + tokens
        returns_ms = now_ms + self._window_ms
        if returns_ms > self.expires_ms:
            self.expires_ms = returns_ms
        if len(grants) < SLOTS:
            self._used = used
            insort(grants, (returns_ms, tokens))  # replies overtake each other
            return
        # Merged tokens leave with the newest of them, so the limit is never exceeded.
        last_ms, last_tokens = grants[-1]
        returns_ms, slot_ms = max(returns_ms, last_ms), self._window_ms / SLOTS
        self._used = used
        if last_ms // slot_ms == returns_ms // slot_ms:
            grants[-1] = returns_ms, last_tokens + tokens
        else:
            grants.append((returns_ms, tokens))

    def spend(self, tokens: int, rate_limit: int, now_ms: float) -> Spent:
        """Charge what fits, and carry the rest into later windows."""
        fitting = min(tokens, max(0, rate_limit - self.used(now_ms)))
        carried = min(tokens - fitting, MOST_WINDOWS_OWED * rate_limit - self._owed)
        if fitting:
            self.charge(fitting, now_ms)
        if carried:
            self.expires_ms = now_ms + (1 + MOST_WINDOWS_OWED) * self._window_ms
            self._owed += carried
        if fitting + carried < tokens:
            return "unpaid"
        return "carried" if carried else "charged"

    def refund(self, tokens: int, granted_ms: float, now_ms: float) -> None:
        """Take back some of the tokens that were granted then, unless they have returned."""
        grants, returns_ms = self._grants, granted_ms + self._window_ms
        self.used(now_ms)
        left = tokens if returns_ms > now_ms else 0
        # The grant may have been merged into a later one, or share its instant with others.
        at = bisect_left(grants, (returns_ms,))
        while left and at < len(grants):
            entry_ms, held = grants[at]
            taken = min(left, held)
            paid = min(taken, self._owed)
            left -= taken
            grants[at : at + 1] = [(entry_ms, held - taken)] if taken < held else []
            self._used -= taken - paid
            if paid:
                self._owed -= paid
                grants.append((now_ms + self._window_ms, paid))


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
        self._added += 1
        candidates.append((self._added, latency_ms))
        self.expires_ms = now_ms + self._ttl_ms
        self._expiries.append(self.expires_ms)
        self._forget(now_ms)

    def latency_ms(self, min_samples: int, now_ms: float) -> int:
        self._forget(now_ms)
        is_known = self._candidates and len(self._expiries) >= max(1, min_samples)
        return self._candidates[0][1] if is_known else 0

    def passes_by_ms(self, min_samples: int) -> float:
        """When too few of the samples will be left to fail a guard that they fail now."""
        return self._expiries[-max(1, min_samples)]

    def size(self, now_ms: float) -> int:
        return len(self._expiries)

    def _forget(self, now_ms: float) -> None:
        expiries, candidates = self._expiries, self._candidates
        while expiries and expiries[0] <= now_ms:
            expiries.popleft()
        while candidates and candidates[0][0] <= self._added - len(expiries):
            candidates.popleft()
