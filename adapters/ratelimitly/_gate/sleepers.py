"""How a gate's caller sleeps, and how any thread, handler or finalizer wakes it."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from .._extras import needs_extra
from .._io.runtime import AsyncRuntime
from .._io.threads import Latch
from .._runtimes.detection import gevent_is_in_use, trio_is_in_use

# A blocked caller looks up this often, in case its waker was interrupted even in its clean-up.
_LONGEST_BLOCK_SECONDS = 1.0
_LONGEST_AWAIT_SECONDS = 3600.0  # platforms refuse timeouts that are too long


class Sleeper(NamedTuple):
    """One caller, for one sleep."""

    caller: Hashable
    wake: Callable[[], object]
    sleep: Callable[[float], Any]
    longest_seconds: float
    """0 where sleeping is impossible."""


class Blocking:
    """Threads and greenlets, which may share a gate."""

    def __init__(self, runtime: str | None) -> None:
        if runtime not in (None, "threads", "gevent"):
            raise ValueError(f"runtime must be 'threads', 'gevent' or None, not {runtime!r}")
        self._runtime = runtime
        self._thread = threading.local()

    def now_ms(self) -> float:
        return monotonic() * 1000

    def sleeper(self) -> Sleeper:
        if self._runtime is None and gevent_is_in_use():
            # Unpatched, the main greenlet looks like a thread, but must let the others run.
            self._thread.has_greenlets = True
        if self._runtime != "gevent" and not hasattr(self._thread, "has_greenlets"):
            latch = Latch()
            return Sleeper(threading.get_ident(), latch.set, latch.wait, _LONGEST_BLOCK_SECONDS)
        with needs_extra("gevent"):
            import gevent.event
        hub: Any = gevent.get_hub()
        event, caller = gevent.event.Event(), gevent.getcurrent()
        wake = partial(hub.loop.run_callback_threadsafe, event.set)
        return Sleeper(caller, wake, event.wait, 0 if caller is hub else _LONGEST_BLOCK_SECONDS)


class Loop:
    """One event loop, with a clock that goes on from that of the gate's `previous` one.

    Each `trio.run` starts its clock somewhere else, and a strategy must not see time jump.
    """

    def __init__(self, previous: "Loop | None") -> None:
        self.runtime: AsyncRuntime
        self._current_task: Callable[[], Hashable]
        self._seconds: Callable[[], float]
        if trio_is_in_use():
            import trio

            from .._runtimes.trio import TrioRuntime

            self.runtime, self._current_task = TrioRuntime(), trio.lowlevel.current_task
            self._seconds = trio.lowlevel.current_clock().current_time
        else:
            # asyncio brings in ssl, which a gevent program must not import before it patches.
            import asyncio

            from .._runtimes.asyncio import AsyncioRuntime

            self.runtime, self._current_task = AsyncioRuntime(), asyncio.current_task
            loop = asyncio.get_running_loop()
            # A subclass may keep virtual time. uvloop is none, and its clock stops while it idles.
            self._seconds = loop.time if isinstance(loop, asyncio.BaseEventLoop) else monotonic
        self._offset_ms = previous.now_ms() - self._seconds() * 1000 if previous else 0.0

    def now_ms(self) -> float:
        return self._seconds() * 1000 + self._offset_ms

    def sleeper(self) -> Sleeper:
        signal = self.runtime.new_signal()
        wake = partial(self.runtime.call_soon, signal.set)
        sleep = partial(self.runtime.wait, signal)
        return Sleeper(self._current_task(), wake, sleep, _LONGEST_AWAIT_SECONDS)


class Loops:
    """The event loops that use one gate, in turn or on several threads."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._latest: Loop | None = None

    def current(self) -> Loop:
        loop: Loop | None = getattr(self._thread, "loop", None)
        if loop is None or not loop.runtime.is_current():
            loop = self._thread.loop = self._latest = Loop(self._latest)
        return loop
