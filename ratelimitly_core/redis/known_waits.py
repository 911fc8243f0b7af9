"""What the latest replies say of when full buckets will have room, for a waiting room.

It knows of no grants. So to the room every token is another's, which a refund may bring back at
any moment: the room polls, more and more slowly, and never sleeps past the time that is known.
"""

from collections import OrderedDict
from collections.abc import Callable
from math import inf

from ..limits import Limit

_MOST_BUCKETS = 16_384


class KnownWaits:
    """Any thread may use it."""

    def __init__(self, now_ms: Callable[[], float], is_wanted: Callable[[], bool]) -> None:
        self._now_ms = now_ms
        self._is_wanted = is_wanted
        self._returns: OrderedDict[bytes, tuple[float, float]] = OrderedDict()

    def note(self, limit: Limit, tokens: float, wait_ms: float) -> None:
        """That many of the bucket's tokens will be back after this wait."""
        if self._is_wanted() and wait_ms < inf:
            self._returns[limit.bucket_id] = tokens, self._now_ms() + wait_ms
            if len(self._returns) > _MOST_BUCKETS:
                self._returns.popitem(last=False)

    def used(self, limit: Limit, *, now_ms: float) -> int:
        return 0

    def returned_by_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        known_tokens, at_ms = self._returns.get(limit.bucket_id, (0, 0))
        return at_ms if tokens <= known_tokens else now_ms + limit.window_size_ms

    def wait_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        return max(1, self.returned_by_ms(limit, tokens, now_ms=now_ms) - now_ms)
