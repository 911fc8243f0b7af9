"""The one owner of a writer's state machine.

A writer has no lock. Callers put records in the inbox and everything else in a queue of commands,
each with one atomic operation, and the coordinator works through both in steps. So an interrupt
or a finalizer in a caller can't leave the machine half changed or anything held.

On threads and gevent, the coordinator has a thread or greenlet of its own, and gives listeners, log
lines and `on_undelivered` to other ones, so that they can't hold it up. On an event loop, whoever
posts a command takes the step, and makes those calls once it is over.
"""

import inspect
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any, Generic, TypeVar

from ratelimitly_core import Decision
from ratelimitly_core.flow import (
    AskQuota,
    QuotaPolicy,
    RetryLater,
    SendBatch,
    SinkError,
    SinkWriterMachine,
)
from ratelimitly_core.steps import Signal

from .._log import logger
from .._notices import run_notices
from .._runtimes.base import LONGEST_WAIT_SECONDS, AsyncRuntime, Callback
from ._answers import listed, read_retry
from ._inbox import Inbox

T = TypeVar("T")
# Is given a call's result and its exception.
Done = Callable[[Any, BaseException | None], None]
# Runs a call, awaiting it if need be.
RunJob = Callable[[Callable[[], Any], Done], Any]

# Some loops round timers to a millisecond, and would spin on anything shorter.
_MIN_SLEEP = 0.001
# A listener that hangs costs the oldest notices, and not ever more memory.
_MAX_NOTICES = 10_000

# What the current code runs inside, if anything: a coordinator, and a call of `on_undelivered`.
# Each is paired with its thread, as free-threaded Python passes a context on to new threads.
_current: ContextVar[object] = ContextVar("ratelimitly_sink_coordinator", default=None)
_handing_back: ContextVar[object] = ContextVar("ratelimitly_sink_hand_back", default=None)


@dataclass(slots=True, eq=False)
class Waiter:
    """A caller's wait. It puts a new event here before each look at `is_done`."""

    event: Signal | None = None
    is_done: bool = False

    def wake(self) -> None:
        if self.event is not None:
            self.event.set()

    def finish(self) -> None:
        self.is_done = True
        self.wake()


class Coordinator(Generic[T]):
    def __init__(
        self,
        machine: SinkWriterMachine[T],
        send: Callable[[list[T]], Any],
        quota: tuple[Callable[..., Any], QuotaPolicy] | None,
        runtime: Any,
        run: RunJob,
    ) -> None:
        self._machine = machine
        self._send = send
        self._quota = quota
        self._runtime = runtime
        self._run = run
        self._is_async = isinstance(runtime, AsyncRuntime)
        # Jobs must not inherit the context of whichever caller happened to fill a batch.
        self._context = copy_context()

        # Shared with callers.
        self.inbox: Inbox[T] = Inbox(self._wake)
        self.failure: SinkError | None = None  # set once `on_undelivered` has had its turn
        self.has_ended = False
        self.sleepers: set[Waiter] = set()  # woken when either of those two changes
        self._commands: deque[Callable[[], object]] = deque()
        self._notices: deque[Callable[[], object]] = deque(maxlen=_MAX_NOTICES)

        self._is_stepping = self._is_notifying = self._is_closed = False
        self._hand_back: Callable[[], object] | None = None
        self._hand_back_has_started = False
        self._cancel: dict[int, Callable[[], object]] = {}
        self._writers: OrderedDict[Waiter, None] = OrderedDict()
        self._flushes: dict[Waiter, int] = {}
        self._alarm: Signal | None = None
        self._alarm_ms = -math.inf

    # For callers, on any thread.

    def post(self, command: Callable[[], object]) -> None:
        """Have `command` run in a step, after the records written so far were taken."""
        if not self.has_ended:
            self._commands.append(command)
            self._wake()

    def offer(self, record: T, size: int) -> bool:
        now_ms = self._runtime.now_ms()
        if not self._is_async or self._is_stepping or self.inbox or not self.inbox.is_open:
            return self.inbox.offer([(record, size)], now_ms)
        if self._machine.add(record, size, now_ms=now_ms):  # most records need no step
            self._step()
        return True

    def watch_room(self, waiter: Waiter) -> None:
        self.post(lambda: self._writers.setdefault(waiter))

    def watch_flush(self, waiter: Waiter) -> None:
        self.post(lambda: self._flushes.setdefault(waiter, self._machine.flush()))

    def forget(self, waiter: Waiter) -> None:
        """The step that this causes also passes on a turn that a writer was given."""
        self.post(lambda: (self._writers.pop(waiter, None), self._flushes.pop(waiter, None)))

    def after_notices(self, call: Callable[[], object]) -> None:
        self.post(lambda: self._notices.append(call))

    def close(self, error: BaseException | None) -> None:
        """Stop, hand back what is left, and then end."""
        self._is_closed = True
        self.post(partial(self._stop, error))

    @property
    def owes_notices(self) -> bool:
        return bool(self._notices) or self._is_notifying

    def is_current(self) -> bool:
        """Whether the caller is a finalizer or a strategy inside `run`, and so must not wait."""
        return _current.get() == (self, get_ident())

    def is_handing_back_here(self) -> bool:
        return _handing_back.get() == (self._hand_back, get_ident())

    # For the runtime.

    def start(self) -> None:
        if self._is_async:
            self._on_timer()
        else:
            self._runtime.on_job_end = self._on_job_end
            self._own_job = partial(self._context.copy().run, self._keep_time)
            self._runtime.spawn(self._own_job)

    def _on_job_end(self, job: Callback, error: BaseException | None) -> None:
        if error is not None:
            self.give_up(error)
        if job is self._own_job and not self.has_ended:
            self.start()

    def _keep_time(self) -> None:
        """The job of the coordinator's own thread or greenlet."""
        _current.set((self, get_ident()))
        while not self.has_ended:
            # The alarm comes first, so that whatever is posted during the step sets it.
            alarm = self._alarm = self._runtime.new_signal()
            seconds = self._step_on_time()
            if not self.has_ended:
                self._runtime.wait(alarm, seconds if seconds < math.inf else None)
        self._runtime.close()

    def _on_timer(self) -> None:
        seconds = self._step_on_time()
        if self.has_ended:
            seconds = math.inf
        elif self._commands or self.inbox:  # posted during the step
            seconds = 0
        self._set_timer(seconds)

    def _step_on_time(self) -> float:
        """Take a step, and return the seconds until the next."""
        self._alarm_ms = -math.inf
        self._step()
        deadline_ms = self._machine.deadline_ms
        if deadline_ms is None:
            self._alarm_ms = math.inf
            return math.inf
        self._alarm_ms = deadline_ms
        seconds: float = (deadline_ms - self._runtime.now_ms()) / 1000
        return min(max(_MIN_SLEEP, seconds), LONGEST_WAIT_SECONDS)

    # Steps.

    def _wake(self) -> None:
        if self._is_async and not self._is_stepping:
            self._step()
        else:
            self._sound_alarm()

    def _sound_alarm(self) -> None:
        if self._is_async:
            self._set_timer(0)
        elif self._alarm is not None:
            self._alarm.set()

    def _set_timer(self, seconds: float) -> None:
        """A timer and not a task: programs often cancel all other tasks, and then drain."""
        at_ms = self._runtime.now_ms() + seconds * 1000
        self._runtime.set_timer(at_ms, partial(self._context.copy().run, self._on_timer))

    def _step(self) -> None:
        if self.has_ended:
            return
        try:
            self._is_stepping = True
            self._advance()
            self._is_stepping = False
            self._start_callbacks()
        except BaseException as error:
            self._is_stepping = False
            self.give_up(error)
            raise

    def give_up(self, error: BaseException) -> None:
        """An interrupt has cut a step or a job short, so nothing may wait for the rest of it."""

        def command() -> None:
            self._stop(error)
            self._hand_back, self._is_notifying = None, False
            with suppress(RuntimeError):  # none was under way
                self._machine.finish_hand_back(error, now_ms=self._runtime.now_ms())

        self._commands.appendleft(command)
        self._sound_alarm()
        self._wake_sleepers()

    def _advance(self) -> None:
        machine = self._machine
        commands = len(self._commands)  # counted first: each must see the records written before it
        self._take_records()
        for _ in range(commands):
            self._commands.popleft()()
        try:
            self._act()
        except RuntimeError as error:
            reason = f"could not start a request: {error}"
            machine.stop(reason, cause=error, now_ms=self._runtime.now_ms())
            self._act()
        if machine.error is not None:
            self.inbox.is_open = False
            self._take_records()
        self._notices.extend(machine.take_notices())
        if self._hand_back is None:
            self._hand_back, self._hand_back_has_started = machine.take_hand_back(), False
        if machine.error is None:
            self._wake_waiters()
        elif self._hand_back is None:
            self._publish(machine.error)
        deadline_ms = machine.deadline_ms
        # A deadline that moved later needs nothing: the timer wakes early and looks again.
        if self.has_ended or (deadline_ms is not None and deadline_ms < self._alarm_ms):
            self._sound_alarm()

    def _publish(self, failure: SinkError) -> None:
        has_ended = self._is_closed and not self.owes_notices
        if self.failure is None or has_ended:
            self.failure, self.has_ended = failure, has_ended
            self._wake_sleepers()

    def _wake_sleepers(self) -> None:
        for waiter in self.sleepers.copy():
            waiter.wake()

    def _take_records(self) -> None:
        for record, size, written_ms in self.inbox.take():
            self._machine.add(record, size, now_ms=written_ms)

    def _stop(self, error: BaseException | None) -> None:
        reason = f"the writer {why_it_stopped(error)}"
        self._machine.stop(reason, cause=error, now_ms=self._runtime.now_ms())

    def _act(self) -> None:
        for event in self._machine.events(now_ms=self._runtime.now_ms()):
            if isinstance(event, SendBatch):
                call = partial(self._call_send, event.records)
                sent = partial(self._sent, event.batch_id, len(event.records))
                self._cancel[event.batch_id] = self._spawn(call, sent)
            elif isinstance(event, AskQuota):
                assert self._quota is not None
                check, policy = self._quota
                ask = partial(check, policy.charge_for(event.records))
                decided = partial(self._decided, policy, event.records)
                self._spawn(ask, decided)
            elif cancel := self._cancel.pop(event.batch_id, None):
                cancel()

    def _spawn(self, call: Callable[[], Any], done: Done) -> Callable[[], object]:
        return self._spawn_job(partial(self._run, call, done))

    def _spawn_job(self, job: Callable[[], Any]) -> Callback:
        in_context = self._context.copy().run
        spawn: Callable[[Any], Callback] = self._runtime.spawn
        # A task takes its context from where it is made.
        return in_context(spawn, job) if self._is_async else spawn(partial(in_context, job))

    def _wake_waiters(self) -> None:
        # Only as many as there is room for, or each batch would wake every waiting writer.
        turns = self._machine.room if self.inbox.is_open else len(self._writers)
        for _ in range(min(turns, len(self._writers))):
            self._writers.popitem(last=False)[0].finish()
        for waiter, mark in self._flushes.copy().items():
            if self._machine.is_flushed(mark):
                waiter.finish()
                del self._flushes[waiter]

    # Jobs. They run the user's code, and post what came of it.

    def _call_send(self, records: list[T]) -> Any:
        size = len(records)
        # A generator does its sending as it is read: here, under the timeout.
        return listed(self._send(records), size)

    def _sent(self, batch_id: int, size: int, retry: Any, error: BaseException | None) -> None:
        try:
            retry = listed(retry, size)
            if isinstance(error, RetryLater):
                read_retry(error, size)
        except Exception as second:
            error = second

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
            elif warning := policy.failed(self._machine, error, now_ms=now_ms):
                self._notices.append(partial(logger.warning, "%s", warning))

        self.post(command)

    def _start_callbacks(self) -> None:
        if self._hand_back is not None and not self._hand_back_has_started:
            self._hand_back_has_started = True
            self._start(partial(copy_context().run, self._call_on_undelivered, self._hand_back))
        if self._notices and not self._is_notifying:
            self._is_notifying = True
            self._start(self._notify)

    def _start(self, job: Callable[[], None]) -> None:
        if not self._is_async:
            with suppress(RuntimeError):  # out of threads, but the records must still go back
                self._spawn_job(job)
                return
        job()

    def _notify(self) -> None:
        def pending() -> Iterator[Callable[[], object]]:
            while self._notices:
                yield self._notices.popleft()

        def command() -> None:
            self._is_notifying = False

        try:
            run_notices(pending())
        finally:
            self.post(command)

    def _call_on_undelivered(self, call: Callable[[], object]) -> None:
        _handing_back.set((call, get_ident()))
        try:
            outcome = call()
            if inspect.iscoroutine(outcome):
                self._await_on_undelivered(call, outcome)
                return
        except BaseException as error:  # SystemExit would end a thread, unseen
            self._handed_back(None, error)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            self._handed_back(None, None)

    def _await_on_undelivered(self, call: object, coroutine: Coroutine[Any, Any, Any]) -> None:
        if not self._is_async:
            coroutine.close()
            raise TypeError("on_undelivered is async: use a plain function, or AsyncSinkWriter")

        async def finish() -> None:
            _handing_back.set((call, get_ident()))
            await coroutine

        self._spawn(finish, self._handed_back)

    def _handed_back(self, _: object, refusal: BaseException | None) -> None:
        def command() -> None:
            if self._hand_back is not None:  # or it was given up on
                self._hand_back = None
                self._machine.finish_hand_back(refusal, now_ms=self._runtime.now_ms())

        self.post(command)


def why_it_stopped(error: BaseException | None) -> str:
    return "is closed" if error is None else f"was interrupted by {type(error).__name__}"
