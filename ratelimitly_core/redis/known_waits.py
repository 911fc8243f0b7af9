"""What the latest replies say of when full buckets will have room, for a waiting room.

It knows of no grants. So to the room every token is another's, which a refund may bring back at
any moment: the room polls, more and more slowly, and never sleeps past the time that is known.
"""

from collections import OrderedDict
from math import inf

from ..limits import Limit
from .decision import Reply

_MOST_BUCKETS = 16_384


class KnownWaits:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._returns: OrderedDict[bytes, tuple[float, float]] = OrderedDict()

    def note(self, reply: Reply, *, now_ms: float) -> None:
        for limit, _, missing, wait_ms, _ in reply.buckets():
            if 0 < wait_ms < inf:
                self._returns[limit.bucket_id] = missing, now_ms + wait_ms
                if len(self._returns) > _MOST_BUCKETS:
                    self._returns.popitem(last=False)

    def used(self, limit: Limit, *, now_ms: float) -> int:
        return 0

    def returned_by_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        known_tokens, at_ms = self._returns.get(limit.bucket_id, (0, 0))
        return at_ms if tokens <= known_tokens else now_ms + limit.window_size_ms

    def wait_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        return max(1, self.returned_by_ms(limit, tokens, now_ms=now_ms) - now_ms)
