"""A writer's methods, as its callers see them. All four runtimes share them.

They run on the caller's thread and leave the state machine to the coordinator.
"""

import math
import os
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from ratelimitly_core.flow import (
    AsyncSinkWriterConfiguration,
    SinkError,
    SinkStatistics,
    SinkWriterMachine,
)
from ratelimitly_core.steps import Steps

from .._client.runners import run
from .._log import logger
from .._notices import run_notices
from .._runtimes.base import LONGEST_WAIT_SECONDS
from .._runtimes.threads import ThreadRuntime
from ._coordinator import Coordinator, RunJob, Waiter, why_it_stopped
from ._quota import Quota, policy_for
from ._undelivered import attach, mark

T = TypeVar("T")
Result = TypeVar("Result")
Sleep = Callable[[Any, float], Any]

# How long a flush waits for listeners. One of them may want a logging lock that the flusher holds.
_LISTENER_WAIT_MS = 1000
_LONGEST_TIMEOUT = 1e15  # a huge integer would overflow a float


class WriterMethods(Generic[T]):
    _runtime: Any
    _coordinator: Coordinator[T]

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
        self._quota = None if quota is None else (quota.client.check, policy_for(quota))
        self._machine: SinkWriterMachine[T] = SinkWriterMachine(
            configuration,
            random=random.random,
            size_of=size_of,
            on_undelivered=on_undelivered,
            quota_records=None if self._quota is None else self._quota[1].max_records,
        )
        self._send = send
        self._token = object()  # names this writer on exceptions, without keeping it alive
        self._threads_pid: int | None = None  # the process that has the threads, if there are any
        self._opened = self._closing = self._drained = False

    def check_unused(self) -> None:
        if self._opened:
            raise RuntimeError("a sink writer can be entered only once: make a new one")

    def open(self, runtime: Any, run_job: RunJob) -> Coordinator[T]:
        self._runtime = runtime
        self._coordinator = Coordinator(self._machine, self._send, self._quota, runtime, run_job)
        self._threads_pid = os.getpid() if isinstance(runtime, ThreadRuntime) else None
        self._opened = True
        return self._coordinator

    def is_forked(self) -> bool:
        return self._threads_pid is not None and self._threads_pid != os.getpid()

    def measure(self, record: T) -> int:
        self.check_open()
        return self._machine.measure(record)

    def write_now(self, record: T, size: int) -> bool:
        """Take the record if there is room."""
        coordinator = self._coordinator
        # Read in this order, a record on its way to the machine counts twice, and is never missed.
        has_room = len(coordinator.inbox) < self._machine.room
        # Code inside the coordinator can't wait for it to make room, so it overfills the buffer.
        return (has_room or coordinator.is_current()) and coordinator.offer(record, size)

    def write(self, record: T, size: int, timeout: float | None = None) -> Steps[None]:
        coordinator, deadline_ms = self._coordinator, self._deadline_ms(timeout)
        while not self.write_now(record, size):
            self.check_open()
            if coordinator.is_current():
                raise RuntimeError("the writer has stopped: write to a new one")
            if self._runtime.now_ms() >= deadline_ms:
                raise _timed_out("the buffer stayed full")
            waiter = Waiter()
            try:
                coordinator.watch_room(waiter)
                yield from self._wait(waiter, deadline_ms, self._has_failed)
            except BaseException:
                coordinator.forget(waiter)
                raise
            if not waiter.is_done:
                coordinator.forget(waiter)

    def flush(self, timeout: float | None = None, *, closing: bool = False) -> Steps[None]:
        if self._drained:
            return
        self.check_open(writing=False)
        coordinator, deadline_ms = self._coordinator, self._deadline_ms(timeout)
        if coordinator.is_current():
            raise RuntimeError("a sink writer's own callbacks can't flush it")
        if closing:
            self._closing, coordinator.inbox.is_open = True, False
        waiter = Waiter()
        try:
            coordinator.watch_flush(waiter)
            yield from self._wait(waiter, deadline_ms, self._has_failed)
        finally:
            if not waiter.is_done:
                coordinator.forget(waiter)
        if not waiter.is_done:
            # With nothing held, even `timeout=0` succeeds, although no step has said so yet.
            is_empty = not self._read(self._holds_records)
            self.check_open(writing=False)
            if not is_empty:
                raise _timed_out("records were still undelivered")
        if closing:
            self._drained = True
        else:
            yield from self._let_listeners_finish(deadline_ms)

    def restore(self, records: Iterable[T]) -> None:
        records = list(records)
        self.check_open()
        measured = [(record, self._machine.measure(record)) for record in records]
        if not self._coordinator.inbox.offer(measured, self._runtime.now_ms()):
            reason = self._read(lambda: self._machine.error)
            self.check_open()
            raise SinkError(str(reason))  # `on_undelivered` is busy with the earlier records

    def snapshot(self) -> list[T]:
        return self._read(lambda: self._machine.snapshot() + self._arriving())

    def statistics(self) -> SinkStatistics:
        def read() -> SinkStatistics:
            counts = self._machine.statistics()
            return replace(counts, buffered=counts.buffered + len(self._arriving()))

        return self._read(read)

    def close(
        self, error: BaseException | None, timeout: float | None = None, sleep: Sleep | None = None
    ) -> Steps[None]:
        """Stop, and wait while `on_undelivered` gets whatever `error` kept from being delivered."""
        coordinator, deadline_ms = self._coordinator, self._deadline_ms(timeout)
        coordinator.close(error)
        if not (coordinator.is_current() or coordinator.is_handing_back_here()):
            yield from self._wait(Waiter(), deadline_ms, self._has_failed, sleep)
            yield from self._let_listeners_finish(deadline_ms, sleep)

    def leave_records_on(self, error: BaseException | None) -> None:
        """Put what the writer still holds on the exception that leaves its block."""
        if error is None:
            return
        records = self.snapshot()
        mark(error, self._token, records)
        if not records or (
            isinstance(error, SinkError) and _same_objects(error.undelivered_records, records)
        ):
            return
        message = (
            f"a sink writer {why_it_stopped(error)}; its snapshot() has {len(records)} records"
        )
        attach(error, records, message)
        # A cancel scope swallows its exception, so that alone could go unseen.
        run_notices([partial(logger.warning, "%s", message)])

    def check_open(self, *, writing: bool = True) -> None:
        if not self._opened:
            raise RuntimeError("the writer has not started: use it in a `with` block")
        if self.is_forked():
            raise RuntimeError(
                "this SinkWriter was entered before a fork, and its threads and records stayed in "
                "the parent process: make and enter a new one in each process"
            )
        if self._coordinator.is_handing_back_here():
            raise RuntimeError("a sink writer's own callbacks can't write to it or flush it")
        error = self._coordinator.failure
        if error is not None and not self._drained:
            # Each caller gets an exception, and so a traceback, of its own.
            copy = SinkError(str(error), error.undelivered_records)
            mark(copy, self._token, copy.undelivered_records)
            for note in getattr(error, "__notes__", ()):
                copy.add_note(note)
            raise copy from error.__cause__
        if writing and self._closing:
            raise RuntimeError("the writer is closed: write inside its `with` block")

    def _has_failed(self) -> bool:
        return self._coordinator.failure is not None

    def _holds_records(self) -> bool:
        counts = self._machine.statistics()
        return bool(counts.buffered or counts.in_flight)

    def _arriving(self) -> list[T]:
        return self._coordinator.inbox.records() if self._opened else []

    def _read(self, read: Callable[[], Result]) -> Result:
        """Call `read` between two steps."""
        if self._threads_pid is None or self.is_forked() or self._coordinator.is_current():
            return read()
        results: list[Result] = []
        waiter = Waiter()

        def command() -> None:
            results.append(read())
            waiter.finish()

        self._coordinator.post(command)
        run(self._wait(waiter, math.inf))
        return results[0] if results else read()  # once it has ended, nothing changes

    def _let_listeners_finish(self, deadline_ms: float, sleep: Sleep | None = None) -> Steps[None]:
        if self._coordinator.owes_notices:
            waiter = Waiter()
            self._coordinator.after_notices(waiter.finish)
            patience_ms = self._runtime.now_ms() + _LISTENER_WAIT_MS
            yield from self._wait(waiter, min(deadline_ms, patience_ms), sleep=sleep)

    def _wait(
        self,
        waiter: Waiter,
        deadline_ms: float,
        gives_up: Callable[[], bool] = lambda: False,
        sleep: Sleep | None = None,
    ) -> Steps[None]:
        """Ends when the waiter is done or gives up, at the deadline, and with the coordinator."""
        coordinator = self._coordinator
        try:
            coordinator.sleepers.add(waiter)
            while True:
                event = waiter.event = self._runtime.new_signal()
                seconds = (deadline_ms - self._runtime.now_ms()) / 1000
                if waiter.is_done or gives_up() or coordinator.has_ended or seconds <= 0:
                    return
                yield partial(
                    sleep or self._runtime.wait, event, min(seconds, LONGEST_WAIT_SECONDS)
                )
        finally:
            coordinator.sleepers.discard(waiter)

    def _deadline_ms(self, timeout: float | None) -> float:
        if timeout is None:
            return math.inf
        if not isinstance(timeout, int | float):
            raise TypeError(f"timeout must be seconds, or None, not {type(timeout).__name__}")
        if not timeout >= 0:
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}")
        now_ms: float = self._runtime.now_ms()
        return now_ms + 1000 * min(timeout, _LONGEST_TIMEOUT)


def _timed_out(problem: str) -> TimeoutError:
    return TimeoutError(f"{problem} when the timeout passed; the writer carries on")


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))
