"""An asyncio loop whose time is a simulation's. Where another loop would sleep, it runs that.

Only asyncio's public seams are used: the selector, `time`, and the methods that schedule work.

looptime and async-solipsism don't fit, because each owns its clock and jumps to the loop's next
timer, so the simulation would have to be driven from loop timers and rounded to their resolution.
looptime also lets executor threads run in real time, which a seed can't replay, and
async-solipsism refuses `call_soon_threadsafe` from other threads, which anyio's workers need.
"""

import asyncio
import selectors
import threading
from collections.abc import Callable
from math import inf, nextafter
from typing import Any

from ratelimitly_core.testing import Simulation

_THREAD_PATIENCE_SECONDS = 2.0


class _Selector(selectors.DefaultSelector):
    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self.has_work = False
        self._simulation = simulation
        self._has_failed = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(0)
        # After a failure the loop must still be able to cancel its tasks.
        if ready or (self._has_failed and timeout == 0):
            return ready
        self.has_work, self._has_failed = False, True
        self._simulation.run(self._to_ms(timeout), until=lambda: self.has_work)
        if timeout is None and not self.has_work:
            ready = super().select(_THREAD_PATIENCE_SECONDS if threading.active_count() > 1 else 0)
            if not ready:
                raise RuntimeError("every task is waiting, and nothing is left to happen")
        self._has_failed = False
        return ready

    def _to_ms(self, timeout: float | None) -> float | None:
        if timeout is None:
            return None
        # After some months a float is coarser than asyncio's resolution, and a timer that is due
        # fires only once the clock has passed it.
        now_ms = self._simulation.now_ms
        step_ms = nextafter(now_ms, inf) - now_ms
        return round(timeout * 1000, 7) + (4 * step_ms if step_ms > 1e-7 else 0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.__selector = _Selector(simulation)
        super().__init__(self.__selector)

    def time(self) -> float:
        return self.simulation.now_ms / 1000

    def call_soon(self, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self.__selector.has_work = True
        return super().call_soon(*arguments, **options)

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> "asyncio.Future[Any]":
        """In place and in no time, as a thread would end at another moment in each run."""

        async def call() -> Any:
            return func(*args)

        return self.create_task(call())
