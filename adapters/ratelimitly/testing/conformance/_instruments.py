"""Ways to time a client, and to disturb it from other threads."""

import time
from collections.abc import Callable

from ..._unpatched import unpatched


def native_sleep(seconds: float) -> None:
    """Blocks the whole thread, even when gevent has patched `time`."""
    unpatched("time", "sleep")(seconds)


def in_native_thread(function: Callable[[], object], *, after: float) -> None:
    def wait_and_call() -> None:
        native_sleep(after)
        function()

    unpatched("_thread", "start_new_thread")(wait_and_call, ())


class Stopwatch:
    def __init__(self) -> None:
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started


class Resolver:
    """Gives `answer`, or raises it. While `hung`, it blocks its thread for up to `seconds`."""

    def __init__(self, answer: object, *, hung: bool = False, seconds: float = 10) -> None:
        self._seconds = seconds
        self.answer = answer
        self.hung = hung
        self.calls = 0
        self.returned = 0
        self.sleep: Callable[[float], None] = native_sleep

    def __call__(self, dns_srv: str) -> object:
        self.calls += 1
        waited = Stopwatch()
        while self.hung and waited.seconds < self._seconds:
            self.sleep(0.005)
        self.returned += 1
        if isinstance(self.answer, BaseException):
            raise self.answer
        return self.answer
