"""How a store's threads start, sleep, and wake their callers, with gevent's patches and without."""

import queue
import sys
import threading
from collections import deque
from typing import Any

from ratelimitly_core.steps import Signal

from ..._runtimes.base import Callback, Runtime, start_thread
from ..._runtimes.hub_threads import start_hub_thread
from ..._runtimes.threads import ThreadRuntime
from ..._unpatched import unpatched


class Threads:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # A patched blocking client shares connections with its threads, which are greenlets too.
        self._needs_own_hub = "gevent.monkey" in sys.modules and type(runtime) is not ThreadRuntime
        self._ready: deque[Signal] = deque()
        self._marks = threading.local()

    def start(self, work: Callback) -> None:
        def marked_work() -> None:
            self._marks.is_ours = True
            work()

        if self._needs_own_hub:
            start_hub_thread(marked_work)
        else:
            start_thread(marked_work, "ratelimitly-redis")

    def caller_is_one(self) -> bool:
        """A finalizer can run on one of these threads, and must not wait for it."""
        return hasattr(self._marks, "is_ours")

    def new_queue(self) -> "queue.SimpleQueue[list[Any]]":
        kind: type[queue.SimpleQueue[list[Any]]] = queue.SimpleQueue
        if self._needs_own_hub:
            kind = unpatched("queue", "SimpleQueue")
        return kind()

    def wake_after_batch(self, signal: Signal) -> None:
        """Waking a loop costs more than a call does, so it is done once for all that have ended."""
        self._ready.append(signal)

    def after_batch(self) -> None:
        if self._ready:
            self._runtime.call_soon(self.set_signals)

    def set_signals(self) -> None:
        while self._ready:
            try:
                signal = self._ready.popleft()
            except IndexError:  # another thread was quicker
                return
            signal.set()
