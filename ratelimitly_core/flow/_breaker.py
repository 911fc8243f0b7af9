"""The circuit breaker."""

import enum
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from . import _checks
from ._in_flight import InFlight
from ._interfaces import ANY_SIZE, RequestInfo, ResultInfo
from ._notices import LogNotice, Notice, notify

_SLICES_PER_WINDOW = 20
# A busy destination refuses quickly, so a moment's overload would make many round trips.
_SHORTEST_ROUND_TRIP_MS = 100


class State(enum.Enum):
    """Where a circuit breaker stands."""

    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half_open"


@dataclass(slots=True)
class _Slice:
    started_ms: float
    messages: int = 0
    failed: int = 0


class CircuitBreakerRateLimitingStrategy:
    """Stops all requests for `timeout_ms` once the destination keeps failing.

    After the timeout it lets probes of one message through. It closes when enough of them have
    succeeded, and opens again when one fails. Gates and writers log each move to the `ratelimitly`
    logger: as a warning when it leaves the closed state, and otherwise as info.

    Args:
        failure_threshold: How many failures in a row open it.
        timeout_ms: How long it stays open.
        half_open_max_requests: How many probes must succeed.
        counts: What a failure is. With "messages", each failed message is one, and a clean batch
            resets the count. With "round_trips", a request that delivers nothing is one, and any
            delivery resets the count. Requests in flight beside it, or that end within 100 ms
            of it, add no more. Choose that if the destination refuses work when it is busy.
        on_transition: Called as `on_transition(old, new, at_ms)` from the two `register` methods,
            so the move to half-open is reported when the first probe starts, with the time at
            which it happened. Behind a gate or a writer it is called just afterwards.
        probe_timeout_ms: When a silent probe makes way for another. By default `timeout_ms`.
        failure_rate_threshold: A share of failed messages that also opens it.
        failure_rate_window_ms: The time over which that share is taken.
        minimum_messages: How many messages that time must hold for the share to count.
    """

    def __init__(
        self,
        failure_threshold: int,
        timeout_ms: float,
        half_open_max_requests: int,
        *,
        counts: Literal["messages", "round_trips"] = "messages",
        on_transition: Callable[[State, State, float], object] | None = None,
        probe_timeout_ms: float | None = None,
        failure_rate_threshold: float | None = None,
        failure_rate_window_ms: float = 10_000,
        minimum_messages: int = 20,
    ) -> None:
        self._threshold = _checks.integer("failure_threshold", failure_threshold)
        self._timeout_ms = _checks.positive("timeout_ms", timeout_ms)
        self._max_probes = _checks.integer("half_open_max_requests", half_open_max_requests)
        if counts not in ("messages", "round_trips"):
            raise ValueError(f"counts must be 'messages' or 'round_trips', not {counts!r}")
        self._counts_round_trips = counts == "round_trips"
        if on_transition is not None:
            _checks.function("on_transition", on_transition)
        self._on_transition = on_transition
        self._probe_timeout_ms = _checks.positive(
            "probe_timeout_ms", timeout_ms if probe_timeout_ms is None else probe_timeout_ms
        )
        if failure_rate_threshold is not None:
            _checks.positive("failure_rate_threshold", failure_rate_threshold)
            _checks.share("failure_rate_threshold", failure_rate_threshold)
        self._rate_threshold = failure_rate_threshold
        self._window_ms = _checks.positive("failure_rate_window_ms", failure_rate_window_ms)
        self._minimum_messages = _checks.integer("minimum_messages", minimum_messages)

        self._in_flight = InFlight()
        self._state = State.CLOSED
        self._half_open_at_ms = 0.0
        self._failures = 0
        self._last_failure_ms = -math.inf
        self._slices: deque[_Slice] = deque()
        self._probe_starts_ms: list[float] = []
        self._probes_passed = 0
        self._unannounced: deque[Notice] = deque()

    def state(self, now_ms: float) -> State:
        """The state at `now_ms`. Asking changes nothing."""
        if self._state is State.OPEN and now_ms >= self._half_open_at_ms:
            return State.HALF_OPEN
        return self._state

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        self._half_open_if_due(now_ms)
        self._in_flight.start(request, now_ms)
        if self._state is State.HALF_OPEN:
            self._probe_starts_ms.append(now_ms)
        self._announce(request)

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        self._half_open_if_due(now_ms)
        is_fresh = self._in_flight.finish(result)
        if self._state is State.HALF_OPEN and is_fresh:
            self._finish_probe(result, now_ms)
        elif self._state is State.CLOSED and result.is_sample:
            self._count(result, is_fresh, now_ms)
        self._announce(result)

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        return max(1, request.batch_size) > self.get_max_batch_size(now_ms)

    def get_max_batch_size(self, now_ms: float) -> int:
        if self._state is State.CLOSED:
            return ANY_SIZE
        return int(now_ms >= self._next_probe_ms())

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        # Only successful probes, never time, let a larger batch through.
        if request.batch_size > 1 or not self.should_block(request, now_ms):
            return None
        return self._next_probe_ms()

    def _next_probe_ms(self) -> float:
        permits = self._max_probes - self._probes_passed
        if len(self._probe_starts_ms) < permits:
            return self._half_open_at_ms
        return self._probe_starts_ms[-permits] + self._probe_timeout_ms

    def _finish_probe(self, result: ResultInfo, now_ms: float) -> None:
        starts, started_ms = self._probe_starts_ms, result.started_ms
        if not starts:  # a start time that was never registered
            return
        starts.remove(
            starts[0] if started_ms is None else min(starts, key=lambda ms: abs(ms - started_ms))
        )
        if not result.is_sample:
            return
        if result.failed_messages:
            self._move_to(State.OPEN, now_ms)
            return
        self._probes_passed += 1
        if self._probes_passed == self._max_probes:
            self._move_to(State.CLOSED, now_ms)

    def _count(self, result: ResultInfo, is_fresh: bool, now_ms: float) -> None:
        failed = result.failed_messages
        if not self._counts_round_trips:
            if not is_fresh:
                return
            self._failures = self._failures + failed if failed else 0
        elif failed < result.batch_size:
            self._failures = 0
        elif is_fresh and now_ms >= self._last_failure_ms + _SHORTEST_ROUND_TRIP_MS:
            self._failures, self._last_failure_ms = self._failures + 1, now_ms
            self._in_flight.mark(now_ms)
        if self._failures >= self._threshold or self._rate_is_too_high(result, now_ms):
            self._move_to(State.OPEN, now_ms)

    def _rate_is_too_high(self, result: ResultInfo, now_ms: float) -> bool:
        if self._rate_threshold is None:
            return False
        # Totals for slices of the window keep memory constant at any request rate.
        slices = self._slices
        while slices and slices[0].started_ms <= now_ms - self._window_ms:
            slices.popleft()
        if not slices or now_ms - slices[-1].started_ms >= self._window_ms / _SLICES_PER_WINDOW:
            slices.append(_Slice(now_ms))
        slices[-1].messages += result.batch_size
        slices[-1].failed += result.failed_messages
        messages = sum(part.messages for part in slices)
        failed = sum(part.failed for part in slices)
        return messages >= self._minimum_messages and failed / messages >= self._rate_threshold

    def _half_open_if_due(self, now_ms: float) -> None:
        if self.state(now_ms) is not self._state:
            self._move_to(State.HALF_OPEN, self._half_open_at_ms)

    def _move_to(self, state: State, at_ms: float) -> None:
        line = f"a circuit breaker went from {self._state.value} to {state.value}".replace("_", "-")
        # One warning for an outage, however many probes fail during it.
        self._unannounced.append(LogNotice(line, is_warning=self._state is State.CLOSED))
        if self._on_transition is not None:
            self._unannounced.append(partial(self._on_transition, self._state, state, at_ms))
        self._state = state
        if state is State.OPEN:
            self._half_open_at_ms = at_ms + self._timeout_ms
        self._failures = self._probes_passed = 0
        self._slices.clear()
        self._probe_starts_ms.clear()
        self._in_flight.mark(at_ms)

    def _announce(self, about: RequestInfo | ResultInfo) -> None:
        # Last of all, so that a callback that raises leaves the breaker consistent.
        while self._unannounced:
            notify(about, self._unannounced.popleft())
