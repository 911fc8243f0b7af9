"""The asyncio client on a simulated network, and a way to run asyncio in its virtual time."""

import asyncio
import random
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from ratelimitly_core import RequestPolicy
from ratelimitly_core.testing import Simulation

from .._runtimes.asyncio import AsyncioRuntime
from .._runtimes.base import AsyncRuntime
from ..asyncio import Client
from ._host_runtime import OnHost, SimulatedBase
from ._virtual_loop import VirtualLoop
from ._worker_threads import WorkerThreads

__all__ = ["SimulatedClient", "run"]

_Result = TypeVar("_Result")


def run(main: Coroutine[Any, Any, _Result], simulation: Simulation | None = None) -> _Result:
    """As `asyncio.run`, in the time of `simulation`, or of a new one without faults.

    The `random` module follows the simulation's seed meanwhile. An exception gets the timeline.

    Work in threads takes no virtual time. A function given to `asyncio.to_thread` or
    `run_in_executor` runs on the loop's thread. For anyio's workers, which run FastAPI's plain
    `def` routes, time stands still unless they wait for a coroutine. A worker that is silent for
    two real seconds may be waiting for a sleeping task, so time then passes at its real pace.
    Time does not wait for other threads, or for real sockets.

    Raises:
        RuntimeError: Every task is waiting, and nothing is left to happen.
    """
    if not asyncio.iscoroutine(main):
        raise TypeError(f"run takes a coroutine, as in run(main()), not {type(main).__name__}")
    if not isinstance(simulation, Simulation | None):
        main.close()
        raise TypeError(f"simulation must be a Simulation, not {type(simulation).__name__}")
    followed, workers = simulation or Simulation(), WorkerThreads()
    random_state = random.getstate()
    try:
        random.seed(followed.seed)
        with (
            asyncio.Runner(loop_factory=lambda: VirtualLoop(followed, workers)) as runner,
            workers.watching(runner),
        ):
            return runner.run(main)
    except Exception as error:
        followed.timeline.attach(error)
        raise
    finally:
        random.setstate(random_state)


def _running_simulation() -> Simulation | None:
    with suppress(RuntimeError):
        if isinstance(loop := asyncio.get_running_loop(), VirtualLoop):
            return loop.simulation
    return None


class _SimulatedAsyncioRuntime(OnHost, AsyncioRuntime):
    async def before_call(self) -> None:
        while self.host.resumes_ms > self.host.now_ms:
            resumed = self.new_signal()
            self.host.call_at(self.host.resumes_ms, resumed.set)
            await self.wait(resumed, None)


class SimulatedClient(SimulatedBase, Client):
    """The asyncio client, for code under `run`, with the arguments of the blocking one.

    Made under `run`, it joins that run's simulation. If you make it earlier, pass its
    `simulation` to `run`.
    """

    def __init__(
        self,
        simulation: Simulation | None = None,
        policy: RequestPolicy | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of any client."""
        super().__init__(
            _running_simulation() if simulation is None else simulation, policy, **options
        )

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        with self._checking_exit(error):
            await super().__aexit__(error_type, error, traceback)

    def new_runtime(self) -> AsyncRuntime:
        if _running_simulation() is not self._simulation:
            raise RuntimeError(
                "this loop doesn't follow the client's simulation: start it with "
                "ratelimitly.testing.asyncio.run(main(), client.simulation)"
            )
        return _SimulatedAsyncioRuntime(self._host)
