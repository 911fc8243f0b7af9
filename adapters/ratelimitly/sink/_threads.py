"""The sink writer's primitives on threads."""

import contextvars
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A destination that never answers would otherwise cost one more thread at every timeout.
_MAX_STUCK_THREADS = 256


@dataclass(slots=True, eq=False)
class _Job:
    call: Callable[[], Any]
    cancelled: bool = False
    finished: bool = False


class ThreadRuntime:
    """A pool of daemon threads. `ThreadPoolExecutor` would let a hung `send` block exit."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._context = contextvars.copy_context()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads = self._idle = 0
        self._stuck: set[_Job] = set()
        self._closed = False

    def now_ms(self) -> float:
        return time.monotonic() * 1000

    def new_event(self) -> threading.Event:
        return threading.Event()

    def wait(self, event: threading.Event, timeout: float | None) -> None:
        event.wait(timeout)

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        queued = _Job(job)

        def cancel() -> None:
            queued.cancelled = True
            if not queued.finished:
                self._stuck.add(queued)

        with self.lock:
            if len(self._stuck) >= _MAX_STUCK_THREADS:
                raise RuntimeError(
                    f"{len(self._stuck)} calls of send have timed out and still not returned: "
                    "give the connection a timeout of its own"
                )
            if self._idle:
                self._idle -= 1
            else:
                threading.Thread(target=self._work, name="ratelimitly-sink", daemon=True).start()
                self._threads += 1
            self._jobs.put(queued)
        return cancel

    def close(self) -> None:
        with self.lock:
            self._closed = True
            for _ in range(self._threads):
                self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            if not (job.cancelled or self._closed):
                self._context.copy().run(job.call)
            with self.lock:
                job.finished = True
                self._stuck.discard(job)
                self._idle += 1
            del job  # or an idle thread would keep its last batch alive
