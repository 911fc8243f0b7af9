"""The one owner of a writer's state machine.

Like a driver, it works in steps, which one thread takes at a time (see `_lock.py`). Callers only
append to its inbox, which is atomic. They take no lock, so an interrupt can't leave anything half
changed, and a signal handler can flush a writer in the middle of a `write`. An exception that cuts
a step short stops the writer, which then hands its records back.

On threads and gevent, the coordinator has a thread or greenlet of its own, and gives listeners and
log lines to another one, so that they can't hold it up. On an event loop, whoever posts a command
takes the step, and makes those calls once it is over.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from threading import get_ident
from typing import Any

from ratelimitly_core import Decision
from ratelimitly_core.flow import (
    AskQuota,
    QuotaPolicy,
    RetryLater,
    SendBatch,
    SinkError,
    SinkInbox,
    SinkWaiter,
    SinkWriterMachine,
)
from ratelimitly_core.steps import Signal

from .._log import logger
from .._notices import run_notices
from .._runtimes.base import LONGEST_WAIT_SECONDS, AsyncRuntime, Callback, do_nothing
from .._runtimes.threads import ThreadRuntime
from ._jobs import Done, call_send, read_answer, run_job, run_job_async

# Some loops round timers to a millisecond, and would spin on anything shorter.
_MIN_SLEEP = 0.001
# A listener that hangs costs the oldest notices, and not ever more memory.
_MAX_NOTICES = 10_000

# What the current code runs inside, if anything: a coordinator, and a call of `on_undelivered`.
# Each is paired with its thread, as free-threaded Python passes a context on to new threads.
_current: ContextVar[object] = ContextVar("ratelimitly_sink_coordinator", default=None)
_handing_back: ContextVar[object] = ContextVar("ratelimitly_sink_hand_back", default=None)


class Coordinator:
    def __init__(
        self,
        machine: SinkWriterMachine[Any],
        send: Callable[[list[Any]], Any],
        quota: tuple[Callable[..., Any], QuotaPolicy] | None,
        runtime: Any,
    ) -> None:
        self._machine = machine
        self._send = send
        self._quota = quota
        self._runtime = runtime
        self._is_async = isinstance(runtime, AsyncRuntime)
        # Jobs must not inherit the context of whichever caller happened to fill a batch.
        self._context = copy_context()

        # A thread can't be cancelled, and its signal handler mustn't wait behind its invitation.
        self.inbox = SinkInbox(machine, invites=not isinstance(runtime, ThreadRuntime))
        self.failure: SinkError | None = None  # set once `on_undelivered` has had its turn
        self.hand_back: Callback | None = None  # the call of `on_undelivered` that is under way
        self.has_ended = self.program_is_exiting = False

        self._is_stepping = self._is_notifying = self._is_closed = False
        self._notices: deque[Callback] = deque(maxlen=_MAX_NOTICES)
        self._after_step: deque[Callback] = deque()
        self._cancel: dict[int, Callback] = {}
        self._alarm: Signal | None = None
        self._sounded: Signal | None = None
        self._timer_ms = math.inf

    # For callers, on any thread.

    def start(self) -> None:
        if self._is_async:
            self._runtime.protect(Coordinator._step)
        else:
            self._spawn(self._keep_time)
        # It shows at once a runtime that can't spawn, and leaves a thread for the program's exit.
        self._start_request(do_nothing, do_nothing)

    def post(self, command: Callback) -> None:
        """Have `command` run in a step, after the records written so far were taken."""
        if not self.has_ended:
            self.inbox.items.append(command)
            self.wake()

    def after_step(self, command: Callback) -> None:
        """As `post`, but once the step has started what it can and has served its waiters."""
        self.post(partial(self._after_step.append, command))

    def wake(self) -> None:
        if self._is_async:
            if not self._is_stepping:
                self._step()
        elif (alarm := self._alarm) is not None and alarm is not self._sounded:
            alarm.set()
            self._sounded = alarm

    def drain(self, waiter: SinkWaiter) -> None:
        """Accept no more records, and serve `waiter` when none is left."""

        def command() -> None:
            self.inbox.shut()
            self.inbox.items.append(partial(self.inbox.join_flushes, waiter))

        self.post(command)

    def close(self, error: BaseException | None, waiter: SinkWaiter) -> None:
        """Stop, hand back what is left, finish `waiter`, and end."""
        self._is_closed = True
        self.post(partial(self._stop, error))
        self.drain(waiter)

    def after_notices(self, call: Callback) -> None:
        self.after_step(lambda: self._notices.append(call) if self.owes_notices else call())

    @property
    def owes_notices(self) -> bool:
        return bool(self._notices) or self._is_notifying

    def caller_can_wait(self) -> bool:
        """Not if it is a finalizer or a strategy inside a step, or is the loop itself."""
        return self._is_async or (
            _current.get() != (self, get_ident()) and self._runtime.can_wait()
        )

    def caller_is_handing_back(self) -> bool:
        return _handing_back.get() == (self.hand_back, get_ident())

    # Steps.

    def _keep_time(self) -> None:
        """The job of the coordinator's own thread or greenlet."""
        _current.set((self, get_ident()))
        try:
            while not self.has_ended:
                # The alarm comes first, so that whatever is posted during the step sets it.
                alarm = self._alarm = self._runtime.new_signal()
                self._step()
                if not self.has_ended:
                    self._runtime.wait(alarm, self._seconds_to_sleep())
        except BaseException:  # gevent passes an interrupt on once it has ended this greenlet
            if not self.has_ended:
                self._spawn(self._keep_time)
            raise
        self._runtime.close()

    def _seconds_to_sleep(self) -> float | None:
        deadline_ms = self._machine.deadline_ms
        if deadline_ms is None:
            return None
        seconds: float = (deadline_ms - self._runtime.now_ms()) / 1000
        return min(max(_MIN_SLEEP, seconds), LONGEST_WAIT_SECONDS)

    def _set_timer(self, seconds: float | None) -> None:
        """A timer and not a task: programs often cancel all other tasks, and then drain."""
        at_ms = math.inf if seconds is None else self._runtime.now_ms() + seconds * 1000
        # A deadline that moved later needs nothing: the timer wakes early and looks again.
        if at_ms < self._timer_ms - 1000 * _MIN_SLEEP or self.has_ended:
            self._timer_ms = at_ms
            self._runtime.set_timer(at_ms, partial(self._context.copy().run, self._on_timer))

    def _on_timer(self) -> None:
        self._timer_ms = math.inf
        self._step()

    def _step(self) -> None:
        try:
            self._is_stepping = True
            self._advance()
            while self.inbox.has_work:
                self._advance()
        except BaseException as error:
            self.inbox.items.appendleft(partial(self._stop, error))
            if self._is_async:
                self._set_timer(0)
            raise
        finally:
            self._is_stepping = False
        if self._is_async:
            self._set_timer(self._seconds_to_sleep())
        self._start_callbacks()

    def _advance(self) -> None:
        machine = self._machine
        self.inbox.work_through()
        try:
            self._act()
        except RuntimeError as error:
            reason = f"could not start a request: {error}"
            machine.stop(reason, cause=error, now_ms=self._runtime.now_ms())
            self._act()
        self._notices.extend(machine.take_notices())
        if machine.error is None:
            self.inbox.serve()
        else:
            self._wind_up()
        while self._after_step:
            self._after_step.popleft()()

    def _wind_up(self) -> None:
        self.inbox.shut()
        if self.inbox.is_sealed and not self._machine.owes_hand_back:
            self.failure = self._machine.error
            self.inbox.dismiss()
            if self._is_closed and not self.owes_notices:
                self.has_ended = True  # the step still takes whatever was posted before this

    def _stop(self, error: BaseException | None) -> None:
        why = "is closed" if error is None else f"was interrupted by {type(error).__name__}"
        self._machine.stop(f"the writer {why}", cause=error, now_ms=self._runtime.now_ms())

    def _act(self) -> None:
        for event in self._machine.events(now_ms=self._runtime.now_ms()):
            if isinstance(event, SendBatch):
                send = partial(call_send, self._send, event.records, is_async=self._is_async)
                sent = partial(self._sent, event.batch_id, len(event.records))
                self._cancel[event.batch_id] = self._start_request(send, sent)
            elif isinstance(event, AskQuota):
                assert self._quota is not None
                check, policy = self._quota
                ask = partial(check, policy.charge_for(event.records))
                self._start_request(ask, partial(self._decided, policy, event.records))
            else:
                self._cancel.pop(event.batch_id, do_nothing)()

    # Jobs. They run the user's code, and post what came of it.

    def _spawn(self, job: Callable[[], Any]) -> Callback:
        in_context = self._context.copy().run
        spawn: Callable[[Any], Callback] = self._runtime.spawn
        # A task takes its context from where it is made.
        return in_context(spawn, job) if self._is_async else spawn(partial(in_context, job))

    def _start_request(self, call: Callable[[], Any], done: Done) -> Callback:
        try:
            return self._spawn(partial(run_job_async if self._is_async else run_job, call, done))
        except RuntimeError:
            if not self.program_is_exiting:
                raise
        done(None, RetryLater())  # Python 3.12.0 to 3.12.2 start no thread by then
        return do_nothing

    def _sent(self, batch_id: int, size: int, answer: Any, error: BaseException | None) -> None:
        retry, error = read_answer(answer, error, size)

        def command() -> None:
            self._cancel.pop(batch_id, None)
            if error is None:
                self._machine.complete(batch_id, retry, now_ms=self._runtime.now_ms())
            else:
                self._machine.fail(batch_id, error, now_ms=self._runtime.now_ms())

        self.post(command)

    def _decided(
        self, policy: QuotaPolicy, records: int, decision: Decision, error: BaseException | None
    ) -> None:
        def command() -> None:
            now_ms = self._runtime.now_ms()
            if error is None:
                policy.decided(self._machine, records, decision, now_ms=now_ms)
            elif isinstance(error, RetryLater):
                self._machine.deny(now_ms=now_ms)
            elif warning := policy.failed(self._machine, error, now_ms=now_ms):
                self._notices.append(partial(logger.warning, "%s", warning))

        self.post(command)

    def _start_callbacks(self) -> None:
        if call := self._machine.take_hand_back():
            self.hand_back = call
            hand_back = partial(self._call_on_undelivered, call)
            if self._is_async:
                self._start_request(hand_back, self._handed_back)
            else:
                self._start_or_run(partial(run_job, hand_back, self._handed_back))
        if self._notices and not self._is_notifying:
            self._is_notifying = True
            self._start_or_run(self._notify)

    def _start_or_run(self, job: Callback) -> None:
        if not self._is_async:
            with suppress(RuntimeError):  # out of threads, but the records must still go back
                self._spawn(job)
                return
        job()

    def _notify(self) -> None:
        def pending() -> Iterator[Callback]:
            while self._notices:
                yield self._notices.popleft()

        def command() -> None:
            self._is_notifying = False

        try:
            run_notices(pending())
        finally:
            self.post(command)

    def _call_on_undelivered(self, call: Callback) -> object:
        _handing_back.set((call, get_ident()))
        return call()

    def _handed_back(self, _: object, refusal: BaseException | None) -> None:
        def command() -> None:
            self.hand_back = None
            self._machine.finish_hand_back(refusal, now_ms=self._runtime.now_ms())

        self.post(command)
