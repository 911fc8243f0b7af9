"""Strategies made of other strategies, or of none."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from . import _checks
from ._breaker import CircuitBreakerRateLimitingStrategy
from ._in_flight import InFlight
from ._interfaces import (
    ANY_SIZE,
    BasicRateLimitingStrategy,
    FlowMetrics,
    RateLimitingStrategy,
    RequestInfo,
    ResultInfo,
    checked_strategy,
    ready_time,
)
from ._notices import notify
from ._scalers import AIMDScalingStrategy
from ._windows import CongestionControlRateLimitingStrategy


class NoOpRateLimitingStrategy:
    """Never blocks. A sink writer still keeps to its own `max_in_flight_requests`."""

    def __init__(self) -> None:
        self._in_flight = InFlight()

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self._in_flight.start(request, now_ms)

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self._in_flight.finish(result)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return False

    def get_max_batch_size(self, now_ms: float) -> int:
        return ANY_SIZE

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        return None


class MultiTierRateLimitingStrategy:
    """Lets a request start when every one of `strategies` does, so always if there are none.

    Their order doesn't matter.
    """

    def __init__(self, *strategies: BasicRateLimitingStrategy) -> None:
        tiers = [checked_strategy("each of strategies", strategy) for strategy in strategies]
        self._tiers = tiers or [NoOpRateLimitingStrategy()]
        parts = [id(part) for part in parts_of(self)]
        if len(set(parts)) < len(parts):
            raise ValueError(
                "strategies holds one instance twice, which would count each request twice: "
                "list it once"
            )

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        # A tier that can never take this request raises here, before any tier has counted it.
        for tier in self._tiers:
            ready_time(tier, request, now_ms)
        self._tell_all(lambda tier: tier.register_in_flight_request(request, now_ms))

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self._tell_all(lambda tier: tier.register_completed_request(result, now_ms))

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return bool(self._blocking(request, now_ms))

    def get_max_batch_size(self, now_ms: float) -> int:
        return min(tier.get_max_batch_size(now_ms) for tier in self._tiers)

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        times = [ready_time(tier, request, now_ms) for tier in self._blocking(request, now_ms)]
        known = [time for time in times if time is not None]
        # While one tier waits for a completion, time alone unblocks nothing.
        return max(known, default=None) if len(known) == len(times) else None

    def _blocking(self, request: RequestInfo, now_ms: float) -> list[BasicRateLimitingStrategy]:
        return [tier for tier in self._tiers if tier.should_block(request, now_ms)]

    def _tell_all(self, tell: Callable[[BasicRateLimitingStrategy], None]) -> None:
        with ExitStack() as stack:  # reaches every tier even if one raises
            for tier in reversed(self._tiers):
                stack.callback(tell, tier)


class MetricsEnabledRateLimitingStrategy:
    """Decides as `delegate` does, and reports to `metrics`.

    - `requests_allowed`, a counter: requests started.
    - `requests_blocked`, a counter: requests that had to wait, however often they asked.
    - `current_batch_size`, a gauge: the delegate's maximum batch.
    - `request_latency`, a histogram: milliseconds from start to completion.

    Behind a gate or a writer, an exception from `metrics` is only logged.
    """

    def __init__(self, delegate: BasicRateLimitingStrategy, metrics: FlowMetrics) -> None:
        self._delegate = checked_strategy("delegate", delegate)
        self._metrics = _checks.instance("metrics", metrics, FlowMetrics)
        self._wait_is_counted = False

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self._delegate.register_in_flight_request(request, now_ms)
        self._wait_is_counted = False
        notify(request, lambda: self._metrics.increment("requests_allowed"))
        self._report_max_batch(request, now_ms)

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self._delegate.register_completed_request(result, now_ms)
        latency_ms = result.latency_ms(now_ms)
        if result.is_sample and latency_ms is not None:
            notify(result, lambda: self._metrics.observe("request_latency", latency_ms))
        self._report_max_batch(result, now_ms)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        blocked = self._delegate.should_block(request, now_ms)
        if blocked and not self._wait_is_counted:
            self._wait_is_counted = True
            notify(request, lambda: self._metrics.increment("requests_blocked"))
        return blocked

    def get_max_batch_size(self, now_ms: float) -> int:
        return self._delegate.get_max_batch_size(now_ms)

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        return ready_time(self._delegate, request, now_ms)

    def _report_max_batch(self, about: RequestInfo | ResultInfo, now_ms: float) -> None:
        size = self._delegate.get_max_batch_size(now_ms)
        notify(about, lambda: self._metrics.set_gauge("current_batch_size", size))


def parts_of(strategy: BasicRateLimitingStrategy) -> Iterator[BasicRateLimitingStrategy]:
    """A strategy and all those inside it, at any depth of tiers and wrappers."""
    yield strategy
    if isinstance(strategy, MultiTierRateLimitingStrategy):
        for tier in strategy._tiers:
            yield from parts_of(tier)
    elif isinstance(strategy, MetricsEnabledRateLimitingStrategy):
        yield from parts_of(strategy._delegate)


def end_wait(strategy: BasicRateLimitingStrategy) -> None:
    """The blocked request has given up, so the next one that is blocked counts in the metrics."""
    for part in parts_of(strategy):
        if isinstance(part, MetricsEnabledRateLimitingStrategy):
            part._wait_is_counted = False


_ENVIRONMENTS: dict[str, Callable[[], RateLimitingStrategy]] = {
    "production": lambda: MultiTierRateLimitingStrategy(
        CongestionControlRateLimitingStrategy(100, 50, AIMDScalingStrategy(2000, 5, 0.7)),
        CircuitBreakerRateLimitingStrategy(20, 60_000, 10, counts="round_trips"),
    ),
    "staging": lambda: CongestionControlRateLimitingStrategy(
        50, 25, AIMDScalingStrategy(1000, 10, 0.6)
    ),
    "development": NoOpRateLimitingStrategy,
    "default": lambda: CongestionControlRateLimitingStrategy(
        50, 100, AIMDScalingStrategy(1000, 10, 0.5)
    ),
}


def strategy_for_environment(name: str) -> RateLimitingStrategy:
    """A new preset strategy for "production", "staging", "development" or "default".

    Letter case is ignored. Any other name warns, and gets the default. "development" never blocks.
    The others are congestion control with AIMD:

    - "production": 100 requests, and a window from 50 up to 2,000 that gains 5 or is multiplied by
      0.7. A breaker opens for 60 s after 20 round trips without a delivery, and needs 10 probes.
    - "staging": 50 requests, and a window from 25 up to 1,000 that gains 10 or is multiplied
      by 0.6.
    - "default": 50 requests, and a window from 100 up to 1,000 that gains 10 or is halved.
    """
    key = _checks.instance("name", name, str).lower()
    if key not in _ENVIRONMENTS:
        warnings.warn(
            f"unknown environment {name!r}, so the default strategy is used; "
            f"the known ones are {', '.join(_ENVIRONMENTS)}",
            stacklevel=2,
        )
        key = "default"
    return _ENVIRONMENTS[key]()
