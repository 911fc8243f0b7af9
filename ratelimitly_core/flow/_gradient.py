"""A window that finds the destination's capacity by itself.

Three kinds of evidence move the limit, since no one of them shows on every destination.

- Latency above a baseline means a queue. It is judged once a *round*: a round trip, or as many
  as it takes to see through the noise. Means are geometric, so that a long tail can't drag them.
- Requests that fail whole, one after another, mean that the destination is full. What it still
  holds at that moment is its capacity, so the limit drops to that at once. So does a share of
  messages failing within batches, once a round.
- A request that fails or hangs among successes says nothing, unless very many do.

A destination may be short of room for requests rather than for messages, and then small batches
waste it. Only a *trial* can tell: one round with as many requests as before, each twice as large.
"""

import math
from dataclasses import dataclass, field

from . import _checks
from ._in_flight import InFlight
from ._interfaces import DEFAULT_CEILING, RequestInfo, ResultInfo
from ._overdue import Overdue

# A window sent as one batch would leave the destination idle while the answer travels.
_BATCHES_PER_WINDOW = 8
_MIN_REQUESTS_PER_ROUND = 4
_MAX_REQUESTS_PER_ROUND = 256
# A round goes on until its mean latency is known to about this share.
_PRECISION = 0.07
_ROUNDS_BETWEEN_PROBES = 40
_ROUNDS_BEFORE_FIRST_PROBE = 4
_ROUNDS_BETWEEN_TRIALS = (2, 8, 32, 128, 512)  # by the trials that have failed in a row
# Below this, latency is scheduling noise rather than a queue.
_NOISE_MS = 1.0
# Failures within batches cost the window only their share up to here; more is taken for overload.
_TOLERATED_FAILURES = 0.05
# The same for whole requests, as a share of about the last hundred.
_TOLERATED_LOST_REQUESTS = 0.17
_REQUESTS_REMEMBERED = 100
# Growth a round after an overload. It speeds up again while failures stay below this share.
_MIN_GROWTH = 0.02
_FAILURES_IN_AN_OUTAGE = 8
# Overdue messages make way for others, up to this many windows of them.
_MAX_OVERDUE_WINDOWS = 4


@dataclass(slots=True)
class _Latencies:
    """Running sums over the logarithms of latencies."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, latency_ms: float) -> None:
        value = math.log(max(latency_ms, _NOISE_MS))
        self.count += 1
        self.total += value
        self.squares += value**2

    @property
    def mean_ms(self) -> float:
        return math.exp(self.total / self.count)

    @property
    def variance(self) -> float:
        return max(0.0, self.squares - self.total**2 / self.count) / max(1, self.count - 1)


@dataclass(slots=True)
class _Round:
    """What became of the requests begun under the present limit."""

    requests: int = 0
    messages: int = 0
    failed_within_batches: int = 0
    peak_in_flight: int = 0
    largest_batch: int = 0
    used_the_limit: bool = False
    latencies: _Latencies = field(default_factory=_Latencies)


@dataclass(frozen=True, slots=True)
class _BatchSizeTrial:
    """How things stood before a trial of larger batches."""

    limit: float
    requests: int
    batch_size: int
    latency_ms: float


class GradientRateLimitingStrategy:
    """Keeps just enough in flight to keep the destination busy. The defaults need no tuning.

    It doubles the limit until the destination pushes back, and then scales it so that latency
    settles at `tolerance` times a baseline. Repeated failures shrink the limit whatever the
    latency, and a limit that is not in use doesn't grow. A request that hangs while later ones
    succeed stops counting against the limit. A batch is an eighth of the limit, or more once
    larger ones have proved to cost the destination little.

    The baseline is measured by halving the limit for one round, so that the destination's queue
    empties. That happens now and then, and whenever a cut fails to bring latency down.

    Args:
        initial_limit: How many messages may be in flight at first. Raise it for a short job.
        tolerance: The latency to aim for, as a multiple of the idle latency.
        ceiling: The highest that the limit may go.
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
        self._overdue = Overdue()
        self._round = _Round()

        self._latency_ms: float | None = None  # the last round's
        self._baseline_ms: float | None = None
        self._variance = 0.0  # of the logarithm of one latency, over recent rounds
        self._failures_in_a_row = 0
        self._lost_share = 0.0

        self._doublings: int | None = 0  # None once the destination has pushed back
        self._max_growth = 1.0
        self._rounds_until_probe = _ROUNDS_BEFORE_FIRST_PROBE
        self._limit_before_probe: float | None = None
        self._latency_before_cut_ms: float | None = None

        self._proven_batch_size = 1
        self._trial: _BatchSizeTrial | None = None
        self._failed_trials = self._rounds_since_trial = 0

    @property
    def limit(self) -> int:
        """How many messages may be in flight, not counting those that hang."""
        return round(self._limit)

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        # In this order, an interrupt leaves no request in flight that `_overdue` can't finish.
        self._overdue.start(request.batch_size, now_ms)
        self._in_flight.start(request, now_ms)
        round_, messages = self._round, self._load()
        round_.peak_in_flight = max(round_.peak_in_flight, messages)
        round_.largest_batch = max(round_.largest_batch, request.batch_size)
        # A caller with one request at a time is held back by the batch size, not by the window.
        if 2 * messages >= self.limit or request.batch_size >= self.get_max_batch_size(now_ms):
            round_.used_the_limit = True

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        fresh = self._in_flight.finish(result)
        was_overdue = self._overdue.finish(result)
        if not result.is_sample:
            return
        is_lost = result.failed_messages == result.batch_size
        self._lost_share += (is_lost - self._lost_share) / _REQUESTS_REMEMBERED
        if not is_lost:
            self._failures_in_a_row = 0
            self._mark_overtaken_overdue(result)
        elif not was_overdue:
            self._failures_in_a_row += 1
            if self._failures_in_a_row > 1:
                self._start_round(self._limit_when_full(), now_ms)
                return
        if fresh:
            self._count(result, now_ms)
            if self._round_is_over():
                self._start_round(self._next_limit(), now_ms)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        if self._trial is not None:
            requests = self._in_flight.requests - self._overdue.requests
            if requests >= self._trial.requests:
                return True
        return self._load() + request.batch_size > self.limit

    def get_max_batch_size(self, now_ms: float) -> int:
        return self._batch_size() if self._trial is None else 2 * self._trial.batch_size

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        return None

    def _batch_size(self) -> int:
        return max(self._proven_batch_size, self.limit // _BATCHES_PER_WINDOW)

    def _load(self) -> int:
        excused = min(self._overdue.messages, _MAX_OVERDUE_WINDOWS * self.limit)
        return self._in_flight.messages - excused

    def _mark_overtaken_overdue(self, success: ResultInfo) -> None:
        # Only a success shows that others hang. When nothing is answered, the window stays shut.
        if success.started_ms is not None and self._latency_ms is not None:
            lead_ms = self._latency_ms * (math.exp(3 * math.sqrt(self._variance)) - 0.5)
            self._overdue.mark_overdue(success.started_ms - lead_ms)

    def _count(self, result: ResultInfo, now_ms: float) -> None:
        round_ = self._round
        round_.requests += 1
        round_.messages += result.batch_size
        # A refusal is quick and a timeout is constant: neither measures the queue.
        if result.failed_messages < result.batch_size:
            round_.failed_within_batches += result.failed_messages
            if (latency_ms := result.latency_ms(now_ms)) is not None:
                round_.latencies.add(latency_ms)

    def _round_is_over(self) -> bool:
        round_ = self._round
        if round_.requests >= _MAX_REQUESTS_PER_ROUND:
            return True
        needed = self._variance / _PRECISION**2 if self._doublings is None else 0
        return (
            round_.requests >= max(_MIN_REQUESTS_PER_ROUND, needed)
            and round_.messages >= round_.peak_in_flight
        )

    def _start_round(self, limit: float, now_ms: float) -> None:
        self._limit = min(max(1.0, limit), self._ceiling)
        self._proven_batch_size = min(self._proven_batch_size, self.limit)
        self._round = _Round()
        self._in_flight.mark(now_ms)

    def _note_overload(self) -> None:
        self._max_growth = _MIN_GROWTH
        self._doublings = self._limit_before_probe = self._latency_before_cut_ms = None

    def _limit_when_full(self) -> float:
        if self._trial is not None:
            return self._end_trial(self._trial, latency_ms=None)
        self._note_overload()
        limit = min(self._limit, max(self._load(), self._limit / 2))
        if limit <= 1 and self._failures_in_a_row >= _FAILURES_IN_AN_OUTAGE:
            # What comes back may be another destination, so the search starts again.
            self._doublings, self._max_growth, self._lost_share = 0, 1.0, 0.0
            self._failed_trials = 0
        return limit

    def _next_limit(self) -> float:
        round_ = self._round
        latency_ms = round_.latencies.mean_ms if round_.latencies.count else None
        if latency_ms is not None:
            weight = 1 if self._latency_ms is None else min(0.5, round_.latencies.count / 32)
            self._variance += weight * (round_.latencies.variance - self._variance)
            self._latency_ms = latency_ms

        failures = round_.failed_within_batches / round_.messages
        if self._trial is not None:
            return self._end_trial(
                self._trial, None if failures > _TOLERATED_FAILURES else latency_ms
            )
        if self._lost_share > _TOLERATED_LOST_REQUESTS:
            self._note_overload()
            return self._limit * (1 - min(0.5, self._lost_share))
        if failures > _TOLERATED_FAILURES and round_.failed_within_batches > 1:
            self._note_overload()
            return self._limit * max(0.5, min(self._gradient(latency_ms), 1 - failures))
        if self._limit_before_probe is not None:
            limit, self._limit_before_probe = self._limit_before_probe, None
            self._baseline_ms = latency_ms or self._baseline_ms
            return limit
        if self._keeps_doubling(latency_ms):
            return self._limit * (2 if round_.used_the_limit else 1)

        factor = min(self._gradient(latency_ms), 1 + self._max_growth * round_.used_the_limit)
        if failures < _MIN_GROWTH:
            self._max_growth = min(1.0, 1.5 * self._max_growth)
        if self._probe_is_due(factor, latency_ms):
            self._rounds_until_probe = _ROUNDS_BETWEEN_PROBES
            self._limit_before_probe = self._limit
            return min(self._limit, round_.peak_in_flight) / 2
        self._rounds_since_trial += 1
        if latency_ms is not None and 0.9 < factor < 1.1 and self._start_trial(latency_ms):
            return 2 * self.limit
        return self._limit * factor * (1 - failures)

    def _start_trial(self, latency_ms: float) -> bool:
        size = self._batch_size()
        is_due = self._rounds_since_trial >= _ROUNDS_BETWEEN_TRIALS[self._failed_trials]
        # A larger window grows by the size of its batches anyway, and not by their number.
        is_needed = size <= max(_BATCHES_PER_WINDOW // 2 - 1, self._proven_batch_size)
        is_possible = self._round.largest_batch >= size and 2 * self.limit <= self._ceiling
        if is_due and is_needed and is_possible:
            self._trial = _BatchSizeTrial(self._limit, self.limit // size, size, latency_ms)
        return self._trial is not None

    def _end_trial(self, trial: _BatchSizeTrial, latency_ms: float | None) -> float:
        """Keep the larger batches, or go back. `latency_ms` is `None` if they were refused."""
        self._trial, self._rounds_since_trial = None, 0
        size = min(self._round.largest_batch, 2 * trial.batch_size)
        growth = size / trial.batch_size
        if growth > 1 and latency_ms and latency_ms < trial.latency_ms * math.sqrt(growth):
            self._proven_batch_size, self._failed_trials = size, 0
            return trial.requests * size
        if growth > 1:  # the caller did send larger ones, and size does matter
            self._proven_batch_size = max(1, self._proven_batch_size // 2)
        self._failed_trials = min(self._failed_trials + 1, len(_ROUNDS_BETWEEN_TRIALS) - 1)
        return trial.limit

    def _keeps_doubling(self, latency_ms: float | None) -> bool:
        """Whether the first search goes on. Its rounds are short, so only a clear rise ends it."""
        if self._doublings is None or latency_ms is None:
            return self._doublings is not None
        baseline_ms = self._baseline_ms or latency_ms
        doubt = math.exp(3 * math.sqrt(self._variance / self._round.latencies.count))
        has_risen = latency_ms > doubt * self._tolerance * baseline_ms + _NOISE_MS
        if has_risen or self._limit >= self._ceiling:
            self._doublings = None
            return False
        self._doublings += 1
        self._baseline_ms = baseline_ms * (latency_ms / baseline_ms) ** (1 / self._doublings)
        return True

    def _gradient(self, latency_ms: float | None) -> float:
        """The factor by which latency alone would scale the limit."""
        if latency_ms is None:
            return 2.0
        if self._baseline_ms is None:
            self._baseline_ms = latency_ms
        elif latency_ms < self._baseline_ms:
            # Halfway only, or the luckiest round would become the standard.
            self._baseline_ms = (self._baseline_ms + latency_ms) / 2
        # Too small a window costs goodput and too large a one only delay, so doubt counts upwards.
        doubt = math.exp(min(_PRECISION, math.sqrt(self._variance / self._round.latencies.count)))
        ratio = (doubt * self._tolerance * self._baseline_ms + _NOISE_MS) / latency_ms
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
