"""The sink writer's primitives on gevent, whether or not it has patched anything."""

import contextvars
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .._extras import needs_extra

with needs_extra("gevent"):
    import gevent.event
    import gevent.pool


class GeventRuntime:
    is_async = uses_threads = False

    def __init__(self) -> None:
        self._closed = False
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

    def coordinate(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException:  # a signal's exception lands in whichever greenlet is running
                if not self._closed:
                    self.coordinate(job)
                raise

        self.spawn(run)

    def close(self) -> None:
        self._closed = True
        self._greenlets.kill()
