"""What a replica remembers: buckets, latency trackers and its recent answers."""

from collections import deque
from heapq import heappop, heappush, heapreplace
from typing import Generic, Protocol, TypeVar

# Up to this many grants a bucket is exact. Later ones share slots of this fraction of the window.
_SLOTS = 1024

# An id, and then the settings that were sent with it.
Key = tuple[bytes, int, *tuple[int, ...]]


class Bucket:
    """A sliding window. A token counts from its grant until one window later."""

    __slots__ = ("_grants", "_used", "_window_ms", "expires_ms")

    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        self._grants: deque[tuple[float, int]] = deque()
        self._used = 0
        self.expires_ms = 0.0

    def used(self, now_ms: float) -> int:
        grants = self._grants
        while grants and grants[0][0] <= now_ms:
            self._used -= grants.popleft()[1]
        return self._used

    def charge(self, tokens: int, now_ms: float) -> None:
        grants = self._grants
        self._used += tokens
        self.expires_ms = expires_ms = now_ms + self._window_ms
        if len(grants) >= _SLOTS:
            # Merged tokens leave with the newest of them, so the limit is never exceeded.
            slot_ms = self._window_ms / _SLOTS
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


class _Expiring(Protocol):
    expires_ms: float


_Item = TypeVar("_Item", bound=_Expiring)


class Table(Generic[_Item]):
    """Items under a quota, each dropped once it has been idle until its `expires_ms`."""

    def __init__(self, quota: int) -> None:
        self.items: dict[Key, _Item] = {}
        self._quota = quota
        # One entry an item, moved only when it comes due: using an item doesn't touch the heap.
        self._checks: list[tuple[float, Key]] = []

    @property
    def room(self) -> int:
        return self._quota - len(self.items)

    def add(self, key: Key, item: _Item) -> None:
        self.items[key] = item
        heappush(self._checks, (item.expires_ms, key))

    def expire(self, now_ms: float) -> None:
        checks = self._checks
        while checks and checks[0][0] <= now_ms:
            key = checks[0][1]
            expires_ms = self.items[key].expires_ms
            if expires_ms <= now_ms:
                heappop(checks)
                del self.items[key]
            else:
                heapreplace(checks, (expires_ms, key))


class Answers:
    """Reply PDUs by request id, each for its request's dedup TTL."""

    def __init__(self) -> None:
        self._by_id: dict[bytes, tuple[float, bytes]] = {}
        # In order of arrival: an expired answer waits behind the others for at most one TTL.
        self._arrivals: deque[tuple[float, bytes]] = deque()

    def __len__(self) -> int:
        return len(self._by_id)

    def recall(self, request_id: bytes, now_ms: float) -> bytes | None:
        answer = self._by_id.get(request_id)
        return answer[1] if answer is not None and now_ms < answer[0] else None

    def remember(self, request_id: bytes, pdu: bytes, expires_ms: float) -> None:
        self._by_id[request_id] = expires_ms, pdu
        self._arrivals.append((expires_ms, request_id))

    def expire(self, now_ms: float) -> None:
        arrivals = self._arrivals
        while arrivals and arrivals[0][0] <= now_ms:
            request_id = arrivals.popleft()[1]
            if self.recall(request_id, now_ms) is None:  # else the id has been used again
                self._by_id.pop(request_id, None)
