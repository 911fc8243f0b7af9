"""What both writers share. It runs in the caller, and leaves the rest to a coordinator."""

import math
import os
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from ratelimitly_core.flow import (
    AsyncSinkWriterConfiguration,
    BufferedRecord,
    SinkError,
    SinkStatistics,
    SinkWaiter,
    SinkWriterMachine,
)
from ratelimitly_core.steps import Steps

from .._client.runners import run
from .._log import logger
from .._notices import run_notices
from .._runtimes.base import LONGEST_WAIT_SECONDS, ROUNDING_SECONDS, SyncRuntime, do_nothing
from .._runtimes.threads import ThreadRuntime
from ._coordinator import Coordinator
from ._quota import Quota, policy_for
from ._undelivered import attach, is_cancellation, is_marked, mark

T = TypeVar("T")
Result = TypeVar("Result")
Sleep = Callable[[Any, float], Any]

# How long a caller waits for a step or for listeners, which may want a logging lock that it holds.
_PATIENCE_MS = 1000
_LONGEST_TIMEOUT = 1e15  # a huge integer would overflow a float


class BaseWriter(Generic[T]):
    _runtime: Any
    _coordinator: Coordinator

    def __init__(
        self,
        send: Callable[[list[T]], Any],
        configuration: AsyncSinkWriterConfiguration | None,
        size_of: Callable[[T], int],
        quota: Quota | None,
        on_undelivered: Callable[[list[T], SinkError], object] | None,
    ) -> None:
        if not callable(send):
            raise TypeError(f"send must be callable, not {type(send).__name__}")
        if quota is not None and not isinstance(quota, Quota):
            raise TypeError(f"quota must be a Quota, not {type(quota).__name__}")
        self._config = AsyncSinkWriterConfiguration() if configuration is None else configuration
        self._quota = None if quota is None else (quota.client.check, policy_for(quota))
        self._machine: SinkWriterMachine[T] = SinkWriterMachine(
            self._config,
            random=random.random,
            size_of=size_of,
            on_undelivered=on_undelivered,
            quota_records=None if self._quota is None else self._quota[1].max_records,
        )
        self._send = send
        self._token = object()  # names this writer on exceptions, without keeping it alive
        self._threads_pid: int | None = None  # the process that has the threads, if there are any
        self._opened = self._closing = self._drained = False

    def restore(self, records: Iterable[T]) -> None:
        """Take on an earlier writer's snapshot. It needs no room, and may overfill the buffer."""
        measured = [(record, self._machine.measure(record)) for record in records]
        self._check_open()
        self._overfill(measured)

    def snapshot(self) -> list[T]:
        """Every record still held, in flight or not, in order. It works after a failure too."""
        return self._read(lambda: self._machine.snapshot() + self._arriving())

    def statistics(self) -> SinkStatistics:
        """How many records are waiting, in flight, delivered, retried and handed back."""

        def read() -> SinkStatistics:
            counts = self._machine.statistics()
            return replace(counts, buffered=counts.buffered + len(self._arriving()))

        return self._read(read)

    def _open(self, runtime: Any) -> None:
        if self._opened:
            raise RuntimeError("a sink writer can be entered only once: make a new one")
        self._runtime = runtime
        self._coordinator = Coordinator(self._machine, self._send, self._quota, runtime)
        self._threads_pid = os.getpid() if isinstance(runtime, ThreadRuntime) else None

    def _start(self) -> None:
        self._coordinator.start()
        self._opened = True

    def _is_forked(self) -> bool:
        return self._threads_pid is not None and self._threads_pid != os.getpid()

    def _write_now(self, record: T, size: int) -> bool:
        """Take the record if there is room and nothing is amiss. Most need no step."""
        if not self._opened or (self._threads_pid and self._threads_pid != os.getpid()):
            return False
        coordinator = self._coordinator
        inbox = coordinator.inbox
        # Read in this order, a record on its way to the machine counts twice, and is never missed.
        items = len(inbox.items) + 1
        if items > inbox.room or (coordinator.hand_back and coordinator.caller_is_handing_back()):
            return False
        offer = BufferedRecord(record, size, self._runtime.now_ms())
        inbox.items.append(offer)
        if not inbox.is_open:  # another thread has just shut it
            return self._read(lambda: offer.state == "taken")
        inbox.due_bytes -= size
        if len(inbox.items) >= inbox.due_items or inbox.due_bytes <= 0:
            coordinator.wake()
        return True

    def _write(self, record: T, size: int, timeout: float | None = None) -> Steps[None]:
        """Take the record in its turn, having let other callers run."""
        self._check_open()
        coordinator, waiter = self._coordinator, SinkWaiter()
        if not coordinator.caller_can_wait():
            self._overfill([(record, size)])
            return
        offer = BufferedRecord(record, size, self._runtime.now_ms(), "waiting")
        try:
            coordinator.inbox.joining.append((waiter, offer))
            coordinator.post(do_nothing)  # for the step that follows
            yield from self._wait_in_line(waiter, timeout)
            if offer.state == "invited":
                offer.state = "accepted"
        finally:
            if offer.state in ("waiting", "invited"):
                offer.state = "withdrawn"
            coordinator.post(partial(coordinator.inbox.leave, waiter))
        if offer.state == "withdrawn":
            self._check_open()
            raise _timed_out("the buffer stayed full")

    def _flush(self, timeout: float | None = None) -> Steps[None]:
        if self._drained:
            return
        self._check_open(writing=False)
        coordinator, waiter = self._coordinator, SinkWaiter()
        if not coordinator.caller_can_wait():
            raise RuntimeError("a sink writer's own callbacks can't flush it")
        deadline_ms = self._deadline_ms(timeout)
        try:
            coordinator.post(partial(coordinator.inbox.join_flushes, waiter))
            yield from self._wait_in_line(waiter, timeout)
        finally:
            if not waiter.is_done:
                coordinator.post(partial(coordinator.inbox.leave, waiter))
        if not (waiter.is_served or self._drained):
            self._check_open(writing=False)
            raise _timed_out("records were still undelivered")
        yield from self._let_listeners_finish(deadline_ms)

    def _drain(self, timeout: float | None = None, sleep: Sleep | None = None) -> Steps[None]:
        """Accept no more records, and wait until the rest are delivered or the writer fails."""
        self._closing, waiter = True, SinkWaiter()
        if not self._drained and timeout != 0 and self._can_wait():
            self._coordinator.drain(waiter)
            yield from self._wait(waiter, self._deadline_ms(timeout), sleep)
            self._drained = waiter.is_served
        if timeout is None and not self._drained:
            self._check_open(writing=False)
            raise RuntimeError("a sink writer's own callbacks can't close it")

    def _close(
        self, error: BaseException | None, timeout: float | None = None, sleep: Sleep | None = None
    ) -> Steps[None]:
        """Stop, and wait while `on_undelivered` gets whatever `error` kept from being delivered."""
        self._closing, waiter, deadline_ms = True, SinkWaiter(), self._deadline_ms(timeout)
        self._coordinator.close(error, waiter)
        if self._can_wait():
            yield from self._wait(waiter, deadline_ms, sleep)
            yield from self._let_listeners_finish(deadline_ms, sleep)

    def _leave_records_on(self, error: BaseException | None) -> None:
        """Put what the writer still holds on the exception that leaves its block.

        A cancellation would be swallowed, and the records with it, so `SinkError` takes its place.
        """
        if error is None:
            return
        records, reason = self.snapshot(), self._machine.error
        is_own = isinstance(error, SinkError) and is_marked(error, self._token)
        mark(error, self._token, records)
        if is_own or not records:
            return
        message = (
            f"a sink writer stopped ({reason}); "
            f"undelivered_records(error) has {len(records)} records from it"
        )
        attach(error, records, message)
        if is_cancellation(error):
            raise self._new_error(message, records) from reason and reason.__cause__
        run_notices([partial(logger.warning, "%s", message)])

    def _check_open(self, *, writing: bool = True) -> None:
        if not self._opened:
            raise RuntimeError("the writer has not started: use it in a `with` block")
        if self._is_forked():
            raise RuntimeError(
                "this SinkWriter was entered before a fork, and its threads and records stayed in "
                "the parent process: make and enter a new one in each process"
            )
        if self._coordinator.caller_is_handing_back():
            raise RuntimeError("a sink writer's own callbacks can't write to it or flush it")
        error = self._coordinator.failure
        if error is not None and not self._drained:
            raise self._new_error(str(error), error.undelivered_records) from error.__cause__
        if writing and self._closing:
            raise RuntimeError("the writer is closed: write inside its `with` block")

    def _new_error(self, message: str, records: list[Any]) -> SinkError:
        """Each caller gets a traceback of its own. Thousands may, so they share the list."""
        error = SinkError(message)
        error.undelivered_records = records
        mark(error, self._token, records)
        for note in getattr(self._machine.error, "__notes__", ()):
            error.add_note(note)
        return error

    def _can_wait(self) -> bool:
        return (
            self._coordinator.caller_can_wait() and not self._coordinator.caller_is_handing_back()
        )

    def _overfill(self, measured: list[tuple[T, int]]) -> None:
        inbox, now_ms = self._coordinator.inbox, self._runtime.now_ms()
        offers = [BufferedRecord(record, size, now_ms) for record, size in measured]
        inbox.items.extend(offers)
        was_open = inbox.is_open
        self._coordinator.wake()
        if not was_open and self._read(lambda: any(each.state != "taken" for each in offers)):
            self._check_open()
            raise SinkError(str(self._machine.error))  # `on_undelivered` has the earlier records

    def _arriving(self) -> list[T]:
        return self._coordinator.inbox.records() if self._opened else []

    def _read(self, read: Callable[[], Result]) -> Result:
        """Call `read` between two steps."""
        results: list[Result] = []
        waiter = SinkWaiter()

        def command() -> None:
            results.append(read())
            waiter.finish()

        is_blocking = self._opened and isinstance(self._runtime, SyncRuntime)
        if is_blocking and not self._is_forked() and self._coordinator.caller_can_wait():
            self._coordinator.after_step(command)
            run(self._wait(waiter, math.inf))
        return results[0] if results else read()  # once it has ended, nothing changes

    def _let_listeners_finish(self, deadline_ms: float, sleep: Sleep | None = None) -> Steps[None]:
        if self._coordinator.owes_notices:
            waiter = SinkWaiter()
            self._coordinator.after_notices(waiter.finish)
            patience_ms = self._runtime.now_ms() + _PATIENCE_MS
            yield from self._wait(waiter, min(deadline_ms, patience_ms), sleep)

    def _wait_in_line(self, waiter: SinkWaiter, timeout: float | None) -> Steps[None]:
        if waiter.is_done:
            yield self._runtime.checkpoint
        yield from self._wait(waiter, self._deadline_ms(timeout))
        if not waiter.is_done:
            # A step that is already due may serve it, so even a timeout of 0 waits for that one.
            self._coordinator.after_step(partial(self._coordinator.inbox.leave, waiter))
            yield from self._wait(waiter, self._runtime.now_ms() + _PATIENCE_MS)

    def _wait(
        self, waiter: SinkWaiter, deadline_ms: float, sleep: Sleep | None = None
    ) -> Steps[None]:
        while True:
            signal = waiter.signal = self._runtime.new_signal()
            seconds = (deadline_ms - self._runtime.now_ms()) / 1000
            if waiter.is_done or self._coordinator.has_ended or seconds <= 0:
                return
            seconds = min(seconds + ROUNDING_SECONDS, LONGEST_WAIT_SECONDS)
            yield partial(sleep or self._runtime.wait, signal, seconds)

    def _deadline_ms(self, timeout: float | None) -> float:
        if timeout is None:
            return math.inf
        now_ms: float = self._runtime.now_ms()
        return now_ms + 1000 * min(timeout, _LONGEST_TIMEOUT)


def _timed_out(problem: str) -> TimeoutError:
    return TimeoutError(f"{problem} when the timeout passed; the writer carries on")
