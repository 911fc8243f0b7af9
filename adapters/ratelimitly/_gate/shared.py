"""One `StrategyGate` that threads, tasks, signal handlers and finalizers may all use."""

import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from ratelimitly_core.flow import StrategyGate

from .._lock import STRATEGY_LOCK
from .._notices import run_notices

_Answer = TypeVar("_Answer")

Clock = Callable[[], float]
GateStep = Callable[[StrategyGate, float], _Answer]


class SharedGate:
    """The gate and its strategy run under the lock, and listeners after it."""

    def __init__(self, gate: StrategyGate) -> None:
        self.wakers: dict[Hashable, Callable[[], object]] = {}
        """How to wake each call that sleeps. These run under the lock."""

        self._gate = gate
        self._pid = os.getpid()

    def ask(self, step: GateStep[_Answer], clock: Clock) -> _Answer:
        """It raises `LockBusy` for a nested call."""
        answer, notices = STRATEGY_LOCK.run(lambda: self._step(step, clock))
        run_notices(notices)
        return answer

    def tell(self, step: GateStep[object], clock: Clock) -> None:
        """For a step that needs no answer, such as leaving."""
        STRATEGY_LOCK.now_or_after(partial(self.ask, step, clock))

    def _step(
        self, step: GateStep[_Answer], clock: Clock
    ) -> tuple[_Answer, list[Callable[[], object]]]:
        try:
            if self._pid != os.getpid():
                self._abandon_all(clock())
            answer = step(self._gate, clock())
            self._wake(self._gate.take_woken())
        except BaseException:
            self._wake(list(self.wakers))  # a wake-up may have been lost
            raise
        return answer, self._gate.take_notices()

    def _abandon_all(self, now_ms: float) -> None:
        """In a forked child, the threads that would end these calls are gone."""
        self.wakers.clear()
        for call in self._gate.calls():
            self._gate.leave(call, "abandoned", now_ms=now_ms)
        self._pid = os.getpid()

    def _wake(self, calls: list[Hashable]) -> None:
        for call in calls:
            if wake := self.wakers.get(call):
                wake()
