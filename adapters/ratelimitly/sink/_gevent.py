"""The sink writer's primitives on gevent, whether or not it has patched anything."""

from __future__ import annotations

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
        greenlet.rawlink(self._ended)
        return partial(greenlet.kill, block=False)

    def coordinate(self, job: Callable[[], None], give_up: Callable[[BaseException], None]) -> None:
        def restart(greenlet: gevent.Greenlet[Any, Any]) -> None:
            has_returned = greenlet.successful() and greenlet.value is None
            if not (has_returned or self._closed):
                self.coordinate(job, give_up)

        self._give_up = give_up
        self._greenlets.spawn(self._context.copy().run, job).rawlink(restart)

    def _ended(self, greenlet: gevent.Greenlet[Any, Any]) -> None:
        # A signal's exception lands in whichever greenlet is running. A `Timeout` is a listener's.
        error = greenlet.exception
        if error is not None and not isinstance(error, gevent.Timeout):
            self._give_up(error)

    def close(self) -> None:
        self._closed = True
        self._greenlets.kill()
