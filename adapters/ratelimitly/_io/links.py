"""What a client's methods call: a link to a driver, for as long as one process and loop last."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from ratelimitly_core import Complete, Engine, Guard, Limit, ServerEndpoint, Statistics

from .calls import Call, Start, close_gracefully
from .collector import Collector
from .driver import Driver
from .lobby import Lobby, Visit
from .runtime import AsyncRuntime, Runtime, SyncRuntime, checkpoint
from .settings import Settings
from .totals import Totals

_Runtime = TypeVar("_Runtime", bound=Runtime)


class Link(ABC):
    now_ms: Callable[[], float]
    _lobby: Lobby

    @abstractmethod
    def is_current(self) -> bool:
        """Whether the caller is on the loop that this link was made for."""

    @abstractmethod
    def visit(self, limits: list[Limit], guards: list[Guard], timeout_ms: float) -> Visit:
        """Begin an `acquire`."""

    @abstractmethod
    def post(self, start: Start) -> None:
        """Start a call that nobody waits for."""

    def bucket_clock(self) -> Callable[[], float]:
        """The clock by which granted tokens return."""
        return self.now_ms

    def owe(self, debts: Sequence[tuple[Limit, int]]) -> None:
        """Put debts first in their lines, and pay them in the background."""
        if debts and not self._lobby.closed:
            self._lobby.new_debts.extend(debts)
            self._lobby.collect()

    def take_debts(self) -> list[tuple[Limit, int]]:
        """What is still owed, for the link that succeeds this one."""
        self._lobby.start_over()
        debts, self._lobby.new_debts = self._lobby.new_debts, deque()
        return list(debts)

    @abstractmethod
    def warn(self, topic: object, message: str) -> None: ...

    @abstractmethod
    def statistics(self) -> Statistics: ...

    @abstractmethod
    def abort(self, *, later: bool) -> None:
        """From any thread: end every call. `later` is for a finalizer, which may run anywhere."""

    @abstractmethod
    def let_go(self) -> None:
        """Make way for a link to another loop, or raise `RuntimeError` if this one is in use."""

    @abstractmethod
    def let_go_after_fork(self) -> None: ...


class SyncLink(Link):
    @abstractmethod
    def call(self, start: Start) -> Complete:
        """Start a call and wait for its outcome. Any exception meanwhile cancels it."""

    @abstractmethod
    def sleep(self, signal: Any, seconds: float) -> None:
        """Wait for one of the lobby's signals."""

    @abstractmethod
    def drain(self) -> None:
        """Refuse new calls, and wait for the others to end."""


class _LoopLink(Link, Generic[_Runtime]):
    """One driver serves all the callers of one event loop."""

    def __init__(self, settings: Settings, engine: Engine, runtime: _Runtime) -> None:
        self.runtime = runtime
        self.now_ms = runtime.now_ms
        self._settings = settings
        self._driver = Driver(settings, engine, runtime)
        self._lobby = Lobby(settings, runtime.now_ms, runtime.new_signal)
        self._lobby.collect = partial(runtime.call_soon, Collector(self._lobby, self._driver).run)

    @property
    def in_step(self) -> bool:
        return self._driver.in_step

    def is_current(self) -> bool:
        return self.runtime.is_current()

    def visit(self, limits: list[Limit], guards: list[Guard], timeout_ms: float) -> Visit:
        return self._lobby.visit(None, limits, guards, timeout_ms)

    def post(self, start: Start) -> None:
        self._driver.begin(Call(start))

    def warn(self, topic: object, message: str) -> None:
        self._driver.warn(topic, message)

    def statistics(self) -> Statistics:
        return self._driver.engine.statistics()

    def abort(self, *, later: bool) -> None:
        is_safe_now = self.is_current() and not (later or self._is_nested())
        if is_safe_now or not self.runtime.is_running():
            self._abort()
        else:
            self.runtime.call_soon(self._abort)

    def _is_nested(self) -> bool:
        return self._driver.in_step

    def _start_draining(self, engine: Engine, now_ms: float) -> int:
        self._lobby.close()
        return close_gracefully(engine, now_ms)

    def _abort(self) -> None:
        self._lobby.close()
        self._driver.abort()

    def let_go(self) -> None:
        if not self._driver.released:
            if self.runtime.is_running():
                raise RuntimeError(self.runtime.busy_message)
            self._driver.let_go()


class SyncLoopLink(_LoopLink[SyncRuntime], SyncLink):
    def __init__(self, settings: Settings, engine: Engine, runtime: SyncRuntime) -> None:
        super().__init__(settings, engine, runtime)
        self._detours = Totals()

    def call(self, start: Start) -> Complete:
        if self._is_nested():
            endpoints = None if self._driver.released else self._driver.engine.endpoints
            spare = self.runtime.new_spare()
            return call_aside(start, self._settings, endpoints, spare, self._detours)
        return call_and_wait(self._driver, start)

    def post(self, start: Start) -> None:
        if self._is_nested():
            self.call(start)
        else:
            super().post(start)

    def visit(self, limits: list[Limit], guards: list[Guard], timeout_ms: float) -> Visit:
        lobby = self._lobby.apart() if self._is_nested() else self._lobby
        return lobby.visit(self.runtime.current_caller(), limits, guards, timeout_ms)

    def sleep(self, signal: Any, seconds: float) -> None:
        if self._is_nested():
            spare = self.runtime.new_spare()
            spare.wait(spare.new_signal(), seconds)
        else:
            self.runtime.wait(signal, seconds)

    def drain(self) -> None:
        if not self._is_nested():
            self.call(self._start_draining)

    def statistics(self) -> Statistics:
        return self._detours.plus(super().statistics())

    def let_go_after_fork(self) -> None:
        self._driver.let_go_after_fork()
        if self.is_current():
            self._lobby.close()  # the parent's greenlets run on in the child

    def _is_nested(self) -> bool:
        return self._driver.in_step or not self.runtime.can_wait()


class AsyncLink(_LoopLink[AsyncRuntime]):
    def __init__(self, settings: Settings, engine: Engine, runtime: AsyncRuntime) -> None:
        super().__init__(settings, engine, runtime)
        runtime.protect(self.call)

    async def call(self, start: Start) -> Complete:
        """Start a call and wait for its outcome. Any exception meanwhile cancels it."""
        runtime = self.runtime
        if (pending := runtime.before_call()) is not None:
            await pending
        call = Call(start, runtime.new_signal())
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

    async def checkpoint(self) -> None:
        """Let other tasks run, for a call that ends without asking the engine."""
        await checkpoint(self.runtime)

    async def drain(self) -> None:
        await self.call(self._start_draining)

    def let_go_after_fork(self) -> None:
        self._driver.let_go_after_fork()


def call_and_wait(driver: Driver[SyncRuntime], start: Start) -> Complete:
    runtime = driver.runtime
    call = Call(start, runtime.new_signal())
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
    driver = Driver(settings, settings.new_engine(report_delay_ms=0, steering=False), spare)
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
