"""The links to the store. They need a runtime only to sleep, to yield, and to time debts."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from os import getpid
from threading import get_ident
from typing import Any

from ratelimitly_core import Complete, Engine, Guard, Limit, Statistics

from .._io.calls import Call, Start
from .._io.collector import Collector
from .._io.driver import Driver
from .._io.links import AsyncLink, Link, SyncLink, SyncLoopLink
from .._io.lobby import Lobby, Visit
from .._io.runtime import AsyncRuntime, Callback, Runtime, SyncRuntime
from .._io.settings import Settings
from .._io.threads import Latch
from .claims import Claim
from .engines import engines_for
from .store import STORE

# A waiter looks up this often, in case the one ahead was interrupted even in its leaving.
_LONGEST_SLEEP_SECONDS = 1.0


class _StoreDriver(Driver[Any]):
    """Its own engine stays idle, so it opens nothing. It keeps the collector's alarm."""

    ask: Callable[[Start], Complete]

    def begin(self, call: Call) -> None:
        call.outcome = self.ask(call.start)
        if call.signal is not None:
            call.signal.set()


class _ToStore(Link):
    """The client is closed when its lobby is."""

    _driver: Driver[Any]

    def _join(self, settings: Settings, engine: Engine, runtime: Runtime) -> None:
        self._engines = engines_for(settings, engine)
        self._driver = driver = _StoreDriver(settings, engine, runtime)
        driver.ask = self._ask
        self._lobby.collect = partial(runtime.call_soon, Collector(self._lobby, driver).run)
        self._pid = getpid()
        STORE.listen(self)
        STORE.announce(runtime.log)

    def bucket_clock(self) -> Callable[[], float]:
        return lambda: self.now_ms() + STORE.skipped_ms

    def on_store_changed(self, *, was_reset: bool) -> None:
        if self._pid == getpid():
            self._lobby.forget(self._call_where_waiters_are, drop_debts=was_reset)

    def post(self, start: Start) -> None:
        self._ask(start)

    def statistics(self) -> Statistics:
        return self._engines.statistics()

    def _ask(self, start: Start) -> Complete:
        return self._engines.call(start, closed=self._lobby.closed)

    def _call_where_waiters_are(self, callback: Callback) -> None:
        self._driver.runtime.call_soon(callback)


class _NoLoop(SyncRuntime):
    """With no thread to pay debts, the callers do that in passing, one at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.turn = Claim()
        self._soon: dict[Callback, None] = {}
        self._timer: tuple[float, Callback] = inf, bool

    def watch(self, sock: object, on_readable: Callback) -> None:
        raise NotImplementedError("the store has no socket")

    def unwatch(self, sock: object) -> None:
        pass

    def set_timer(self, at_ms: float, on_due: Callback) -> None:
        self._timer = at_ms, on_due

    def call_soon(self, callback: Callback) -> None:
        self._soon[callback] = None

    def new_signal(self) -> Latch:
        return Latch()

    def wait(self, signal: Latch, seconds: float | None) -> None:
        self.do_what_is_due()
        timer_seconds = max(0.001, (self._timer[0] - self.now_ms()) / 1000)
        signal.wait(min(inf if seconds is None else seconds, timer_seconds, _LONGEST_SLEEP_SECONDS))
        self.do_what_is_due()

    def do_what_is_due(self) -> None:
        if self._soon or self._timer[0] <= self.now_ms():
            self.turn.run_if_free(self._run)

    def _run(self) -> None:
        if self._timer[0] <= self.now_ms():
            self._timer[1]()  # which sets the timer anew
        while self._soon:
            callback = next(iter(self._soon.copy()))
            try:
                del self._soon[callback]
                callback()
            except BaseException:
                self._soon[callback] = None
                raise


class ThreadsLink(_ToStore, SyncLink):
    """In the place of the blocking client's pool."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._runtime = runtime = _NoLoop()
        self.now_ms = runtime.now_ms
        self._lobby = Lobby(settings, runtime.now_ms, runtime.new_signal)
        self._join(settings, engine, runtime)

    def is_current(self) -> bool:
        return True

    def call(self, start: Start) -> Complete:
        self._runtime.do_what_is_due()
        return self._ask(start)

    def owe(self, debts: Sequence[tuple[Limit, int]]) -> None:
        super().owe(debts)
        self._runtime.do_what_is_due()

    def on_store_changed(self, *, was_reset: bool) -> None:
        super().on_store_changed(was_reset=was_reset)
        if self._pid == getpid():
            self._runtime.do_what_is_due()

    def visit(self, limits: list[Limit], guards: list[Guard], timeout_ms: float) -> Visit:
        # A nested call must not wait behind a debt that the call it interrupts is paying.
        is_paying = self._runtime.turn.is_held_by_this_thread()
        lobby = self._lobby.apart() if is_paying else self._lobby
        self._runtime.do_what_is_due()
        return lobby.visit(get_ident(), limits, guards, timeout_ms)

    def sleep(self, signal: Latch, seconds: float) -> None:
        self._runtime.wait(signal, seconds)

    def warn(self, topic: object, message: str) -> None:
        self._driver.warn(topic, message)

    def drain(self) -> None:
        self._lobby.close()

    def abort(self, *, later: bool) -> None:
        self._lobby.close()

    def let_go(self) -> None:
        pass

    def let_go_after_fork(self) -> None:
        pass

    def _call_where_waiters_are(self, callback: Callback) -> None:
        callback()


class SyncStoreLink(_ToStore, SyncLoopLink):
    def __init__(self, settings: Settings, engine: Engine, runtime: SyncRuntime) -> None:
        super().__init__(settings, engine, runtime)
        self._join(settings, engine, runtime)

    def call(self, start: Start) -> Complete:
        outcome = self._ask(start)
        if not self._is_nested():  # or a loop of calls would starve the other callers
            self.runtime.wait(self.runtime.new_signal(), 0)
        return outcome

    def drain(self) -> None:
        self._lobby.close()

    def _is_nested(self) -> bool:
        return self._engines.is_in_call() or super()._is_nested()


class AsyncStoreLink(_ToStore, AsyncLink):
    def __init__(self, settings: Settings, engine: Engine, runtime: AsyncRuntime) -> None:
        super().__init__(settings, engine, runtime)
        self._join(settings, engine, runtime)

    async def drain(self) -> None:
        self._lobby.close()
        await self.checkpoint()
