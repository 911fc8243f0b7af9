"""A fixed rate, with bursts."""

import math

from . import _checks
from ._in_flight import InFlight
from ._interfaces import RequestInfo, ResultInfo


class TokenBucketRateLimitingStrategy:
    """Holds up to `max_tokens`, gains `refill_rate` a second, and spends one for each message.

    It starts full. A request that starts although blocked leaves a debt, which refills pay off
    first. A batch above `max_tokens` could never start, so it raises `ValueError`.
    """

    def __init__(self, max_tokens: int, refill_rate: float) -> None:
        self._capacity = _checks.integer("max_tokens", max_tokens)
        self._rate = _checks.positive("refill_rate", refill_rate)
        self._in_flight = InFlight()
        # The level is derived from the last moment at which the bucket was full, rather than
        # accumulated, so no fraction of a token is ever rounded away.
        self._full_at_ms = 0.0
        self._spent = 0

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self._tokens_needed(request)
        if self.get_max_batch_size(now_ms) == self._capacity:
            self._full_at_ms, self._spent = now_ms, 0
        self._spent += request.batch_size
        self._in_flight.start(request, now_ms)

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self._in_flight.finish(result)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return self._tokens_needed(request) > self.get_max_batch_size(now_ms)

    def get_max_batch_size(self, now_ms: float) -> int:
        refilled = math.floor(max(0.0, now_ms - self._full_at_ms) * self._rate / 1000)
        return max(0, self._capacity - max(0, self._spent - refilled))

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        if not self.should_block(request, now_ms):
            return None
        refill = self._tokens_needed(request) + self._spent - self._capacity
        ready_ms = self._full_at_ms + refill * 1000 / self._rate
        # Rounding can leave that a hair early, and a caller woken then would spin.
        nudge = math.ulp(ready_ms)
        while self.should_block(request, ready_ms):
            ready_ms += nudge
            nudge *= 2
        return ready_ms

    def _tokens_needed(self, request: RequestInfo) -> int:
        if request.batch_size > self._capacity:
            raise ValueError(
                f"batch_size {request.batch_size} is above max_tokens ({self._capacity}) and could "
                "never start: keep batches within get_max_batch_size(), or raise max_tokens"
            )
        return max(1, request.batch_size)
