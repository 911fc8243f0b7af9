"""`acquire`, written once, and the queue that a client's threads or tasks share for it."""

from collections.abc import Callable, Hashable
from functools import partial
from math import inf
from typing import Any, TypeVar

from ..arguments import Query
from ..checks import BadArgument
from ..decision import Decision
from ..errors import ClientClosed, Denied, NoDecision
from ..no_decision import OnNoDecision, what_follows
from ..steps import SectionLock, Signal, Steps
from ._room import WaitingRoom
from ._steps import Ask, GiveUp, Step

_Result = TypeVar("_Result")


class AcquireCall:
    """One call of `acquire`. The timeout in its `query` is for the whole wait."""

    def __init__(
        self,
        query: Query,
        on_no_decision: OnNoDecision,
        caller: Hashable | None,
        horizon_ms: float,
        now_ms: float,
    ) -> None:
        self.query = query
        self.on_no_decision = on_no_decision
        self.caller = caller
        self.horizon_ms = horizon_ms
        self.started_ms = now_ms
        self.ticket = 0
        self.is_asking = False
        self.signal: Signal | None = None


class AcquireQueue:
    """A `WaitingRoom` under a lock, with a signal for each call that sleeps.

    If an exception cuts a step short, only the table of calls is trusted: they enter a new room.
    """

    def __init__(
        self,
        new_room: Callable[[], WaitingRoom],
        lock: SectionLock,
        now_ms: Callable[[], float],
        new_signal: Callable[[], Signal],
        wake: Callable[[Signal], object],
    ) -> None:
        self.room = new_room()
        self.on_new_room: Callable[[], None] | None = None
        self.callers: set[Hashable] = set()
        self.closed = False
        self._new_room = new_room
        self._lock = lock
        self._now_ms = now_ms
        self._new_signal = new_signal
        self._wake = wake
        self.calls: dict[int, AcquireCall] = {}  # by ticket, and so in order of arrival

    def acquire(
        self,
        call: AcquireCall,
        take: Callable[[Query], Any],
        sleep: Callable[[Any, float], Any],
    ) -> Steps[Decision]:
        try:
            return (yield from self._ask_in_turn(call, take, sleep))
        except BaseException:
            self._lock.now_or_after(partial(self.step, self._leave, call))
            raise

    def _ask_in_turn(
        self, call: AcquireCall, take: Callable[[Query], Any], sleep: Callable[[Any, float], Any]
    ) -> Steps[Decision]:
        while True:
            step = self.step(self._next_step, call)
            if isinstance(step, GiveUp):
                raise Denied(step.denial)
            if isinstance(step, Ask):
                try:
                    decision: Decision = yield partial(take, (*call.query[:3], step.timeout_ms))
                except NoDecision as error:
                    if not self.step(self._note_no_decision, call, error):
                        raise
                else:
                    self.step(self._note_decision, call, decision)
                    if decision:
                        return decision
            elif self.closed:
                raise ClientClosed
            else:
                yield partial(sleep, call.signal, max(0, step.until_ms - self._now_ms()) / 1000)

    def close(self) -> None:
        """It takes no lock, so that a signal handler can close a client at any moment."""
        self.closed = True
        self._wake_all()

    def step(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Let `work` use the room, and then wake the calls that it has made way for."""
        result: _Result = self._lock.run(self._step, work, arguments)
        return result

    # Under the lock

    def _step(self, work: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        try:
            result = work(*arguments)
            self._wake_those_named()
        except BadArgument:
            raise
        except BaseException:
            self.start_afresh()
            raise
        return result

    def start_afresh(self) -> None:
        calls, self.calls, self.room = self.calls, {}, self._new_room()
        self.callers.clear()
        for call in calls.values():
            self._enter(call)
        if self.on_new_room is not None:
            self.on_new_room()
        self._wake_all()

    def _enter(self, call: AcquireCall) -> None:
        limits, guards, _, timeout_ms = call.query
        call.is_asking = False
        call.ticket = self.room.enter(
            limits,
            guards,
            now_ms=call.started_ms,
            horizon_ms=call.horizon_ms,
            timeout_ms=inf if timeout_ms is None else timeout_ms,
            outlasts_outages=call.on_no_decision == "wait",
        )
        self.calls[call.ticket] = call
        if call.caller is not None:
            self.callers.add(call.caller)

    def _next_step(self, call: AcquireCall) -> Step:
        if not call.ticket:
            self._enter(call)
        step = self.room.next_step(call.ticket, now_ms=self._now_ms())
        call.is_asking, call.signal = isinstance(step, Ask), None
        if isinstance(step, GiveUp):
            self._leave(call)
        elif not call.is_asking:
            call.signal = self._new_signal()
        return step

    def _note_decision(self, call: AcquireCall, decision: Decision) -> None:
        if call.is_asking:  # else it asked from an earlier room
            self.room.decided(call.ticket, decision._result, now_ms=self._now_ms())
        if decision:
            self._leave(call)

    def _note_no_decision(self, call: AcquireCall, error: NoDecision) -> bool:
        """Returns whether the call goes on."""
        if what_follows(error, call.on_no_decision) == "wait" and (
            not call.is_asking or self.room.undecided(call.ticket, now_ms=self._now_ms())
        ):
            return True
        self.room.leave(call.ticket, no_decision=True)
        self._leave(call)
        return False

    def _leave(self, call: AcquireCall) -> None:
        if self.calls.get(call.ticket) is call:
            del self.calls[call.ticket]
            self.callers.discard(call.caller)
            self.room.leave(call.ticket)

    def _wake_those_named(self) -> None:
        for ticket in self.room.take_woken():
            if (call := self.calls.get(ticket)) and call.signal is not None:
                self._wake(call.signal)

    def _wake_all(self) -> None:
        for call in self.calls.copy().values():
            if (signal := call.signal) is not None:
                self._wake(signal)
