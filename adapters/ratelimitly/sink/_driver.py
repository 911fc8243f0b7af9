"""Joins the writer's state machine to a runtime. All four runtimes share it."""

import inspect
import itertools
import math
import random
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from ratelimitly_core import Decision
from ratelimitly_core.flow import (
    AskQuota,
    AsyncSinkWriterConfiguration,
    SendBatch,
    SinkError,
    SinkStatistics,
    SinkWriterMachine,
)

from .._log import logger
from ._quota import Quota, policy_for

T = TypeVar("T")

# Some loops round timers to a millisecond, and would spin on anything shorter.
_MIN_SLEEP = 0.001
_MAX_SLEEP = 86_400  # locks and timers overflow on huge timeouts


class Event(Protocol):
    def set(self) -> None: ...


class Runtime(Protocol):
    """What a runtime supplies. In the async ones, jobs, `wait` and `close` are awaited."""

    @property
    def lock(self) -> AbstractContextManager[Any]: ...

    def now_ms(self) -> float: ...

    def new_event(self) -> Event: ...

    def wait(self, event: Any, timeout: float | None) -> Any:
        """Return when the event is set or the seconds have passed."""

    def spawn(self, job: Callable[[], Any]) -> Callable[[], object]:
        """Start a job in the background, and return a function that cancels it."""

    def close(self) -> Any:
        """Cancel every job."""


# Whoever iterates waits for each event, for at most that many seconds.
Waits = Generator[tuple[Event, float | None], None, None]
# Runs the call, awaiting it if need be, and passes its result and its exception to the callback.
Runner = Callable[[Callable[[], Any], Callable[[Any, BaseException | None], None]], Any]


class Driver(Generic[T]):
    _runtime: Runtime
    _run: Runner

    def __init__(
        self,
        send: Callable[[list[T]], Any],
        configuration: AsyncSinkWriterConfiguration,
        size_of: Callable[[T], int],
        quota: Quota | None,
        on_undelivered: Callable[[list[T], SinkError], object] | None,
    ) -> None:
        if not callable(send):
            raise TypeError(f"send must be callable, not {type(send).__name__}")
        if quota is not None and not isinstance(quota, Quota):
            raise TypeError(f"quota must be a Quota, not {type(quota).__name__}")
        self._policy = policy = None if quota is None else policy_for(quota)
        self._machine: SinkWriterMachine[T] = SinkWriterMachine(
            configuration,
            random=random.random,
            size_of=size_of,
            on_undelivered=on_undelivered,
            quota_records=None if policy is None else policy.max_records,
        )
        self._send = send
        self._quota = quota
        self._lock: AbstractContextManager[Any] = nullcontext()
        self._opened = self._accepting = self._drained = False
        self._in_machine = False
        self._cancel: dict[int, Callable[[], object]] = {}
        self._writers: OrderedDict[Event, None] = OrderedDict()
        self._flushers: dict[Event, int] = {}
        self._alarm: Event | None = None
        self._alarm_ms = math.inf

    def check_unused(self) -> None:
        if self._opened:
            raise RuntimeError("a sink writer can be entered only once: make a new one")

    def open(self, runtime: Runtime, run: Runner) -> None:
        self._runtime, self._run, self._lock = runtime, run, runtime.lock
        self._opened = self._accepting = True

    def write_now(self, record: T) -> bool:
        """Take the record if there is room."""
        with self._lock:
            if self._in_machine or not (self._accepting and self._machine.room):
                return False
            if self._machine.write(record, now_ms=self._runtime.now_ms()):
                self._pump()
            return True

    def write(self, record: T, timeout: float | None = None) -> Waits:
        self._check_open()
        deadline_ms = self._deadline_ms(timeout)
        try:
            while True:
                with self._lock:
                    self._check_open()
                    if self.write_now(record):
                        return
                    left = self._seconds_until(deadline_ms, "the buffer stayed full")
                    event = self._runtime.new_event()
                    self._writers[event] = None
                try:
                    yield event, left
                finally:
                    with self._lock:
                        self._writers.pop(event, None)
        except BaseException:  # cancelled, or a bad record: pass on a turn that it was given
            with self._lock:
                self._wake_waiters()
            raise

    def flush(self, timeout: float | None = None, *, closing: bool = False) -> Waits:
        with self._lock:
            if self._drained:
                return
            self._check_open(writing=False)
            deadline_ms = self._deadline_ms(timeout)
            self._accepting &= not closing
            event = self._runtime.new_event()
            with self._input():
                mark = self._flushers[event] = self._machine.flush()
        try:
            while True:
                with self._lock:
                    if self._drained:
                        return
                    self._check_open(writing=False)
                    if self._machine.is_flushed(mark):
                        self._drained = closing
                        return
                    left = self._seconds_until(deadline_ms, "records were still undelivered")
                yield event, left
        finally:
            with self._lock:
                del self._flushers[event]

    def restore(self, records: Iterable[T]) -> None:
        records = list(records)
        with self._lock:
            self._check_open()
            with self._input() as now_ms:
                self._machine.restore(records, now_ms=now_ms)

    def snapshot(self) -> list[T]:
        with self._lock:
            return self._machine.snapshot()

    def statistics(self) -> SinkStatistics:
        with self._lock:
            return self._machine.statistics()

    def keep_time(self) -> Waits:
        """The writer's one timer. It ends when the writer does."""
        while True:
            with self._input() as now_ms:
                self._alarm = None
            with self._lock:
                if self._machine.error is not None:
                    return
                deadline_ms = self._machine.deadline_ms
                alarm = self._alarm = self._runtime.new_event()
                self._alarm_ms = math.inf if deadline_ms is None else deadline_ms
            seconds = None if deadline_ms is None else (deadline_ms - now_ms) / 1000
            yield alarm, None if seconds is None else min(max(_MIN_SLEEP, seconds), _MAX_SLEEP)

    def close(self, error: BaseException | None) -> None:
        """Stop, and hand back whatever `error` kept from being delivered."""
        with self._input() as now_ms:
            self._accepting = False
            why = "is closed" if error is None else f"was interrupted by {type(error).__name__}"
            self._machine.stop(f"the writer {why}", cause=error, now_ms=now_ms)
            records = self._machine.snapshot()
        if error is None or not records:
            return
        if isinstance(error, SinkError) and _same_objects(error.undelivered_records, records):
            return
        # A cancel scope swallows its exception, so that alone could go unseen.
        message = f"a sink writer {why}; its snapshot() has {len(records)} records"
        logger.warning("%s", message)
        with suppress(AttributeError):  # a frozen exception
            if hasattr(error, "undelivered_records"):  # those of another writer
                error.add_note(message)
            else:
                error.undelivered_records = records  # type: ignore[attr-defined]

    def _check_open(self, *, writing: bool = True) -> None:
        with self._lock:
            if self._in_machine:
                raise RuntimeError("a sink writer's own callbacks can't write to it or flush it")
            if not self._opened:
                raise RuntimeError("the writer has not started: use it in a `with` block")
            error = self._machine.error
            if error is not None and not self._drained:
                # Each caller gets an exception, and so a traceback, of its own.
                copy = SinkError(str(error), error.undelivered_records)
                for note in getattr(error, "__notes__", ()):
                    copy.add_note(note)
                raise copy from error.__cause__
            if writing and not self._accepting:
                raise RuntimeError("the writer is closed: write inside its `with` block")

    def _deadline_ms(self, timeout: float | None) -> float | None:
        if timeout is None:
            return None
        if not isinstance(timeout, int | float):
            raise TypeError(f"timeout must be seconds, or None, not {type(timeout).__name__}")
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}")
        return self._runtime.now_ms() + 1000 * timeout

    def _seconds_until(self, deadline_ms: float | None, problem: str) -> float | None:
        if deadline_ms is None:
            return None
        seconds = (deadline_ms - self._runtime.now_ms()) / 1000
        if seconds <= 0:
            raise TimeoutError(f"{problem} when the timeout passed; the writer carries on")
        return min(seconds, _MAX_SLEEP)

    @contextmanager
    def _input(self) -> Iterator[float]:
        """Gives the time for a call to the machine, and then acts on the consequences."""
        with self._lock:
            self._in_machine = True
            try:
                yield self._runtime.now_ms()
            finally:
                self._pump()

    def _pump(self) -> None:
        machine, now_ms = self._machine, self._runtime.now_ms()
        self._in_machine = True
        try:
            try:
                self._act(now_ms)
            except RuntimeError as error:
                machine.stop(f"could not start a request: {error}", cause=error, now_ms=now_ms)
                self._act(now_ms)
        finally:
            self._in_machine = False
        self._wake_waiters()
        deadline_ms = -math.inf if machine.error is not None else machine.deadline_ms
        # A deadline that moved later needs nothing: the timer wakes early and looks again.
        if self._alarm is not None and deadline_ms is not None and deadline_ms < self._alarm_ms:
            self._alarm.set()

    def _act(self, now_ms: float) -> None:
        for event in self._machine.events(now_ms=now_ms):
            if isinstance(event, SendBatch):
                call = partial(self._call_send, event.records)
                job = partial(self._run, call, partial(self._sent, event.batch_id))
                self._cancel[event.batch_id] = self._runtime.spawn(job)
            elif isinstance(event, AskQuota):
                assert self._quota is not None and self._policy is not None
                ask = partial(self._quota.client.check, self._policy.charge_for(event.records))
                self._runtime.spawn(partial(self._run, ask, partial(self._decided, event.records)))
            elif cancel := self._cancel.pop(event.batch_id, None):
                cancel()

    def _call_send(self, records: list[T]) -> Any:
        most = len(records) + 1
        answer = self._send(records)
        # A generator does its sending as it is read: here, under the timeout and outside the lock.
        if isinstance(answer, Iterator) and not inspect.isawaitable(answer):
            return list(itertools.islice(answer, most))
        return answer

    def _wake_waiters(self) -> None:
        machine = self._machine
        stopped = machine.error is not None
        # Only as many as there is room for, or each batch would wake every waiting writer.
        turns = machine.room if self._accepting and not stopped else len(self._writers)
        for _ in range(min(turns, len(self._writers))):
            self._writers.popitem(last=False)[0].set()
        for event, mark in self._flushers.items():
            if stopped or machine.is_flushed(mark):
                event.set()

    def _sent(self, batch_id: int, retry: Any, error: BaseException | None) -> None:
        with self._input() as now_ms:
            self._cancel.pop(batch_id, None)
            if error is None:
                self._machine.complete(batch_id, retry, now_ms=now_ms)
            else:
                self._machine.fail(batch_id, error, now_ms=now_ms)

    def _decided(self, records: int, decision: Decision, error: BaseException | None) -> None:
        assert self._policy is not None
        with self._input() as now_ms:
            if error is None:
                self._policy.decided(self._machine, records, decision, now_ms=now_ms)
            elif warning := self._policy.failed(self._machine, error, now_ms=now_ms):
                logger.warning("%s", warning)


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
