"""Flow control: how fast one process should push work at a destination.

Nothing here reads a clock or does I/O. Time comes in as `now_ms`, from any monotonic source.
`ratelimitly.sink` has the writers that run it on an event loop or on threads.
"""

from ._breaker import CircuitBreakerRateLimitingStrategy, State
from ._buffer import BufferedRecord as BufferedRecord
from ._buffer import holds_records as holds_records
from ._composition import (
    MetricsEnabledRateLimitingStrategy,
    MultiTierRateLimitingStrategy,
    NoOpRateLimitingStrategy,
    strategy_for_environment,
)
from ._gate import StrategyGate
from ._gradient import GradientRateLimitingStrategy
from ._interfaces import (
    BasicRateLimitingStrategy,
    FlowMetrics,
    RateLimitingStrategy,
    RequestInfo,
    ResultInfo,
    ScalingStrategy,
)
from ._notices import LogNotice as LogNotice
from ._quota import QuotaPolicy
from ._reports import ScenarioReport, ScriptReport, TimelinePoint
from ._scalers import (
    AIMDScalingStrategy,
    ExponentialBackoffScalingStrategy,
    NoOpScalingStrategy,
    PercentileBasedScalingStrategy,
    TCPLikeScalingStrategy,
)
from ._scenarios import Phase, Scenario, ScriptedRequest, built_in_scenarios
from ._tester import RateLimitingStrategyTester
from ._token_bucket import TokenBucketRateLimitingStrategy
from ._windows import (
    AdaptiveRateLimitingStrategy,
    CongestionControlRateLimitingStrategy,
    MovingAverage,
)
from ._writer import SinkWriterMachine
from ._writer_inbox import SinkInbox as SinkInbox
from ._writer_inbox import SinkWaiter as SinkWaiter
from ._writer_values import AskQuota as AskQuota
from ._writer_values import (
    AsyncSinkWriterConfiguration,
    CancelBatch,
    RetryLater,
    SendBatch,
    SinkError,
    SinkStatistics,
)
from ._writer_values import leaves_of as leaves_of

__all__ = [
    "AIMDScalingStrategy",
    "AdaptiveRateLimitingStrategy",
    "AsyncSinkWriterConfiguration",
    "BasicRateLimitingStrategy",
    "CancelBatch",
    "CircuitBreakerRateLimitingStrategy",
    "CongestionControlRateLimitingStrategy",
    "ExponentialBackoffScalingStrategy",
    "FlowMetrics",
    "GradientRateLimitingStrategy",
    "MetricsEnabledRateLimitingStrategy",
    "MovingAverage",
    "MultiTierRateLimitingStrategy",
    "NoOpRateLimitingStrategy",
    "NoOpScalingStrategy",
    "PercentileBasedScalingStrategy",
    "Phase",
    "QuotaPolicy",
    "RateLimitingStrategy",
    "RateLimitingStrategyTester",
    "RequestInfo",
    "ResultInfo",
    "RetryLater",
    "ScalingStrategy",
    "Scenario",
    "ScenarioReport",
    "ScriptReport",
    "ScriptedRequest",
    "SendBatch",
    "SinkError",
    "SinkStatistics",
    "SinkWriterMachine",
    "State",
    "StrategyGate",
    "TCPLikeScalingStrategy",
    "TimelinePoint",
    "TokenBucketRateLimitingStrategy",
    "built_in_scenarios",
    "strategy_for_environment",
]
