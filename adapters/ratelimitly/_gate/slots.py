"""What `slot` returns: a context manager that is also a decorator."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from math import inf
from typing import Any, Literal, Self

from ratelimitly_core import HeldBack
from ratelimitly_core.checks import require_number
from ratelimitly_core.flow import StrategyGate
from ratelimitly_core.steps import Steps

from .._client.runners import run, run_async
from .._decorating import AsyncBlock, Block, SyncBlock
from .._lock import LockBusy
from .._runtimes.base import LONGEST_WAIT_SECONDS, ROUNDING_SECONDS, AsyncRuntime
from .base import BaseGate
from .shared import Clock

_Outcome = Literal["succeeded", "failed", "abandoned"]

_INSIDE_THE_GATE = (
    "this call was made from a strategy's method, or from a signal handler or finalizer that "
    "interrupted the gate, so the strategy could not be asked: try again afterwards"
)


class _Ticket:
    """A call's name in the gate. The gate must not keep the slot alive, so this stands in."""

    def __init__(self, slot: BaseSlot, gate: BaseGate[Any], clock: Clock) -> None:
        self.clock = clock
        self._shared = gate._shared
        # For a slot that is never left: an interrupt came just as its block ended, or it belongs
        # to a response that nobody closed.
        self._on_loss: object = weakref.ref(slot, lambda _: self.leave("abandoned"))

    def leave(self, outcome: _Outcome) -> None:
        def leave(gate: StrategyGate, now_ms: float) -> None:
            self._shared.wakers.pop(self, None)
            gate.leave(self, outcome, now_ms=now_ms)
            self._on_loss = None

        self._shared.tell(leave, self.clock)


class BaseSlot(Block):
    _made_by = "slot()"

    def __init__(self, gate: BaseGate[Any], timeout: float | None) -> None:
        if callable(timeout):
            raise TypeError("slot needs its parentheses to decorate: write @gate.slot()")
        if timeout is not None:
            timeout = require_number("timeout", timeout, zero_allowed=True)
        self._gate = gate
        self._timeout = timeout
        self._ticket: _Ticket | None = None
        self._outcome: _Outcome | None = None

    def failed(self, retry_after: float | str | bytes | None = None) -> None:
        """Count this call as a failure, however its block ends.

        Args:
            retry_after: How long to hold every caller of the gate: seconds, or the text of a
                `Retry-After` header. Text that can't be read holds nobody.
        """
        ticket = self._open_ticket()
        self._outcome = "failed"
        self._gate._hold(retry_after, ticket.clock)

    def abandon(self) -> None:
        """Have the strategy conclude nothing from this call, as from one that was never made."""
        self._open_ticket()
        self._outcome = "abandoned"

    def restart(self) -> None:
        """Measure the call's latency from now, after a wait in the block for something else."""
        ticket = self._open_ticket()
        self._gate._shared.tell(
            lambda gate, now_ms: gate.restart(ticket, now_ms=now_ms), ticket.clock
        )

    def detach(self) -> None:
        """Say that another thread or task may end this slot, so that this one may wait for it."""
        ticket = self._open_ticket()
        self._gate._shared.tell(lambda gate, now_ms: gate.detach(ticket), ticket.clock)

    def _open_ticket(self) -> _Ticket:
        if self._ticket is None:
            raise RuntimeError("this slot is not held: use it inside its `with` block")
        return self._ticket

    def _copy(self) -> Self:
        return type(self)(self._gate, self._timeout)

    def _wait(self) -> Steps[Self]:
        runtime: Any
        runtime, clock = self._gate._runtime()
        if is_awaited := isinstance(runtime, AsyncRuntime):
            yield runtime.checkpoint
        timeout = self._timeout if is_awaited or runtime.can_wait() else 0
        timeout_ms = inf if timeout is None else timeout * 1000
        ticket = self._ticket = _Ticket(self, self._gate, clock)
        shared, caller = self._gate._shared, runtime.current_caller()

        def next_sleep(gate: StrategyGate, now_ms: float) -> Callable[[], Any] | str | None:
            shared.wakers.pop(ticket, None)
            try:
                at_ms = gate.wait(ticket, now_ms=now_ms, timeout_ms=timeout_ms, caller=caller)
            except HeldBack as refusal:  # an answer, which must not wake the whole line
                return str(refusal)
            if at_ms is None:
                return None
            signal = runtime.new_signal()
            shared.wakers[ticket] = functools.partial(runtime.call_soon, signal.set)
            seconds = min((at_ms - now_ms) / 1000 + ROUNDING_SECONDS, LONGEST_WAIT_SECONDS)
            return functools.partial(runtime.wait, signal, seconds)

        while True:
            try:
                sleep = shared.ask(next_sleep, clock)
            except LockBusy:
                raise HeldBack(_INSIDE_THE_GATE) from None
            if isinstance(sleep, str):
                raise HeldBack(sleep)
            if sleep is None:
                return self
            yield sleep

    def _judge(self, result: object) -> None:
        is_failure = self._gate._failed_if_returns
        if is_failure is not None and self._outcome is None:
            self._outcome = "abandoned"  # which stands if the predicate raises
            self._outcome = "failed" if is_failure(result) else None

    def _end(self, error: BaseException | None = None) -> None:
        """It may be repeated."""
        try:
            self._leave(self._outcome or self._outcome_of(error))
        except BaseException:
            self._leave("abandoned")
            raise

    def _end_by_closing(self, unwinding: BaseException | None) -> None:
        """Its response was closed, perhaps because `unwinding` is leaving the reader's code.

        A reader that stops early, or has an error of its own, says nothing against the
        destination. One that was cancelled is no sample.
        """
        if isinstance(unwinding, Exception | GeneratorExit | None):
            self._end()
        else:
            self._end(unwinding)

    def _outcome_of(self, error: BaseException | None) -> _Outcome:
        if error is None:
            return "succeeded"
        gevent = sys.modules.get("gevent")
        if gevent and isinstance(error, gevent.Timeout):  # a deadline, although no `Exception`
            error = TimeoutError(str(error))
        if not isinstance(error, Exception):
            return "abandoned"
        return "failed" if self._gate._failed_if_raises(error) else "succeeded"

    def _leave(self, outcome: _Outcome) -> None:
        if ticket := self._ticket:
            ticket.leave(outcome)
            self._ticket = None


class Slot(BaseSlot, SyncBlock):
    """One call's way through a `Gate`, from `Gate.slot`. Use its methods inside its block."""

    _other_kind = "an AsyncGate"

    def __enter__(self) -> Self:
        self._claim()
        try:
            return run(self._wait())
        except BaseException:
            self._leave("abandoned")
            raise

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)


class AsyncSlot(BaseSlot, AsyncBlock):
    """`Slot` for an `AsyncGate`. Leaving never waits, so nothing can cancel it."""

    _other_kind = "a Gate"

    async def __aenter__(self) -> Self:
        self._claim()
        try:
            return await run_async(self._wait())
        except BaseException:
            self._leave("abandoned")
            raise

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        self._end(error)
