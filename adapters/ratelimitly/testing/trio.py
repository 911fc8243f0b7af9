"""The trio client on a simulated network."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from ratelimitly_core.testing import Host, Simulation

from .._extras import needs_extra
from .._runtimes.base import AsyncRuntime, Callback
from ._host_runtime import OnHost, SimulatedBase

with needs_extra("trio"):
    import trio

    from .._runtimes.trio import TIMER_LATENESS_MS, TrioRuntime
    from ..trio import Client

__all__ = ["SimulatedClient"]

_ROUNDING_MS = 1e-6


class _SimulatedTrioRuntime(OnHost, TrioRuntime):
    """trio's own timer moves the simulation on."""

    def __init__(self, simulation: Simulation, host: Host, in_step: Callable[[], bool]) -> None:
        super().__init__(host)
        self._simulation = simulation
        self._in_step = in_step

    def now_ms(self) -> float:
        # A task can wake before the timer does, so reading the simulation's time catches it up.
        # But one of the driver's steps must not start another inside itself.
        return self.host.now_ms if self._in_step() else self._simulation.now_ms

    async def wait(self, signal: Any, seconds: float | None) -> None:
        try:
            await super().wait(signal, seconds)
        finally:
            self.now_ms()

    async def before_call(self) -> None:
        while (now_ms := self.now_ms()) < self.host.resumes_ms:
            await trio.sleep((self.host.resumes_ms - now_ms + _ROUNDING_MS) / 1000)
        await super().before_call()

    async def run(self, started: Callback) -> None:
        def set_alarm(at_ms: float) -> None:
            TrioRuntime.set_timer(self, at_ms - TIMER_LATENESS_MS, lambda: follower.on_alarm())

        trio_clock_ms = partial(TrioRuntime.now_ms, self)
        with closing(self._simulation.follow(trio_clock_ms, set_alarm)) as follower:
            await super().run(started)


class SimulatedClient(SimulatedBase, Client):
    """The trio client, with a simulation whose time follows trio's clock.

    Run it under `trio.testing.MockClock(autojump_threshold=0)`, and pass time with `trio.sleep`.
    It takes the arguments of the blocking one. The seed fixes the network's behaviour, but not
    the order in which trio runs tasks that wake together.
    """

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        with self._checking_exit(error):
            await super().__aexit__(error_type, error, traceback)

    def close(self) -> None:
        _ = self._simulation.now_ms  # reading this runs the simulation up to trio's time
        super().close()

    def new_runtime(self) -> AsyncRuntime:
        session = self._session
        return _SimulatedTrioRuntime(
            self._simulation,
            self._host,
            lambda: bool(session.binding.store and session.binding.store.is_nested()),
        )
