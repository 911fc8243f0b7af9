"""Telling requests that hang from those that the destination is working on."""

from collections import OrderedDict

from ._interfaces import ResultInfo


class Overdue:
    """Counts the open requests that much younger ones have overtaken."""

    def __init__(self) -> None:
        self.requests = self.messages = 0
        # How many requests of each start time and size, oldest first.
        self._on_time: OrderedDict[tuple[float, int], int] = OrderedDict()
        self._overdue: OrderedDict[tuple[float, int], int] = OrderedDict()

    def start(self, size: int, now_ms: float) -> None:
        self._on_time[now_ms, size] = self._on_time.get((now_ms, size), 0) + 1

    def mark_overdue(self, started_before_ms: float) -> None:
        while self._on_time and next(iter(self._on_time))[0] < started_before_ms:
            key, count = self._on_time.popitem(last=False)
            self._overdue[key] = self._overdue.get(key, 0) + count
            self.requests += count
            self.messages += count * key[1]

    def finish(self, result: ResultInfo) -> bool:
        """Forget an open request, and return whether it was overdue."""
        size = result.batch_size
        key = None if result.started_ms is None else (result.started_ms, size)
        if key is None or not (key in self._on_time or key in self._overdue):
            # Without a known start time, it is taken for the oldest of its size.
            both = (self._overdue, self._on_time)
            key = next(each for requests in both for each in requests if each[1] == size)
        is_overdue = key in self._overdue
        requests = self._overdue if is_overdue else self._on_time
        requests[key] -= 1
        if not requests[key]:
            del requests[key]
        self.requests -= is_overdue
        self.messages -= size * is_overdue
        return is_overdue
