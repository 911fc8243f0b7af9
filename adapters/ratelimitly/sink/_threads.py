"""The sink writer's primitives on threads."""

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# A destination that never answers would otherwise cost one more thread at every timeout.
_MAX_STUCK_THREADS = 256


@dataclass(slots=True, eq=False)
class _Job:
    call: Callable[[], Any]
    cancelled: bool = False
    finished: bool = False


class _Event:
    """`threading.Event` takes a lock in Python code, where an interrupt can leave it held."""

    def __init__(self) -> None:
        self.signals: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if self.signals.empty():
            self.signals.put(None)


class ThreadRuntime:
    """A pool of daemon threads. `ThreadPoolExecutor` would let a hung `send` block exit.

    Only the coordinator's thread starts and cancels jobs, and it ends the pool as it ends itself.
    """

    is_async, uses_threads = False, True

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._idle: deque[None] = deque()  # a counter that needs no lock
        self._stuck: set[_Job] = set()

    def now_ms(self) -> float:
        return time.monotonic() * 1000

    def new_event(self) -> _Event:
        return _Event()

    def wait(self, event: _Event, timeout: float | None) -> None:
        with suppress(queue.Empty):
            event.signals.get(timeout=timeout)

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        queued = _Job(job)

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
            _start_thread(self._work)
        self._jobs.put(queued)
        return cancel

    def coordinate(self, job: Callable[[], None], give_up: Callable[[BaseException], None]) -> None:
        """Signals reach only the main thread, so there is nothing to tell `give_up`."""

        def run() -> None:
            while True:
                with suppress(BaseException):  # it has stopped the writer, and is that stop's cause
                    job()
                    break
            self._jobs.put(None)

        _start_thread(lambda: self._context.copy().run(run))

    def close(self) -> None:
        """Nothing is left to the caller, so no interrupt can leave a thread behind."""

    def _work(self) -> None:
        while job := self._jobs.get():
            if not job.cancelled:
                self._context.copy().run(job.call)
            job.finished = True
            self._stuck.discard(job)
            del job  # or an idle thread would keep its last batch alive
            self._idle.append(None)
        self._jobs.put(None)  # for the next thread


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="ratelimitly-sink", daemon=True).start()
