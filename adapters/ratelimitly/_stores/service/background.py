"""The blocking client's background thread, for work that no caller's own thread can do.

It runs one driver for many calls, as an event loop would: those that find every lane taken, and
reports that wait to leave in a batch. Python runs no signal handler on it. Callers only append a
job and sleep at a latch, so whatever interrupts them leaves nothing half-done here.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf

from ratelimitly_core import Complete

from ..._runtimes.base import do_nothing, start_thread
from ..._runtimes.polling import PollingRuntime, Waker
from ..._runtimes.threads import Latch
from .calls import DriverCall, Start
from .driver import Driver

_LINGER_MS = 1000
_JOB_WAIT_SECONDS = 1.0
_NAP_SECONDS = 60.0
# A job takes microseconds. It takes a whole switch interval, 5 ms, when some thread computes.
_SLOW_JOB_MS = 2.5
_PROMPT_JOBS = 8


class NoThread(RuntimeError):
    """The thread could not be started, and the call has not begun."""


def _sleep_until_ended(call: DriverCall, latch: Latch, refusals: list[Exception]) -> None:
    while call.outcome is None and not refusals:
        latch.wait(_NAP_SECONDS)


class BackgroundThread:
    def __init__(
        self, driver: Driver[PollingRuntime], name: str, when_idle: Callable[[], None]
    ) -> None:
        self.driver = driver
        self._name = name
        self._when_idle = when_idle
        self._jobs: deque[Callable[[], object]] = deque()
        # The thread that enters itself here has the job. Any other that was started ends at once.
        self._role: dict[str, int] = {}
        self.callers: dict[DriverCall, None] = {}
        self._jobs_since_slow = _PROMPT_JOBS
        self._waker = Waker()
        driver.runtime.listen(self._waker, self._waker.clear)

    def is_this_thread(self) -> bool:
        return self._role.get("thread") == threading.get_ident()

    def is_at_work(self) -> bool:
        return bool(self._role or self._jobs)

    def is_prompt(self) -> bool:
        """Whether its thread has lately got the GIL back at once after each send."""
        return self._jobs_since_slow >= _PROMPT_JOBS

    def call(self, start: Start) -> Complete:
        latch = Latch()
        call = DriverCall(start, latch)
        refusals: list[Exception] = []
        job = partial(self._begin, call, self.driver.runtime.now_ms(), refusals)
        try:
            self.callers[call] = None
            self._hand_in(job)
            _sleep_until_ended(call, latch, refusals)
        except NoThread:
            raise
        except BaseException:
            self._do(partial(self.driver.cancel, call), wait=True)
            raise
        finally:
            self.callers.pop(call, None)
        if call.outcome is None:
            raise refusals.pop()
        return call.outcome

    def post(self, start: Start) -> None:
        self._hand_in(partial(self._begin, DriverCall(start), self.driver.runtime.now_ms(), []))

    def run(self, job: Callable[[], object]) -> None:
        """Have the thread do `job`, and don't wait for it."""
        self._hand_in(job)

    def wake(self) -> None:
        """The lookup has ended."""
        self.driver.runtime.call_soon(self.driver.tick)
        self._waker.wake()

    def abort(self, *, wait: bool) -> None:
        self._do(self._abort, wait=wait)

    def close_waker(self) -> None:
        self._waker.close()

    def _abort(self) -> None:
        self.driver.abort()
        self._waker.close()

    def _do(self, job: Callable[[], object], *, wait: bool) -> None:
        """Have a job done even if no thread can start, and perhaps wait a moment for it."""
        done = Latch()
        self._jobs.extend((job, done.set))
        try:
            self._wake_or_start()
        except NoThread:
            self._serve()
        if wait and not self.is_this_thread():
            done.wait(_JOB_WAIT_SECONDS)

    def _hand_in(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        if self._role and len(self._jobs) > 1 and self.driver.calls:
            return  # it will find this job behind the other, and waking it would give up the GIL
        try:
            self._wake_or_start()
        except NoThread:
            try:
                self._jobs.remove(job)
            except ValueError:
                return  # another caller had more luck with a thread
            raise

    def _wake_or_start(self) -> None:
        if self._role:
            self.driver.runtime.call_soon(do_nothing)
            self._waker.wake()
            return
        try:
            start_thread(self._serve, self._name)
        except RuntimeError as error:
            raise NoThread(error) from error

    def _begin(self, call: DriverCall, called_ms: float, refusals: list[Exception]) -> None:
        if call.outcome is not None or call.handle in self.driver.calls:
            return  # the job is being repeated
        if isinstance(start := call.start, tuple) and (timeout_ms := start[3]) is not None:
            waited_ms = self.driver.runtime.now_ms() - called_ms
            call.start = (*start[:3], max(timeout_ms - waited_ms, 1e-6))
        try:
            self.driver.begin(call)
        except Exception as error:  # a refusal, or a failure of the user's policy
            refusals.append(error)
            if call.signal is not None:
                call.signal.set()

    def _serve(self) -> None:
        thread = threading.get_ident()
        # A job that comes in just as the work ends is seen by this loop's next turn.
        while self._jobs and self._role.setdefault("thread", thread) == thread:
            try:
                self._work()
                self._role.clear()
            except BaseException:  # under gevent this is a greenlet, where a handler can run
                self._role.clear()
                self._jobs.append(self.driver.tick)
                self._wake_or_start()
                raise
        self._when_idle()

    def _work(self) -> None:
        driver, runtime = self.driver, self.driver.runtime
        busy_ms = runtime.now_ms()
        while True:
            while self._jobs:
                started_ms = runtime.now_ms()
                self._jobs[0]()
                self._jobs.popleft()
                is_slow = runtime.now_ms() - started_ms > _SLOW_JOB_MS
                self._jobs_since_slow = 0 if is_slow else self._jobs_since_slow + 1
            if driver.released:
                return
            if driver.calls or driver.engine.deadline_ms is not None or driver.alarm_ms < inf:
                busy_ms = runtime.now_ms()
            elif runtime.now_ms() - busy_ms >= _LINGER_MS:
                return
            runtime.run_once(_LINGER_MS)
