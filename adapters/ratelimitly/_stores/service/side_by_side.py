"""Running a lookup's blocking questions at once, on threads that nothing has to wait for."""

import _thread
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from ..._runtimes.hub_threads import start_hub_thread

_T = TypeVar("_T")

MAX_THREADS = 32
# Sleeping suits a thread and a greenlet alike, and holds no lock that a finalizer could want.
_POLL_SECONDS = 0.005


class Job(Generic[_T]):
    """`result` stays `None` until the work has returned, and for good if it raises."""

    def __init__(self, work: Callable[[], _T]) -> None:
        self._work = work
        self.result: _T | None = None
        self.ended = False

    def run(self) -> None:
        with suppress(Exception):
            self.result = self._work()
        self.ended = True


def run_side_by_side(jobs: Iterable[Job[_T]], enough: Callable[[], bool], seconds: float) -> None:
    """Start the jobs in order, and return once `enough()` or after `seconds`.

    Those under way then end by themselves, and the rest never start. If no thread can start,
    the caller's does them in turn.
    """
    give_up_at = time.monotonic() + seconds
    waiting = deque(jobs)

    def work() -> None:
        with suppress(IndexError):
            while time.monotonic() < give_up_at:
                waiting.popleft().run()

    try:
        started = [_start_thread(work) for _ in range(min(len(waiting), MAX_THREADS))]
        if not any(started):
            work()
        while not enough() and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)
    finally:
        waiting.clear()


def _start_thread(work: Callable[[], None]) -> bool:
    """Start a native daemon thread, and say whether that was possible.

    A patched thread would be a greenlet of the caller's hub. That may end with the lookup, and
    leave the greenlet's socket open for ever.
    """
    if sys.is_finalizing():  # Python 3.11 would start a thread that never runs
        return False
    monkey = sys.modules.get("gevent.monkey")
    try:
        if monkey and monkey.is_anything_patched():
            start_hub_thread(work)
        else:
            _thread.start_new_thread(work, ())
    except RuntimeError:
        return False
    return True
