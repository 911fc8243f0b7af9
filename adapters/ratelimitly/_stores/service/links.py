"""How the service store reaches a driver. One event loop has one, and threads have `pool.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from ratelimitly_core import Complete, Engine, ServerEndpoint, Statistics

from ..._runtimes.base import AsyncRuntime, Runtime, SyncRuntime
from ..settings import Settings
from .calls import DriverCall, Start, close_gracefully, new_engine
from .driver import Driver
from .totals import Totals

_Runtime = TypeVar("_Runtime", bound=Runtime)

DriverJob = Callable[[Driver[Any]], object]


class LoopLink(Generic[_Runtime]):
    """One driver serves all the callers of one event loop. `Pool` has the same methods."""

    call: Callable[[Start], Any]
    """Start a call and wait for its `Complete`. Any exception meanwhile cancels it."""

    def __init__(self, settings: Settings, engine: Engine, runtime: _Runtime) -> None:
        self._settings = settings
        self._runtime = runtime
        self._driver = Driver(settings, engine, runtime)
        self._detours = Totals()
        self.warn = self._driver.warn
        self.let_go_after_fork = self._driver.let_go_after_fork
        runtime.protect(self.call)

    def post(self, start: Start) -> None:
        """Start a call that nobody waits for."""
        self._driver.begin(DriverCall(start))

    def in_background(self, job: DriverJob) -> bool:
        """From any thread: have `job` use a driver soon. Returns whether that is possible."""
        self._runtime.call_soon(partial(job, self._driver))
        return True

    def is_nested(self) -> bool:
        """Whether the caller has interrupted the driver that `in_background` uses."""
        return self._driver.in_step

    def statistics(self) -> Statistics:
        return self._detours.plus(self._driver.engine.statistics())

    def drain(self) -> Any:
        """Refuse new calls, and wait for the others to end."""
        return None if self.is_nested() else self.call(close_gracefully)

    def abort(self, *, later: bool) -> None:
        self._driver.abort()

    def let_go(self) -> None:
        """Leave the engine to a link on another loop, or raise `RuntimeError` if it is in use."""
        if not self._driver.released:
            if self._runtime.is_running():
                raise RuntimeError(self._runtime.busy_message)
            self._driver.let_go()


class SyncLoopLink(LoopLink[SyncRuntime]):
    def call(self, start: Start) -> Complete:
        if self.is_nested():
            endpoints = None if self._driver.released else self._driver.engine.endpoints
            spare = self._runtime.new_spare()
            return call_aside(start, self._settings, endpoints, spare, self._detours)
        return call_and_wait(self._driver, start)

    def post(self, start: Start) -> None:
        if self.is_nested():
            self.call(start)
        else:
            super().post(start)

    def is_nested(self) -> bool:
        return self._driver.in_step or not self._runtime.can_wait()


class AsyncLink(LoopLink[AsyncRuntime]):
    async def call(self, start: Start) -> Complete:
        runtime = self._runtime
        if (pending := runtime.before_call()) is not None:
            await pending
        call = DriverCall(start, runtime.new_signal())
        try:
            self._driver.begin(call)
            if call.outcome is None:
                await runtime.wait(call.signal, None)
            else:
                await runtime.yield_to_others()
            return call.outcome or _woken_too_soon(runtime)
        except BaseException:
            self._driver.cancel(call)
            raise


def call_and_wait(driver: Driver[SyncRuntime], start: Start) -> Complete:
    runtime = driver.runtime
    call = DriverCall(start, runtime.new_signal())
    try:
        driver.begin(call)
        if call.outcome is None:
            runtime.wait(call.signal, None)
        return call.outcome or _woken_too_soon(runtime)
    except BaseException:  # gevent.Timeout and GreenletExit are not Exceptions
        driver.cancel(call)
        raise


def call_aside(
    start: Start,
    settings: Settings,
    endpoints: Sequence[ServerEndpoint] | None,
    spare: SyncRuntime,
    totals: Totals,
) -> Complete:
    """Make a call with an engine and a socket of its own, as the usual ones can't serve it now.

    `endpoints` is `None` for a closed client. If it is empty, the call makes its own lookup.
    """
    driver = Driver(settings, new_engine(settings, report_delay_ms=0, steering=False), spare)
    try:
        if endpoints is None:
            driver.abort()
        elif endpoints:
            driver.engine.set_endpoints(endpoints, now_ms=spare.now_ms())
        return call_and_wait(driver, start)
    finally:
        driver.abort()
        totals.add(driver.engine.statistics())


def _woken_too_soon(runtime: Runtime) -> Complete:
    raise RuntimeError(f"{type(runtime).__name__}.wait() returned before its signal was set")
