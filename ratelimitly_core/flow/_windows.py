"""Strategies that cap the messages in flight, and have a scaler move the cap."""

import math
from collections import deque

from . import _checks
from ._in_flight import InFlight
from ._interfaces import RequestInfo, ResultInfo, ScalingStrategy


class MovingAverage:
    """The mean of the last `window_size` values."""

    def __init__(self, window_size: int) -> None:
        self._values: deque[float] = deque(maxlen=_checks.integer("window_size", window_size))

    def add_value(self, value: float) -> None:
        self._values.append(_checks.number("value", value))

    @property
    def average(self) -> float:
        """The mean, or 0.0 before the first value."""
        return math.fsum(self._values) / len(self._values) if self._values else 0.0


class _ScaledWindow:
    def __init__(
        self,
        max_in_flight_requests: int,
        initial_max_in_flight_messages: int,
        scaling_strategy: ScalingStrategy[int],
    ) -> None:
        self._max_requests = _checks.integer("max_in_flight_requests", max_in_flight_requests)
        initial = _checks.integer("initial_max_in_flight_messages", initial_max_in_flight_messages)
        self._scaler = _checks.instance("scaling_strategy", scaling_strategy, ScalingStrategy)
        self._limit: int = min(initial, getattr(scaling_strategy, "ceiling", initial))
        self._in_flight = InFlight()

    @property
    def limit(self) -> int:
        """How many messages may be in flight."""
        return self._limit

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self._in_flight.start(request, now_ms)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return (
            self._in_flight.requests >= self._max_requests
            or self._in_flight.messages + request.batch_size > self._limit
        )

    def get_max_batch_size(self, now_ms: float) -> int:
        return self._limit

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        return None

    def _tell_scaler(self, latency_ms: float | None) -> None:
        if latency_ms is not None and hasattr(self._scaler, "record_latency"):
            self._scaler.record_latency(latency_ms)

    def _set_limit(self, limit: int) -> None:
        # A user's scaler may reach 0, from which nothing would ever be sent again.
        self._limit = max(1, int(limit))


class CongestionControlRateLimitingStrategy(_ScaledWindow):
    """Flink's strategy: a failed message shrinks the window, and a clean batch widens it.

    Args:
        max_in_flight_requests: The most requests that may be open, whatever the window.
        initial_max_in_flight_messages: The first window, or the scaler's ceiling if that is lower.
        scaling_strategy: What moves the window, such as an `AIMDScalingStrategy`.
        one_decrease_per_round_trip: One overload usually fails every request in flight, and each
            failure cuts again. With this, requests that began before the last cut don't.
    """

    def __init__(
        self,
        max_in_flight_requests: int,
        initial_max_in_flight_messages: int,
        scaling_strategy: ScalingStrategy[int],
        *,
        one_decrease_per_round_trip: bool = False,
    ) -> None:
        super().__init__(max_in_flight_requests, initial_max_in_flight_messages, scaling_strategy)
        self._one_decrease = one_decrease_per_round_trip

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        fresh = self._in_flight.finish(result)
        if not result.is_sample:
            return
        self._tell_scaler(result.latency_ms(now_ms))
        if not result.failed_messages:
            self._set_limit(self._scaler.scale_up(self._limit))
        elif fresh or not self._one_decrease:
            self._set_limit(self._scaler.scale_down(self._limit))
            self._in_flight.mark(now_ms)


class AdaptiveRateLimitingStrategy(_ScaledWindow):
    """Scales by the mean success rate and latency of the last `window_size` requests.

    It scales up above `scale_up_success_rate` and under `scale_up_latency_ms`, and down below
    `scale_down_success_rate` or over `scale_down_latency_ms`. After `stall_ms` with requests in
    flight and nothing delivered, the limit is multiplied by `stall_factor`. The first three
    arguments are those of `CongestionControlRateLimitingStrategy`.
    """

    def __init__(
        self,
        max_in_flight_requests: int,
        initial_max_in_flight_messages: int,
        scaling_strategy: ScalingStrategy[int],
        *,
        window_size: int = 10,
        scale_up_success_rate: float = 0.95,
        scale_up_latency_ms: float = 1_000,
        scale_down_success_rate: float = 0.8,
        scale_down_latency_ms: float = 5_000,
        stall_ms: float = 30_000,
        stall_factor: float = 0.25,
    ) -> None:
        super().__init__(max_in_flight_requests, initial_max_in_flight_messages, scaling_strategy)
        self._success = MovingAverage(window_size)
        self._latency = MovingAverage(window_size)
        self._up_success = _checks.share("scale_up_success_rate", scale_up_success_rate)
        self._down_success = _checks.share("scale_down_success_rate", scale_down_success_rate)
        self._up_ms = _checks.positive("scale_up_latency_ms", scale_up_latency_ms)
        self._down_ms = _checks.positive("scale_down_latency_ms", scale_down_latency_ms)
        _checks.in_order(
            "scale_down_success_rate", self._down_success, "scale_up_success_rate", self._up_success
        )
        _checks.in_order("scale_up_latency_ms", self._up_ms, "scale_down_latency_ms", self._down_ms)
        self._stall_ms = _checks.positive("stall_ms", stall_ms)
        self._stall_factor = _checks.shrinking_factor("stall_factor", stall_factor)
        self._stalled_for_ms = 0.0
        self._counted_until_ms = 0.0

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        if not self._in_flight.requests:
            self._counted_until_ms = now_ms  # idle time is not a stall
        self._in_flight.start(request, now_ms)

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self._in_flight.finish(result)
        self._stalled_for_ms += now_ms - self._counted_until_ms
        self._counted_until_ms = now_ms
        if not result.is_sample:
            return

        success = (result.batch_size - result.failed_messages) / result.batch_size
        latency_ms = result.latency_ms(now_ms)
        self._success.add_value(success)
        if latency_ms is not None:
            self._latency.add_value(latency_ms)
        self._tell_scaler(latency_ms)
        if success:
            self._stalled_for_ms = 0.0

        # This request must be bad too, or one bad spell would cut until it left the averages.
        failing = max(success, self._success.average) < self._down_success
        slow = min(latency_ms or 0.0, self._latency.average) > self._down_ms
        if self._stalled_for_ms >= self._stall_ms:
            self._stalled_for_ms = 0.0
            self._set_limit(int(self._limit * self._stall_factor))
        elif failing or slow:
            self._set_limit(self._scaler.scale_down(self._limit))
        elif self._success.average > self._up_success and self._latency.average < self._up_ms:
            self._set_limit(self._scaler.scale_up(self._limit))
