"""Two ways to keep a bounded number of buckets or trackers."""

from collections import OrderedDict
from collections.abc import Callable
from heapq import heappop, heappush, heapreplace
from math import inf
from typing import Generic, Protocol, TypeVar

# An id, and then the settings that were sent with it.
Key = tuple[bytes, int, *tuple[int, ...]]

# A crowd that came together also expires together. No one call pays for all of it.
_EXPIRIES_AT_ONCE = 256


class _Expiring(Protocol):
    expires_ms: float


_Item = TypeVar("_Item", bound=_Expiring)


class QuotaTable(Generic[_Item]):
    """Keeps each item until it has been idle to its `expires_ms`, and has no room meanwhile."""

    def __init__(self, quota: int) -> None:
        self._items: dict[Key, _Item] = {}
        self._quota = quota
        # One entry an item, moved only when it comes due: using an item doesn't touch the heap.
        self._checks: list[tuple[float, Key]] = []
        self._expired_by_ms = -inf

    def __len__(self) -> int:
        """Without the items that have expired and are yet to be dropped."""
        if self._checks and self._checks[0][0] <= self._expired_by_ms:
            return sum(item.expires_ms > self._expired_by_ms for item in self._items.values())
        return len(self._items)

    def get(self, key: Key) -> _Item | None:
        return self._items.get(key)

    def has_room_for(self, count: int) -> bool:
        return len(self._items) + count <= self._quota

    def add(self, key: Key, item: _Item) -> None:
        self._items[key] = item
        heappush(self._checks, (item.expires_ms, key))

    def expire(self, now_ms: float) -> None:
        self._expired_by_ms = now_ms
        checks = self._checks
        for _ in range(_EXPIRIES_AT_ONCE):
            if not checks or checks[0][0] > now_ms:
                return
            key = checks[0][1]
            expires_ms = self._items[key].expires_ms
            if expires_ms <= now_ms:
                heappop(checks)
                del self._items[key]
            else:
                heapreplace(checks, (expires_ms, key))


class RecentTable(Generic[_Item]):
    """Always has room, as it forgets the item that was least recently used."""

    def __init__(self, capacity: int) -> None:
        self._items: OrderedDict[Key, _Item] = OrderedDict()
        self._capacity = capacity

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Key) -> _Item | None:
        item = self._items.get(key)
        if item is not None:
            self._items.move_to_end(key)  # so a caller who is being denied stays known
        return item

    def has_room_for(self, count: int) -> bool:
        return True

    def add(self, key: Key, item: _Item) -> None:
        self._items[key] = item
        if len(self._items) > self._capacity:
            self._items.popitem(last=False)

    def shrink(self, total: int, size_of: Callable[[_Item], int]) -> None:
        excess = sum(map(size_of, self._items.values())) - total
        while excess > 0:
            excess -= size_of(self._items.popitem(last=False)[1])

    def expire(self, now_ms: float) -> None:
        items = self._items
        for _ in range(_EXPIRIES_AT_ONCE):
            if not items or next(iter(items.values())).expires_ms > now_ms:
                return
            items.popitem(last=False)
