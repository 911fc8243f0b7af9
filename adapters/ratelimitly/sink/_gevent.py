"""The sink writer's primitives on gevent, whether or not it has patched anything."""

import contextvars
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._extras import needs_extra

with needs_extra("gevent"):
    import gevent.event
    import gevent.lock
    import gevent.pool


class GeventRuntime:
    def __init__(self) -> None:
        # Users' callbacks, and logging, may switch greenlets in the middle of a step.
        self.lock = gevent.lock.RLock()
        self._context = contextvars.copy_context()
        self._greenlets = gevent.pool.Group()

    def now_ms(self) -> float:
        return time.monotonic() * 1000

    def new_event(self) -> gevent.event.Event:
        return gevent.event.Event()

    def wait(self, event: gevent.event.Event, timeout: float | None) -> None:
        event.wait(timeout)

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        greenlet = self._greenlets.spawn(self._context.copy().run, job)
        return partial(greenlet.kill, block=False)

    def close(self) -> None:
        self._greenlets.kill()
