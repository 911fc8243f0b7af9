"""The bookkeeping that every strategy, and every caller of one, needs."""

import math

from ._interfaces import BasicRateLimitingStrategy, RequestInfo, ResultInfo, ready_time
from ._notices import LogNotice, Notice

_STALL_MS = 10_000


class NotInFlight(ValueError):
    """A strategy was told of the end of a request that it doesn't count as open."""


class InFlight:
    """Counts open requests, and tells those begun before the last `mark` from those after."""

    def __init__(self) -> None:
        self.requests = 0
        self.messages = 0
        self._by_size: dict[int, int] = {}
        self._marked_ms = float("-inf")
        self._stale = 0
        # Clocks are coarse: requests may start on both sides of a mark in the same instant.
        self._stale_at_mark = 0
        self._last_start_ms = float("-inf")
        self._open_from_last_start = 0

    def start(self, request: RequestInfo, now_ms: float) -> None:
        size = request.batch_size
        self._count(size, 1)
        if now_ms != self._last_start_ms:
            self._last_start_ms, self._open_from_last_start = now_ms, 0
        self._open_from_last_start += 1

    def finish(self, result: ResultInfo) -> bool:
        """Free the request's slot, and return whether it began after the last mark."""
        size = result.batch_size
        if not self._by_size.get(size):
            raise NotInFlight(
                f"no request with batch_size {size} is in flight: "
                "call register_in_flight_request once for each completion, with the same size"
            )
        self._count(size, -1)
        if not self._by_size[size]:
            del self._by_size[size]
        if result.started_ms == self._last_start_ms:
            self._open_from_last_start -= 1

        if result.started_ms is None:
            stale = self._stale > 0
        elif result.started_ms == self._marked_ms:
            stale = self._stale_at_mark > 0
            self._stale_at_mark -= 1
        else:
            stale = result.started_ms < self._marked_ms
        self._stale -= stale
        return not stale

    def _count(self, size: int, change: int) -> None:
        of_size = self._by_size.get(size, 0) + change
        totals = self.requests + change, self.messages + change * size
        # One statement without a call, so that an interrupt can't leave the counts at odds.
        self._by_size[size], (self.requests, self.messages) = of_size, totals

    def mark(self, now_ms: float) -> None:
        """Make every open request stale."""
        self._marked_ms = now_ms
        self._stale = self.requests
        self._stale_at_mark = self._open_from_last_start if self._last_start_ms == now_ms else 0


class StallWarning:
    """Says, once, that a polled strategy goes on blocking one message with nothing in flight.

    Nothing tells such a block from a long one that will end, so it is no error.
    """

    def __init__(self, strategy: BasicRateLimitingStrategy, notices: list[Notice]) -> None:
        self._name = type(strategy).__name__
        self._notices = notices
        self._since_ms = math.inf
        self._has_warned = False

    def note_block(self, now_ms: float) -> None:
        self._since_ms = min(self._since_ms, now_ms)
        if now_ms >= self._since_ms + _STALL_MS and not self._has_warned:
            self._has_warned = True
            text = (
                f"{self._name} has blocked even a batch of 1 for {_STALL_MS // 1000} s with "
                "nothing in flight, so the wait may never end: have should_block admit one, or "
                "add a ready_at_ms that says when the block ends"
            )
            self._notices.append(LogNotice(text))

    def reset(self) -> None:
        self._since_ms = math.inf


def wake_time(
    strategy: BasicRateLimitingStrategy, request: RequestInfo, in_flight: int, now_ms: float
) -> float:
    """When to ask again about a blocked request; infinity if only a completion can free it."""
    ready_ms = ready_time(strategy, request, now_ms)
    if ready_ms is not None and ready_ms > now_ms:
        return ready_ms
    if in_flight:
        return math.inf
    raise RuntimeError(
        f"{type(strategy).__name__} blocks a batch of {request.batch_size} with nothing in flight "
        "and no future ready_at_ms, so the wait would never end: give each writer a strategy of "
        "its own, and have ready_at_ms say when a block ends"
    )
