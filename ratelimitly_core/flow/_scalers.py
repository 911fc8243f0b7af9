"""Scalers: how far a limit moves on good news and on bad."""

import math
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Generic, TypeVar

from . import _checks
from ._interfaces import DEFAULT_CEILING

T = TypeVar("T")


class NoOpScalingStrategy(Generic[T]):
    """Leaves the value as it is, which makes a window of a fixed size."""

    def scale_up(self, value: T) -> T:
        return value

    def scale_down(self, value: T) -> T:
        return value


class AIMDScalingStrategy:
    """Adds `increase_rate` up to `rate_threshold`, and multiplies by `decrease_factor`."""

    def __init__(
        self, rate_threshold: int, increase_rate: int = 10, decrease_factor: float = 0.5
    ) -> None:
        self.ceiling = _checks.integer("rate_threshold", rate_threshold)
        self._increase = _checks.integer("increase_rate", increase_rate)
        self._factor = _checks.shrinking_factor("decrease_factor", decrease_factor)

    def scale_up(self, value: int) -> int:
        return min(value + self._increase, self.ceiling)

    def scale_down(self, value: int) -> int:
        # Halves round up, as in Flink. round() would take them to the even neighbour.
        return max(1, math.floor(value * self._factor + 0.5))


class TCPLikeScalingStrategy:
    """Doubles up to `slow_start_threshold` or the first failure, then adds 1. Failures halve."""

    def __init__(self, slow_start_threshold: int, *, ceiling: int = DEFAULT_CEILING) -> None:
        self._threshold = _checks.integer("slow_start_threshold", slow_start_threshold)
        self.ceiling = _checks.integer("ceiling", ceiling)
        self._slow_start = True

    def scale_up(self, value: int) -> int:
        if self._slow_start and value < self._threshold:
            return min(2 * value, self._threshold, self.ceiling)
        return min(value + 1, self.ceiling)

    def scale_down(self, value: int) -> int:
        self._slow_start = False
        return max(1, value // 2)


class ExponentialBackoffScalingStrategy:
    """Cuts deeper with each failure in a row, by a jittered divisor of up to 64.

    A success doubles the value, by at most 10 and up to `ceiling`.

    `random` returns a float from 0 to 1, as `random.random` does. The default has a fixed seed,
    so pass that function where many processes should not cut alike.
    """

    def __init__(
        self, random: Callable[[], float] | None = None, *, ceiling: int = DEFAULT_CEILING
    ) -> None:
        self._random = Random(0).random if random is None else _checks.function("random", random)
        self.ceiling = _checks.integer("ceiling", ceiling)
        self._divisor = 1

    def scale_up(self, value: int) -> int:
        self._divisor = 1
        return min(2 * value, value + 10, self.ceiling)

    def scale_down(self, value: int) -> int:
        self._divisor = min(2 * self._divisor, 64)
        jitter = 0.5 + 0.5 * self._random()
        return max(1, min(value - 1, math.floor(value / (self._divisor * jitter))))


class PercentileBasedScalingStrategy:
    """Grows by a tenth only while the last `history_size` latencies are well within target.

    Scaling down halves the limit, or quarters it when the 99th percentile is over its target.
    """

    def __init__(
        self,
        target_p95_ms: float,
        target_p99_ms: float,
        *,
        history_size: int = 200,
        ceiling: int = DEFAULT_CEILING,
    ) -> None:
        self._target_p95_ms = _checks.positive("target_p95_ms", target_p95_ms)
        self._target_p99_ms = _checks.positive("target_p99_ms", target_p99_ms)
        _checks.in_order("target_p95_ms", target_p95_ms, "target_p99_ms", target_p99_ms)
        self.ceiling = _checks.integer("ceiling", ceiling)
        self._latencies: deque[float] = deque(maxlen=_checks.integer("history_size", history_size))

    def record_latency(self, latency_ms: float) -> None:
        """Add a sample. The strategies in this package call it for every request."""
        self._latencies.append(_checks.not_negative("latency_ms", latency_ms))

    def scale_up(self, value: int) -> int:
        p95, p99 = self._percentiles()
        if p95 < 0.7 * self._target_p95_ms and p99 < 0.7 * self._target_p99_ms:
            value += max(1, value // 10)
        return min(value, self.ceiling)

    def scale_down(self, value: int) -> int:
        # Healthy percentiles don't excuse the cut: a destination that refuses work is quick.
        _, p99 = self._percentiles()
        return max(1, value // (4 if p99 > self._target_p99_ms else 2))

    def _percentiles(self) -> tuple[float, float]:
        ordered = sorted(self._latencies) or [0.0]
        p95, p99 = (ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (95, 99))
        return p95, p99
