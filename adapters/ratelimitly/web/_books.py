"""One judge's counters and its record of grants, safe to use from any thread."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TypeVar

from ratelimitly_core import Limit
from ratelimitly_core.ledger import OwnGrants

_Result = TypeVar("_Result")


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
        self._counts = {field.name: 0 for field in fields(MiddlewareStatistics)}
        # Reentrant, for a finalizer or a signal handler that serves a request of its own.
        self._lock = threading.RLock()

    def statistics(self) -> MiddlewareStatistics:
        return MiddlewareStatistics(**self._counts)

    def count(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def count_grant(self, limits: Sequence[Limit], asked_ms: float, now_ms: float) -> None:
        with self._lock:
            self._counts["granted"] += 1
            grants, self._grants = self._grants or OwnGrants(self._max_buckets), None
            grants.enter(limits, asked_ms=asked_ms, now_ms=now_ms)
            self._grants = grants

    def consult(self, step: Callable[[OwnGrants], _Result]) -> _Result:
        with self._lock:
            grants, self._grants = self._grants or OwnGrants(self._max_buckets), None
            result = step(grants)
            self._grants = grants
        return result
