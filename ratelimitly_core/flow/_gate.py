"""A strategy in front of single calls, and the line in which they wait for it.

Whoever frees a slot hands it to the first in line, so a newcomer can't slip past a sleeper. Only
the first in line watches the strategy's clock; the others sleep until their own deadlines.

Whatever a strategy's method raises goes to the caller, once. It may be the strategy's own error or
a signal handler's, and nobody knows whether the strategy had counted the call. The gate would
rather free a slot twice than lose it, so it reports that call as abandoned before it raises. If
that was once too often, the strategy's count is low until it reaches zero, where this package's
strategies refuse a completion. That refusal makes the count right again, so the gate ignores it.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from math import inf
from typing import Literal

from ..checks import require_int, require_number
from ..errors import HeldBack
from . import _checks
from ._breaker import CircuitBreakerRateLimitingStrategy
from ._composition import end_wait, parts_of
from ._in_flight import NotInFlight, StallWarning, wake_time
from ._interfaces import (
    BasicRateLimitingStrategy,
    PollTime,
    RequestInfo,
    ResultInfo,
    checked_strategy,
    ready_time,
)
from ._notices import Notice, collecting, take

_NOBODY = object()


class StrategyGate:
    """Tells one strategy of single calls, each as a batch of one message.

    The caller names each call with any hashable value, such as a new `object()`. The gate takes
    no lock and calls no listener. After each step, wake the calls that `take_woken` names, call
    `take_notices`, release any lock of your own, and run what it returned.

    After any exception from `try_enter`, `wait` or `leave`, call `leave(call, "abandoned")` once
    more, and wake the calls that `take_woken` names.
    """

    def __init__(self, strategy: BasicRateLimitingStrategy, *, max_queued: int = 65_536) -> None:
        self._strategy = checked_strategy("strategy", strategy)
        self._max_queued = require_int("max_queued", max_queued, 0)
        self._notices: list[Notice] = []
        self._request = collecting(self._notices, RequestInfo(1))
        self._stall = StallWarning(strategy, self._notices)
        self._started_ms: dict[Hashable, float] = {}
        self._line: OrderedDict[Hashable, float] = OrderedDict()  # each with its deadline
        self._woken: dict[Hashable, None] = {}
        self._held_until_ms = -inf
        self._caller_of: dict[Hashable, Hashable] = {}
        self._calls_of: dict[Hashable, list[Hashable]] = {}  # the innermost comes last

    def try_enter(self, call: Hashable, *, now_ms: float) -> bool:
        """Give `call` a slot, unless it would have to wait for one."""
        _checks.number("now_ms", now_ms)
        if call in self._started_ms or call in self._line:
            raise ValueError("this call has entered already: name each call with its own object")
        if self._line:
            return False
        if self._start(call, now_ms):
            return True
        end_wait(self._strategy)
        return False

    def wait(
        self, call: Hashable, *, now_ms: float, timeout_ms: float = inf, caller: Hashable = None
    ) -> float | None:
        """`None` once `call` has a slot. Until then, when to ask again if it isn't woken sooner.

        Asking for the first time joins the line, and starts the timeout. It raises `HeldBack`,
        and the call has left, if the time is up or the line is full.

        `caller` names the thread or task. A call made inside another of the same caller goes
        first, and is held back if every slot belongs to a caller that waits like this.
        """
        _checks.number("now_ms", now_ms)
        timeout_ms = require_number("timeout_ms", timeout_ms, zero_allowed=True)
        is_new = call not in self._started_ms and call not in self._line
        if is_new:
            self._join(call, now_ms + timeout_ms, caller)
        self._admit(now_ms)
        if call in self._started_ms:
            return None

        deadline_ms = self._line[call]
        if is_new and len(self._line) > self._max_queued:
            refusal = (
                f"the gate's line is full, with {self._max_queued:,} calls waiting: "
                "lower the load, or raise max_queued"
            )
        elif now_ms >= deadline_ms:
            refusal = f"the gate gave no slot within the timeout: {self._why_blocked(now_ms)}"
        elif call != self._first():
            return deadline_ms
        elif not self._is_deadlocked(ready_ms := self._ready_ms(now_ms)):
            return min(deadline_ms, ready_ms)
        else:
            refusal = (
                "every slot of the gate belongs to a caller that waits for a second one, so none "
                "would come free: leave one slot before taking the next, or detach() it"
            )
        self.leave(call, "abandoned", now_ms=now_ms)
        raise HeldBack(refusal)

    def leave(
        self, call: Hashable, outcome: Literal["succeeded", "failed", "abandoned"], *, now_ms: float
    ) -> None:
        """Free the slot of `call`, or its place in line. An abandoned call is no sample.

        A call that has neither is ignored, so this can stand in a `finally`.
        """
        _checks.number("now_ms", now_ms)
        if outcome not in ("succeeded", "failed", "abandoned"):
            raise ValueError(
                f"outcome must be 'succeeded', 'failed' or 'abandoned', not {outcome!r}"
            )
        self.detach(call)
        was_first, had_slot = call == self._first(), call in self._started_ms
        self._line.pop(call, None)
        if was_first:
            end_wait(self._strategy)
            self._stall.reset()
        if was_first or had_slot:
            self._wake_first()  # before the strategy can raise
            if had_slot:
                self._finish(call, outcome, now_ms)
            self._admit(now_ms)

    def hold(self, for_ms: float, *, now_ms: float) -> None:
        """Give no slot for that long. It never shortens an earlier hold."""
        until_ms = _checks.number("now_ms", now_ms) + _checks.not_negative("for_ms", for_ms)
        self._held_until_ms = max(self._held_until_ms, until_ms)

    def is_held(self, *, now_ms: float) -> bool:
        """Whether a `hold` is in force."""
        return now_ms < self._held_until_ms

    def restart(self, call: Hashable, *, now_ms: float) -> None:
        """Measure the latency of `call` from now, since it has only waited in its slot so far."""
        _checks.number("now_ms", now_ms)
        if call in self._started_ms:
            self._started_ms[call] = now_ms

    def detach(self, call: Hashable) -> None:
        """Someone other than its caller may end `call`, so the caller's next is not inside it."""
        caller = self._caller_of.get(call)
        if others := [other for other in self._calls_of.get(caller, ()) if other != call]:
            self._calls_of[caller] = others
        else:
            self._calls_of.pop(caller, None)
        self._caller_of.pop(call, None)

    def calls(self) -> list[Hashable]:
        """The calls that wait, in order, and then those that have a slot."""
        return [*self._line, *self._started_ms]

    def take_woken(self) -> list[Hashable]:
        """The calls that should ask `wait` again now."""
        woken, self._woken = list(self._woken), {}
        return woken

    def take_notices(self) -> list[Callable[[], object]]:
        """The calls owed to a breaker's `on_transition` and to `FlowMetrics`, oldest first.

        Some do nothing, but have a `text` to log, and `is_warning`. A breaker's move is one.
        """
        return take(self._notices)

    # The line

    def _join(self, call: Hashable, deadline_ms: float, caller: Hashable) -> None:
        self._line[call] = deadline_ms
        if caller is not None:
            if self._calls_of.get(caller):
                self._line.move_to_end(call, last=False)
            self._caller_of[call] = caller
            self._calls_of.setdefault(caller, []).append(call)

    def _first(self) -> Hashable:
        return next(iter(self._line), _NOBODY)

    def _wake_first(self) -> None:
        if self._line:
            self._woken[self._first()] = None

    def _admit(self, now_ms: float) -> None:
        """Hand out all the slots that there are."""
        while self._line:
            call = self._first()
            if call not in self._started_ms and not self._start(call, now_ms):
                break
            self._woken[call] = None
            del self._line[call]
            self._wake_first()

    def _ready_ms(self, now_ms: float) -> float:
        if self.is_held(now_ms=now_ms):
            return self._held_until_ms
        ready_ms = wake_time(self._strategy, self._request, len(self._started_ms), now_ms)
        if isinstance(ready_ms, PollTime) and not self._started_ms:
            self._stall.note_block(now_ms)
        return ready_ms

    def _is_deadlocked(self, ready_ms: float) -> bool:
        # A strategy that is only polled may be waiting for a completion, for all that we know.
        time_will_do = ready_ms < inf and not isinstance(ready_ms, PollTime)
        if time_will_do or not self._started_ms:
            return False
        return not any(map(self._can_end, self._started_ms))

    def _can_end(self, call: Hashable) -> bool:
        nest = self._calls_of.get(self._caller_of.get(call))
        return not nest or nest[-1] not in self._line

    def _why_blocked(self, now_ms: float) -> str:
        if self.is_held(now_ms=now_ms):
            return f"a Retry-After holds it for {(self._held_until_ms - now_ms) / 1000:.3g} s more"
        why = "its strategy blocks"
        for part in parts_of(self._strategy):
            if isinstance(part, CircuitBreakerRateLimitingStrategy) and part.should_block(
                self._request, now_ms
            ):
                why = f"its circuit breaker is {part.state(now_ms).value.replace('_', '-')}"
        why += f", with {len(self._started_ms):,} in flight and {len(self._line):,} waiting"
        ready_ms = ready_time(self._strategy, self._request, now_ms)
        if ready_ms is not None and ready_ms > now_ms and not isinstance(ready_ms, PollTime):
            why += f"; it may next admit a call in {round((ready_ms - now_ms) / 1000, 3):g} s"
        return why

    # The strategy

    def _start(self, call: Hashable, now_ms: float) -> bool:
        if self.is_held(now_ms=now_ms) or self._strategy.should_block(self._request, now_ms):
            return False
        self._stall.reset()
        self._started_ms[call] = now_ms
        try:
            self._strategy.register_in_flight_request(self._request, now_ms)
        except BaseException:
            self._free_after_error(call, now_ms)
            raise
        return True

    def _finish(self, call: Hashable, outcome: str, now_ms: float) -> None:
        try:
            self._register_completed(outcome, self._started_ms[call], now_ms)
        except NotInFlight:
            pass  # an earlier slot was freed twice
        except BaseException:
            self._free_after_error(call, now_ms)
            raise
        del self._started_ms[call]

    def _free_after_error(self, call: Hashable, now_ms: float) -> None:
        with suppress(Exception):  # the caller gets the first error
            self._register_completed("abandoned", self._started_ms.pop(call), now_ms)

    def _register_completed(self, outcome: str, started_ms: float, now_ms: float) -> None:
        result = ResultInfo(
            int(outcome == "failed"), 1, started_ms, abandoned=outcome == "abandoned"
        )
        self._strategy.register_completed_request(collecting(self._notices, result), now_ms)
