"""Taking on a user's strategy, which may have only Flink's four methods."""

from typing import cast

from ._interfaces import BasicRateLimitingStrategy, RateLimitingStrategy, RequestInfo, ResultInfo


class Polled(RateLimitingStrategy):
    """Gives `inner` the protocol's own `ready_at_ms`, which asks again at intervals."""

    def __init__(self, inner: BasicRateLimitingStrategy) -> None:
        self.inner = inner

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self.inner.register_in_flight_request(request, now_ms)

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self.inner.register_completed_request(result, now_ms)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return self.inner.should_block(request, now_ms)

    def get_max_batch_size(self, now_ms: float) -> int:
        return self.inner.get_max_batch_size(now_ms)


def checked_strategy(field: str, value: BasicRateLimitingStrategy) -> RateLimitingStrategy:
    """Check an argument that should be a strategy, and return one with all five methods."""
    if isinstance(value, type) or not isinstance(value, BasicRateLimitingStrategy):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(
            f"{field} must be a RateLimitingStrategy, not {found}: pass an object with "
            "register_in_flight_request, register_completed_request, should_block and "
            "get_max_batch_size"
        )
    return cast(RateLimitingStrategy, value) if hasattr(value, "ready_at_ms") else Polled(value)
