"""One judge's counters and its record of grants, safe to use from any thread."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TypeVar

from ratelimitly_core import Limit
from ratelimitly_core.ledger import OwnGrants

_Result = TypeVar("_Result")

_MOST_UNENTERED = 64


@dataclass(frozen=True, kw_only=True)
class MiddlewareStatistics:
    """One judge's totals in this process. Each request is in one of the first five."""

    exempt: int
    granted: int
    denied: int
    unavailable: int
    invalid: int

    refused: int
    would_refuse: int


class Books:
    """The record is taken out while it is in use, and put back only after a clean end.

    So a nested call finds none and works on an empty one, and a record that an exception caught
    half-way is never seen again.
    """

    def __init__(self, max_buckets: int) -> None:
        self._max_buckets = max_buckets
        self._grants: OwnGrants | None = None
        # Entering many grants at once takes one lock, and finds the processor's caches warm.
        self._unentered: deque[tuple[Sequence[Limit], float, float]] = deque()
        self._counts = {field.name: 0 for field in fields(MiddlewareStatistics)}
        # Reentrant, for a finalizer or a signal handler that serves a request of its own.
        self._lock = threading.RLock()

    def statistics(self) -> MiddlewareStatistics:
        return self.consult(lambda _: MiddlewareStatistics(**self._counts))

    def count(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def count_grant(self, limits: Sequence[Limit], asked_ms: float, now_ms: float) -> None:
        self._unentered.append((tuple(limits), asked_ms, now_ms))
        if len(self._unentered) >= _MOST_UNENTERED:
            self.consult(bool)

    def consult(self, step: Callable[[OwnGrants], _Result]) -> _Result:
        with self._lock:
            grants, self._grants = self._grants, None
            if grants is None:
                grants = OwnGrants(self._max_buckets)
            self._catch_up(grants)
            result = step(grants)
            self._grants = grants
        return result

    def _catch_up(self, grants: OwnGrants) -> None:
        while self._unentered:
            limits, asked_ms, now_ms = self._unentered.popleft()
            self._counts["granted"] += 1
            grants.enter(limits, asked_ms=asked_ms, now_ms=now_ms)
