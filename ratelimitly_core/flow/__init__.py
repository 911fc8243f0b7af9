"""Flow control: how fast one process should push work at a destination.

Nothing here reads a clock or does I/O. Time comes in as `now_ms`, from any monotonic source.
`ratelimitly.sink` has the writers that run it on an event loop or on threads.
"""

from ._breaker import CircuitBreakerRateLimitingStrategy, State
from ._composition import (
    MetricsEnabledRateLimitingStrategy,
    MultiTierRateLimitingStrategy,
    NoOpRateLimitingStrategy,
    strategy_for_environment,
)
from ._interfaces import FlowMetrics, RateLimitingStrategy, RequestInfo, ResultInfo, ScalingStrategy
from ._scalers import (
    AIMDScalingStrategy,
    ExponentialBackoffScalingStrategy,
    PercentileBasedScalingStrategy,
    TCPLikeScalingStrategy,
)
from ._token_bucket import TokenBucketRateLimitingStrategy
from ._windows import (
    AdaptiveRateLimitingStrategy,
    CongestionControlRateLimitingStrategy,
    MovingAverage,
)

__all__ = [
    "AIMDScalingStrategy",
    "AdaptiveRateLimitingStrategy",
    "CircuitBreakerRateLimitingStrategy",
    "CongestionControlRateLimitingStrategy",
    "ExponentialBackoffScalingStrategy",
    "FlowMetrics",
    "MetricsEnabledRateLimitingStrategy",
    "MovingAverage",
    "MultiTierRateLimitingStrategy",
    "NoOpRateLimitingStrategy",
    "PercentileBasedScalingStrategy",
    "RateLimitingStrategy",
    "RequestInfo",
    "ResultInfo",
    "ScalingStrategy",
    "State",
    "TCPLikeScalingStrategy",
    "TokenBucketRateLimitingStrategy",
    "strategy_for_environment",
]
