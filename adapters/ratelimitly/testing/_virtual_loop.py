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
from functools import partial
from math import inf, nextafter
from time import monotonic
from typing import Any

from ratelimitly_core.testing import Simulation

from ._worker_threads import WorkerThreads

_THREAD_PATIENCE_SECONDS = 2.0
_REAL_STEP_SECONDS = 0.01


class _Selector(selectors.DefaultSelector):
    def __init__(self, simulation: Simulation, workers: WorkerThreads) -> None:
        super().__init__()
        self.has_work = False
        self._simulation = simulation
        self._workers = workers
        self._waiting_since: float | None = None
        self._has_failed = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(0)
        if not ready and timeout != 0 and self._workers.are_busy():
            timeout = min(timeout or inf, _REAL_STEP_SECONDS)
            ready = super().select(max(timeout, self._patience_left()))
        if ready:
            self._waiting_since = None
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

    def _patience_left(self) -> float:
        """Time stands still for a worker, but not for ever: it may wait for a task that sleeps.

        After that, time passes no faster than real time until the loop hears from a thread.
        """
        if self._waiting_since is None:
            self._waiting_since = monotonic()
        return self._waiting_since + _THREAD_PATIENCE_SECONDS - monotonic()

    def _to_ms(self, timeout: float | None) -> float | None:
        if timeout is None:
            return None
        # After some months a float is coarser than asyncio's resolution, and a timer that is due
        # fires only once the clock has passed it.
        now_ms = self._simulation.now_ms
        step_ms = nextafter(now_ms, inf) - now_ms
        return round(timeout * 1000, 7) + (4 * step_ms if step_ms > 1e-7 else 0)


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, simulation: Simulation, workers: WorkerThreads) -> None:
        self.simulation = simulation
        self.__workers = workers
        self.__selector = _Selector(simulation, workers)
        super().__init__(self.__selector)

    def time(self) -> float:
        return self.simulation.now_ms / 1000

    def call_soon(self, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        self.__selector.has_work = True
        return super().call_soon(*arguments, **options)

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *arguments: Any, **options: Any
    ) -> asyncio.Handle:
        if threading.get_ident() != self.__workers.loop_thread:
            callback = partial(self.__workers.run_for_thread, callback)
        return super().call_soon_threadsafe(callback, *arguments, **options)

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> "asyncio.Future[Any]":
        """In place and in no time, as a thread would end at another moment in each run."""

        async def call() -> Any:
            return func(*args)

        return self.create_task(call())
