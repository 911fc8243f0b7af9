"""The primitives of plain threads, which have no loop."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from .base import Callback, SyncRuntime

# A destination that never answers would otherwise cost one more thread at every timeout.
_MAX_STUCK_THREADS = 256


class Latch:
    """Lets one sleeping thread go, once. Any thread may set it, any number of times.

    `threading.Event` takes a lock in Python code, where an interrupt could leave it held.
    """

    __slots__ = ("_lock", "_unused")

    def __init__(self, new_lock: Callable[[], "threading.Lock"] | None = None) -> None:
        # Looked up now and not on import, as gevent may have patched it since.
        self._lock = (new_lock or threading.Lock)()
        self._lock.acquire()
        self._unused = [True]

    def set(self) -> None:
        try:
            del self._unused[0]  # atomic, and no call, so no handler runs before the release
        except IndexError:
            return
        self._lock.release()

    def wait(self, seconds: float | None) -> bool:
        return self._lock.acquire(True, -1 if seconds is None else seconds)


@dataclass(slots=True, eq=False)
class _ThreadJob:
    call: Callback
    cancelled: bool = False
    finished: bool = False


class ThreadRuntime(SyncRuntime):
    """Any thread may wait in it. One at a time may spawn jobs, which run in daemon threads.

    `ThreadPoolExecutor` would let a hung job block exit.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_ThreadJob | None] = queue.SimpleQueue()
        self._idle: deque[None] = deque()  # a counter that needs no lock
        self._stuck: set[_ThreadJob] = set()

    def _needs_a_loop(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("threads share no loop: each polls in a PollingRuntime")

    watch = unwatch = set_timer = _needs_a_loop

    def call_soon(self, callback: Callback) -> None:
        callback()

    def new_signal(self) -> Latch:
        return Latch()

    def wait(self, signal: Latch, seconds: float | None) -> None:
        signal.wait(seconds)

    def checkpoint(self) -> None:
        pass

    def is_current(self) -> bool:
        return True

    def current_caller(self) -> int:
        return threading.get_ident()

    def new_spare(self) -> SyncRuntime:
        return self

    def spawn(self, job: Callback) -> Callback:
        queued = _ThreadJob(job)

        def cancel() -> None:
            queued.cancelled = True
            self._stuck.add(queued)
            if queued.finished:
                self._stuck.discard(queued)

        if len(self._stuck) >= _MAX_STUCK_THREADS:
            raise RuntimeError(
                f"{len(self._stuck)} calls of send have timed out and still not returned: "
                "give the connection a timeout of its own"
            )
        if self._idle:
            self._idle.pop()
        else:
            threading.Thread(target=self._work, name="ratelimitly-sink", daemon=True).start()
        self._jobs.put(queued)
        return cancel

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            with suppress(BaseException):  # a job reports its own failures
                if not job.cancelled:
                    job.call()
            job.finished = True
            self._stuck.discard(job)
            del job  # or an idle thread would keep its last batch alive
            self._idle.append(None)
        self._jobs.put(None)  # for the next thread
