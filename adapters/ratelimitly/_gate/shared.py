"""One `StrategyGate` that threads, tasks, signal handlers and finalizers may all use.

The gate and its strategy run under a lock, and listeners after it. Whatever needs no answer, such
as leaving, is an *order*: it is queued first, and carried out by whoever has the lock next. So an
order outlives an interrupt, and code that interrupts the lock's holder can still give one.
"""

import _thread
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import TypeVar

from ratelimitly_core.engine import is_interrupt
from ratelimitly_core.flow import StrategyGate

from .._notices import run_notices

_Answer = TypeVar("_Answer")
_Other = TypeVar("_Other")

Clock = Callable[[], float]
Step = Callable[[StrategyGate, float], _Answer]


class SharedGate:
    def __init__(self, gate: StrategyGate) -> None:
        self.wakers: dict[Hashable, Callable[[], object]] = {}
        """How to wake each call that sleeps. These run under the lock."""

        self._gate = gate
        self._orders: deque[Step[object]] = deque()
        self._start_in_this_process()

    def ask(self, step: Step[_Answer], clock: Clock, *, if_nested: _Other) -> _Answer | _Other:
        """`if_nested` is the answer for code that has interrupted this thread's own step."""
        if self._pid != os.getpid():
            self._start_in_this_process()
            self._orders.append(_abandon_all)
        thread, me = threading.get_ident(), object()
        try:
            if self._stepping.setdefault(thread, me) is not me:
                return if_nested
            self._lock.acquire()
            now_ms = clock()
            self._carry_out_orders(now_ms)
            answer = step(self._gate, now_ms)
            self._wake(self._gate.take_woken())
            notices = self._gate.take_notices()
            self._lock.release()
            del self._stepping[thread]
        except BaseException:
            # No call comes before the release, so no second signal can. A `with` would not do:
            # Python 3.14 can be interrupted between taking a lock and guarding the block.
            if thread in self._stepping and self._stepping[thread] is me:
                try:
                    self._lock.release()
                except RuntimeError:
                    pass  # it is not this thread's
                finally:
                    del self._stepping[thread]
            self._wake(list(self.wakers))  # a wake-up may have been lost
            raise
        run_notices(notices)
        if self._orders:
            self._settle(clock)
        return answer

    def order(self, step: Step[object], clock: Clock) -> None:
        """`step` must be safe to repeat."""
        self._orders.append(step)
        self._settle(clock)

    def _settle(self, clock: Clock) -> None:
        self.ask(lambda gate, now_ms: None, clock, if_nested=None)

    def _start_in_this_process(self) -> None:
        # It knows its owner, so it is safe to try to release. Once gevent has patched,
        # `threading.RLock` is Python code, which an interrupt can break.
        self._lock = _thread.RLock()
        self._stepping: dict[int, object] = {}
        self._pid = os.getpid()

    def _carry_out_orders(self, now_ms: float) -> None:
        while self._orders:
            try:
                self._orders[0](self._gate, now_ms)
            except Exception as error:
                if not is_interrupt(error):  # the strategy's own, which would only come again
                    self._orders.popleft()
                raise
            self._orders.popleft()

    def _wake(self, calls: list[Hashable]) -> None:
        for call in calls:
            if wake := self.wakers.get(call):
                wake()


def _abandon_all(gate: StrategyGate, now_ms: float) -> None:
    """In a forked child, the threads that would end these calls are gone."""
    for call in gate.calls():
        gate.leave(call, "abandoned", now_ms=now_ms)
