"""A window that finds the destination's capacity by itself."""

import math
import statistics
from dataclasses import dataclass, field

from . import _checks
from ._in_flight import InFlight
from ._interfaces import DEFAULT_CEILING, RequestInfo, ResultInfo

# A window sent as one batch would leave the destination idle while the answer travels.
_BATCHES_PER_WINDOW = 8
_MIN_REQUESTS_PER_ROUND = 4
_MAX_REQUESTS_PER_ROUND = 256
_ROUNDS_BETWEEN_PROBES = 40
# Below this, latency is scheduling noise rather than a queue.
_NOISE_MS = 1.0
# Failures up to this share cost the window only that share; more is taken for overload.
_TOLERATED_FAILURES = 0.05
# Growth a round after an overload. It speeds up again while failures stay below this share.
_MIN_GROWTH = 0.02


@dataclass(slots=True)
class _Round:
    """What became of the requests begun under the present limit."""

    requests: int = 0
    messages: int = 0
    failed: int = 0
    peak_in_flight: int = 0
    used_the_limit: bool = False
    latencies_ms: list[float] = field(default_factory=list)


class GradientRateLimitingStrategy:
    """Keeps just enough in flight to keep the destination busy. The defaults need no tuning.

    Once a round trip it compares the median latency with a baseline, and scales the limit so
    that latency settles at `tolerance` times the baseline. Failures shrink the limit whatever
    the latency, and a limit that is not in use doesn't grow.

    The baseline is measured by halving the limit for one round, so that the destination's queue
    empties. That happens now and then, and whenever a cut fails to bring latency down.
    """

    def __init__(
        self, *, initial_limit: int = 10, tolerance: float = 1.3, ceiling: int = DEFAULT_CEILING
    ) -> None:
        self._ceiling = _checks.integer("ceiling", ceiling)
        self._limit = float(min(_checks.integer("initial_limit", initial_limit), ceiling))
        if _checks.number("tolerance", tolerance) <= 1:
            raise ValueError(f"tolerance must be above 1, not {tolerance}")
        self._tolerance = tolerance
        self._in_flight = InFlight()
        self._round = _Round()
        self._baseline_ms: float | None = None
        self._max_growth = 1.0
        self._last_overload_ms = -math.inf
        self._rounds_until_probe = _ROUNDS_BETWEEN_PROBES
        self._limit_before_probe: float | None = None
        self._latency_before_cut_ms: float | None = None

    @property
    def limit(self) -> int:
        """How many messages may be in flight."""
        return round(self._limit)

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self._in_flight.start(request, now_ms)
        round_, messages = self._round, self._in_flight.messages
        round_.peak_in_flight = max(round_.peak_in_flight, messages)
        # A caller with one request at a time is held back by the batch size, not by the window.
        if 2 * messages >= self.limit or request.batch_size >= self.get_max_batch_size(now_ms):
            round_.used_the_limit = True

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        fresh = self._in_flight.finish(result)
        if not result.is_sample:
            return
        round_ = self._round
        if fresh:
            round_.requests += 1
            round_.messages += result.batch_size
            round_.failed += result.failed_messages
            latency_ms = result.latency_ms(now_ms)
            # A refusal is quick and a timeout is constant: neither measures the queue.
            if latency_ms is not None and result.failed_messages < result.batch_size:
                round_.latencies_ms.append(latency_ms)
        elif result.failed_messages:
            self._count_late_failure(result)
        if self._round_is_over():
            self._limit = min(max(1.0, self._next_limit(now_ms)), self._ceiling)
            self._round = _Round()
            self._in_flight.mark(now_ms)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return self._in_flight.messages + request.batch_size > self.limit

    def get_max_batch_size(self, now_ms: float) -> int:
        return max(1, self.limit // _BATCHES_PER_WINDOW)

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        return None

    def _count_late_failure(self, result: ResultInfo) -> None:
        # Timeouts outlast their round. Ignoring them would leave only the successes to judge by.
        if result.started_ms is not None and result.started_ms > self._last_overload_ms:
            self._round.messages += result.batch_size
            self._round.failed += result.failed_messages
        else:  # the limit has already been cut for this overload
            self._max_growth = _MIN_GROWTH

    def _round_is_over(self) -> bool:
        round_ = self._round
        if round_.requests < _MIN_REQUESTS_PER_ROUND:
            return False
        return (
            round_.messages >= round_.peak_in_flight or round_.requests >= _MAX_REQUESTS_PER_ROUND
        )

    def _next_limit(self, now_ms: float) -> float:
        round_ = self._round
        latency_ms = statistics.median(round_.latencies_ms) if round_.latencies_ms else None
        failures = round_.failed / round_.messages
        if self._limit_before_probe is not None:
            limit, self._limit_before_probe = self._limit_before_probe, None
            if failures <= _TOLERATED_FAILURES:
                self._baseline_ms = self._baseline_ms if latency_ms is None else latency_ms
                return limit

        factor = min(self._gradient(latency_ms), 1 + self._max_growth)
        if failures > _TOLERATED_FAILURES and round_.failed > 1:
            self._last_overload_ms = now_ms
            self._max_growth = _MIN_GROWTH
            self._latency_before_cut_ms = None
            return self._limit * max(0.5, min(factor, 1 - failures))
        if not round_.used_the_limit:
            factor = min(factor, 1.0)
        if failures < _MIN_GROWTH:
            self._max_growth = min(1.0, 1.5 * self._max_growth)

        limit = self._limit * factor * (1 - failures)
        if self._probe_is_due(factor, latency_ms):
            self._rounds_until_probe = _ROUNDS_BETWEEN_PROBES
            self._limit_before_probe = self._limit
            return min(self._limit, round_.peak_in_flight) / 2
        return limit

    def _gradient(self, latency_ms: float | None) -> float:
        """The factor by which latency alone would scale the limit."""
        if latency_ms is None:
            return 2.0
        if self._baseline_ms is None:
            self._baseline_ms = latency_ms
        elif latency_ms < self._baseline_ms:
            # Halfway only, or the luckiest round would become the standard.
            self._baseline_ms = (self._baseline_ms + latency_ms) / 2
        ratio = (self._tolerance * self._baseline_ms + _NOISE_MS) / max(latency_ms, _NOISE_MS)
        # One spare message each pulls writers that share a destination towards equal shares.
        return max(0.5, ratio + 1 / self._limit)

    def _probe_is_due(self, factor: float, latency_ms: float | None) -> bool:
        if latency_ms is None:
            return False
        before_ms, cutting = self._latency_before_cut_ms, factor < 0.9
        self._latency_before_cut_ms = latency_ms if cutting else None
        self._rounds_until_probe -= 1
        cut_did_not_help = cutting and before_ms is not None and latency_ms > 0.9 * before_ms
        return cut_did_not_help or self._rounds_until_probe <= 0
