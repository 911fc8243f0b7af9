"""Keeping a bounded number of buckets or trackers."""

from collections import OrderedDict
from heapq import heappop, heappush, heapreplace
from math import inf
from typing import Any, Generic, Protocol, TypeVar

# A crowd that came together also expires together. No one call pays for all of it.
_EXPIRIES_AT_ONCE = 256


class _Expiring(Protocol):
    expires_ms: float

    def size(self, now_ms: float) -> int: ...


_Item = TypeVar("_Item", bound=_Expiring)


class Table(Generic[_Item]):
    """Keeps each item until it has been idle to its `expires_ms`, and has no room meanwhile."""

    evictions = 0

    def __init__(self, capacity: int) -> None:
        self._items: dict[Any, _Item] = {}
        self._capacity = capacity
        # When to look at each item. Using or removing an item doesn't touch this heap.
        self._checks: list[tuple[float, Any]] = []
        self._expired_by_ms = -inf

    def __len__(self) -> int:
        """Without the items that have expired and are yet to be dropped."""
        if self._checks and self._checks[0][0] <= self._expired_by_ms:
            return sum(item.expires_ms > self._expired_by_ms for item in self._items.values())
        return len(self._items)

    def get(self, key: object) -> _Item | None:
        return self._items.get(key)

    def has_room_for(self, count: int, now_ms: float) -> bool:
        while len(self._items) + count > self._capacity and self.expire(now_ms):
            pass
        return len(self._items) + count <= self._capacity

    def add(self, key: object, item: _Item, now_ms: float) -> None:
        if len(self._checks) > 2 * len(self._items) + _EXPIRIES_AT_ONCE:  # most were removed
            self._checks = sorted((each.expires_ms, its) for its, each in self._items.items())
        heappush(self._checks, (item.expires_ms, key))
        self._items[key] = item

    def remove(self, key: object) -> None:
        self._items.pop(key, None)

    def note_growth(self, now_ms: float) -> None:
        """One of the items has a new entry."""

    def expire(self, now_ms: float) -> bool:
        """Drop some of the items that have expired. Returns whether there may be more."""
        self._expired_by_ms = now_ms
        checks, left = self._checks, _EXPIRIES_AT_ONCE
        while checks and checks[0][0] <= now_ms:
            if not left:
                return True
            left -= 1
            key = checks[0][1]
            item = self._items.get(key)
            if item is not None and item.expires_ms > now_ms:
                heapreplace(checks, (item.expires_ms, key))
            else:
                self.remove(key)
                heappop(checks)
        return False


class EvictingTable(Table[_Item]):
    """Always has room: once nothing has expired, it drops the item least recently used.

    It does the same to keep the items' entries, all together, to about `most_entries`.
    """

    _items: OrderedDict[Any, _Item]

    def __init__(self, capacity: int, most_entries: float = inf) -> None:
        super().__init__(capacity)
        self._items = OrderedDict()
        self._most_entries = most_entries
        self._entries_until_count = most_entries / 4

    def get(self, key: object) -> _Item | None:
        item = self._items.get(key)
        if item is not None:
            self._items.move_to_end(key)  # so a caller who is being denied stays known
        return item

    def has_room_for(self, count: int, now_ms: float) -> bool:
        return True

    def add(self, key: object, item: _Item, now_ms: float) -> None:
        super().add(key, item, now_ms)
        while not super().has_room_for(0, now_ms):
            self._evict(now_ms)

    def note_growth(self, now_ms: float) -> None:
        self._entries_until_count -= 1
        if self._entries_until_count <= 0:
            self._entries_until_count = self._most_entries / 4
            excess = sum(item.size(now_ms) for item in self._items.values()) - self._most_entries
            while excess > 0:
                excess -= self._evict(now_ms)

    def _evict(self, now_ms: float) -> int:
        size = self._items.popitem(last=False)[1].size(now_ms)
        self.evictions += size > 0
        return size
