"""The sink writer's state machine."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from . import _checks
from ._buffer import Buffer, BufferedRecord, by_sequence, entries_to_retry, holds_records
from ._in_flight import StallWarning, wake_time
from ._interfaces import PollTime, RequestInfo, ResultInfo
from ._notices import Notice, collecting, take
from ._scalers import AIMDScalingStrategy
from ._windows import CongestionControlRateLimitingStrategy
from ._writer_values import (
    AskQuota,
    AsyncSinkWriterConfiguration,
    CancelBatch,
    RetryLater,
    SendBatch,
    SinkError,
    SinkStatistics,
    leaves_of,
)

T = TypeVar("T")

_DEFAULT_BUFFER = 10_000
_MEASURED_BY_LEN = (bytes, str, bytearray, memoryview)


@dataclass(slots=True)
class _Batch:
    entries: list[BufferedRecord]
    started_ms: float


@dataclass(slots=True)
class _HandBack:
    entries: list[BufferedRecord]
    reason: str
    cause: BaseException | None


class SinkWriterMachine(Generic[T]):
    """Decides what a sink writer sends and when. `ratelimitly.sink` has ready-made drivers.

    After any input, and at `deadline_ms`, call `events` and act on what it returns. `random`
    returns a float from 0 to 1, for jitter. With `quota_records`, each batch waits for a `grant`
    and holds no more than that many records.

    A record that `write` has accepted is, from then on, delivered, or has been passed to
    `on_undelivered(records, error)`, or is in `snapshot()`. Without that callback, a record
    that runs out of attempts stops the writer. Once `error` is set, nothing more is sent.

    The machine calls neither `on_undelivered` nor the strategy's listeners. After `events`, get
    those calls from `take_hand_back` and `take_notices`, and make them where they can't hold the
    writer up. `measure` and `add` do the same for `size_of`.
    """

    def __init__(
        self,
        configuration: AsyncSinkWriterConfiguration,
        *,
        random: Callable[[], float],
        size_of: Callable[[Any], int] = len,
        on_undelivered: Callable[[list[T], SinkError], object] | None = None,
        quota_records: int | None = None,
    ) -> None:
        config = _checks.instance("configuration", configuration, AsyncSinkWriterConfiguration)
        self._config = config
        self._random = _checks.function("random", random)
        self._size_of = _checks.function("size_of", size_of)
        if on_undelivered is not None:
            _checks.function("on_undelivered", on_undelivered)
        self._on_undelivered = on_undelivered
        self._notices: list[Notice] = []
        self._needs_grants = quota_records is not None
        self._max_buffered = config.max_buffered_requests or max(
            _DEFAULT_BUFFER, 2 * config.max_batch_size
        )
        self._max_bytes = config.max_batch_size_in_bytes or math.inf
        self._max_record_bytes = config.max_record_size_in_bytes or config.max_batch_size_in_bytes
        self._max_records = config.max_batch_size
        if quota_records is not None:
            _checks.integer("quota_records", quota_records)
            self._max_records = min(self._max_records, quota_records)
        strategy = config.rate_limiting_strategy
        if strategy is None:
            requests, batch = config.max_in_flight_requests, config.max_batch_size
            scaler = AIMDScalingStrategy(batch * requests)
            strategy = CongestionControlRateLimitingStrategy(requests, batch, scaler)
        self._strategy = strategy
        self._stall = StallWarning(strategy, self._notices)

        self._buffer = Buffer()
        self._batches: dict[int, _Batch] = {}  # in the order of their timeouts
        self._hand_backs: deque[_HandBack] = deque()
        self._hand_back_is_out = False  # `on_undelivered` has the first of them
        self._awaiting_hand_back = 0
        self._batch_ids = itertools.count()
        self._events: list[SendBatch[T] | CancelBatch | AskQuota] = []
        self._error: SinkError | None = None
        self._written = self._flush_mark = 0
        self._delivered = self._retried = self._handed_back = 0
        self._paused_until_ms = -math.inf
        self._wake_ms = math.inf
        # `write` needn't ask for `events` until the buffer has this many records or bytes.
        self._wake_records: float = 1
        self._wake_bytes: float = math.inf
        self._asked = self._granted = 0
        self._quota_fits = 0
        self._unanswered_asks = 0

    @property
    def error(self) -> SinkError | None:
        """Why the writer has stopped, if it has."""
        return self._error

    @property
    def room(self) -> int:
        """How many more records `write` would accept now."""
        if self._error is not None:
            return 0
        return max(0, self._max_buffered - self._buffered())

    @property
    def due_after(self) -> tuple[float, float]:
        """How many more records, or else bytes, make `events` due. Either may be infinite."""
        buffer = self._buffer
        return self._wake_records - len(buffer.ready), self._wake_bytes - buffer.ready_bytes

    @property
    def owes_hand_back(self) -> bool:
        """Whether a call of `on_undelivered` is due or under way."""
        left_by_stop = self._error is not None and bool(self._buffer.count or self._batches)
        return self._on_undelivered is not None and (bool(self._hand_backs) or left_by_stop)

    @property
    def deadline_ms(self) -> float | None:
        """When to call `events` if nothing else happens first."""
        deadline_ms = min(self._wake_ms, self._buffer.next_retry_ms, self._next_timeout_ms())
        return None if self._error is not None or deadline_ms == math.inf else deadline_ms

    def write(self, record: T, *, now_ms: float) -> bool:
        """Buffer a record, for which there must be `room`. Returns whether `events` is due."""
        if not self.room:
            raise RuntimeError("the writer is full or has stopped: check room before write")
        return self.add(record, self.measure(record), now_ms=now_ms)

    def measure(self, record: T) -> int:
        """The record's size, if it is one that may be written. This changes nothing."""
        if self._max_record_bytes is None:
            return 0
        if self._size_of is len and not isinstance(record, _MEASURED_BY_LEN):
            raise TypeError(
                f"len() can't measure a record of type {type(record).__name__} in bytes: give the "
                "writer size_of, such as lambda record: len(json.dumps(record))"
            )
        size = self._size_of(record)
        if type(size) is not int or size < 0:
            _checks.integer("the result of size_of", size, 0)
        if size > self._max_record_bytes:
            kind = "record" if self._config.max_record_size_in_bytes else "batch"
            raise ValueError(
                f"the record's size, {size}, is above max_{kind}_size_in_bytes "
                f"({self._max_record_bytes}): split it, or raise that limit"
            )
        return size

    def add(self, record: T, size: int, *, now_ms: float) -> bool:
        """`write` for a measured record that the driver has accepted already.

        It needs no room. After a stop, the record joins the undelivered ones.
        """
        self._take(BufferedRecord(record, size, now_ms))
        return self._error is not None or min(self.due_after) <= 0

    def _take(self, entry: BufferedRecord) -> None:
        entry.sequence = self._written
        self._written += 1
        self._buffer.append(entry)
        entry.state = "taken"
        if self._error is not None:
            self._error.undelivered_records.append(entry.record)

    def restore(self, records: Iterable[T], *, now_ms: float) -> None:
        """Buffer all the records of a snapshot, with or without room, or none if one is bad."""
        if self._error is not None:
            raise RuntimeError("the writer has stopped: restore into a new one")
        for record, size in [(record, self.measure(record)) for record in records]:
            self.add(record, size, now_ms=now_ms)

    def flush(self) -> int:
        """Send what has been written without waiting for more. Returns a mark for `is_flushed`."""
        self._flush_mark = self._written
        return self._written

    def is_flushed(self, mark: int) -> bool:
        """Whether the writer holds no record from before that `flush`."""
        elsewhere = (entries[0].sequence for entries in self._outside_buffer())
        oldest = itertools.chain(self._buffer.oldest_sequences(), elsewhere)
        return all(sequence >= mark for sequence in oldest)

    def complete(self, batch_id: int, retry: Iterable[T] | None = None, *, now_ms: float) -> None:
        """The batch arrived, but for the records in `retry`. Only its first outcome counts."""
        self._finish(batch_id, retry, None, now_ms)

    def fail(self, batch_id: int, error: BaseException, *, now_ms: float) -> None:
        """Sending raised `error`: a retry for `RetryLater` and `retry_on`, otherwise fatal."""
        if batch_id not in self._batches:
            return
        retry: object = [entry.record for entry in self._batches[batch_id].entries]
        if isinstance(error, RetryLater) and error.records is not None:
            retry = error.records
        retry_on = self._config.retry_on
        for each in leaves_of(error):
            if isinstance(each, RetryLater):
                self._pause_until(now_ms + 1000 * (each.retry_after or 0))
                if each.records is not None and not holds_records(each.records):
                    reason = (
                        "RetryLater takes a list of the records to retry, not "
                        f"{type(each.records).__name__}: give a wait as RetryLater(retry_after=...)"
                    )
                    self.stop(reason, cause=error, now_ms=now_ms)
            elif not (isinstance(each, retry_on) or isinstance(error, retry_on)):
                self.stop(f"send raised {_describe(each)}", cause=error, now_ms=now_ms)
        self._finish(batch_id, retry, error, now_ms)

    def grant(self) -> None:
        """Answer `AskQuota` with yes. The next `events` uses the grant, or it lapses."""
        self._granted, self._asked, self._unanswered_asks = self._asked, 0, 0

    def deny(self, *, fits: int = 0, retry_after_ms: float | None = None, now_ms: float) -> None:
        """Answer `AskQuota` with no.

        If a smaller batch `fits`, the writer asks for that at once. If not, it waits for
        `retry_after_ms` plus jitter or, without that, backs off as it does for a retry.
        """
        self._quota_fits, self._asked = max(0, min(fits, self._asked - 1)), 0
        if self._quota_fits:
            return
        if retry_after_ms is None:
            self._unanswered_asks += 1
            self._pause_until(now_ms + self._backoff_ms(self._unanswered_asks))
        else:
            # Writers that were denied together would otherwise ask together for ever.
            self._pause_until(now_ms + max(1.0, retry_after_ms) * (1 + self._random() / 4))

    def stop(self, reason: str, *, cause: BaseException | None = None, now_ms: float) -> None:
        """Give up: cancel what is in flight, and hand every record back."""
        if self._error is not None:
            return
        error = self._error = _error(reason, self.snapshot(), cause)
        batches = self._batches.copy()
        unsent = {event.batch_id for event in self._events if isinstance(event, SendBatch)}
        self._events = [event for event in self._events if isinstance(event, CancelBatch)]
        self._events += [CancelBatch(batch_id) for batch_id in batches if batch_id not in unsent]
        for batch_id, batch in batches.items():
            size = len(batch.entries)
            self._buffer.back_off(batch.entries, size, math.inf)
            del self._batches[batch_id]
            try:  # frees the strategy's slots, for the writer that takes over
                result = ResultInfo(0, size, batch.started_ms, abandoned=True)
                self._strategy.register_completed_request(collecting(self._notices, result), now_ms)
            except Exception as second:
                error.add_note(f"The strategy also raised {_describe(second)}")

    def events(self, *, now_ms: float) -> list[SendBatch[T] | CancelBatch | AskQuota]:
        """What the driver must do now."""
        while self._next_timeout_ms() <= now_ms:
            self._time_out(next(iter(self._batches)), now_ms)
        if self._error is None:
            self._buffer.release_retries(now_ms)
            try:
                while self._start_batch(now_ms):
                    pass
            except Exception as error:
                self.stop(f"the strategy failed: {_describe(error)}", cause=error, now_ms=now_ms)
        events, self._events = self._events, []
        return events

    def take_notices(self) -> list[Callable[[], object]]:
        """The calls owed to the strategy's listeners, as from `StrategyGate.take_notices`."""
        return take(self._notices)

    def take_hand_back(self) -> Callable[[], object] | None:
        """The next call of `on_undelivered`, if one is due.

        Its records stay in the writer, and no other call is due, until `finish_hand_back`.
        """
        if self._on_undelivered is None or self._hand_back_is_out:
            return None
        if self._error is not None and not self._hand_backs and (entries := self._entries()):
            self._queue_hand_back(entries, str(self._error), self._error.__cause__)
            self._buffer, self._batches = Buffer(), {}
        if not self._hand_backs:
            return None
        first = self._hand_backs[0]
        records = [entry.record for entry in first.entries]
        self._hand_back_is_out = True
        return partial(self._on_undelivered, records, _error(first.reason, records, first.cause))

    def finish_hand_back(self, refusal: BaseException | None = None, *, now_ms: float) -> None:
        """That call returned, or raised `refusal`: then the writer keeps the records, and stops."""
        if not self._hand_back_is_out:
            raise RuntimeError("no hand-back is under way: call take_hand_back first")
        self._hand_back_is_out = False
        if refusal is None:
            count = len(self._hand_backs.popleft().entries)
            self._handed_back += count
            self._awaiting_hand_back -= count
            if self._error is not None:
                self._error.undelivered_records = self.snapshot()
            return
        self._on_undelivered = None
        if self._error is not None:
            self._error.add_note(f"on_undelivered also raised {_describe(refusal)}")
        else:
            reason = f"{self._hand_backs[0].reason}; then on_undelivered raised "
            self.stop(reason + _describe(refusal), cause=refusal, now_ms=now_ms)

    def snapshot(self) -> list[T]:
        """Every record that the writer holds, in flight or not, in the order written."""
        return [entry.record for entry in self._entries()]

    def statistics(self) -> SinkStatistics:
        """The counts at this moment."""
        return SinkStatistics(
            buffered=self._buffered(),
            in_flight=sum(len(batch.entries) for batch in self._batches.values()),
            in_flight_requests=len(self._batches),
            delivered=self._delivered,
            retried=self._retried,
            handed_back=self._handed_back,
        )

    def _buffered(self) -> int:
        return self._buffer.count + self._awaiting_hand_back

    def _outside_buffer(self) -> list[list[BufferedRecord]]:
        in_flight = [batch.entries for batch in self._batches.values()]
        return in_flight + [hand_back.entries for hand_back in self._hand_backs]

    def _entries(self) -> list[BufferedRecord]:
        entries = itertools.chain(self._buffer, *self._outside_buffer())
        # A KeyboardInterrupt can catch a record on its way, in two places at once.
        return sorted({entry.sequence: entry for entry in entries}.values(), key=by_sequence)

    def _request(self, size: int) -> RequestInfo:
        return collecting(self._notices, RequestInfo(size))

    def _start_batch(self, now_ms: float) -> bool:
        granted, self._granted = self._granted, 0
        size = self._sendable(now_ms, quota=granted or self._quota_fits)
        if not size:
            return False
        if self._needs_grants and not granted:
            self._asked, self._quota_fits = size, 0
            self._events.append(AskQuota(self._asked))
            return False

        self._strategy.register_in_flight_request(self._request(size), now_ms)
        batch_id, entries = next(self._batch_ids), list(itertools.islice(self._buffer.ready, size))
        self._batches[batch_id] = _Batch(entries, now_ms)
        self._buffer.drop_head(size)
        self._events.append(SendBatch(batch_id, [entry.record for entry in entries]))
        return True

    def _sendable(self, now_ms: float, quota: int) -> int:
        """The size of the batch to send now; or 0, having noted what to wait for.

        A `quota` above 0 is what the last answer allows for a batch that was already due.
        """
        config, buffer, strategy = self._config, self._buffer, self._strategy
        self._wake_ms = self._wake_records = self._wake_bytes = math.inf
        if not buffer.ready:
            self._wake_records = 1
            return 0
        if self._asked or len(self._batches) + buffer.slots_held >= config.max_in_flight_requests:
            return 0
        if now_ms < self._paused_until_ms:
            self._wake_ms = self._paused_until_ms
            return 0

        limit = min(quota or self._max_records, max(1, strategy.get_max_batch_size(now_ms)))
        head = buffer.ready[0]
        due_ms = head.written_ms + config.max_time_in_buffer_ms
        if not (
            quota
            or len(buffer.ready) >= limit
            or buffer.ready_bytes >= self._max_bytes
            or now_ms >= due_ms
            or head.attempts
            or head.sequence < self._flush_mark
        ):
            self._wake_ms, self._wake_records = due_ms, limit
            self._wake_bytes = self._max_bytes
            return 0

        request = self._request(buffer.fitting(limit, self._max_bytes))
        while strategy.should_block(request, now_ms):
            wake_ms = wake_time(strategy, request, len(self._batches), now_ms)
            if not self._batches and isinstance(wake_ms, PollTime):
                # No completion is coming and no time is promised, so this size may never do.
                if request.batch_size > 1:
                    request = self._request(request.batch_size // 2)
                    continue
                self._stall.note_block(now_ms)
            self._wake_ms = wake_ms
            return 0
        self._stall.reset()
        return request.batch_size

    def _next_timeout_ms(self) -> float:
        for batch in self._batches.values():
            return batch.started_ms + self._config.request_timeout_ms
        return math.inf

    def _time_out(self, batch_id: int, now_ms: float) -> None:
        error = TimeoutError(
            f"send did not return within request_timeout_ms ({self._config.request_timeout_ms})"
        )
        if self._config.fail_on_timeout:
            self.stop(str(error), cause=error, now_ms=now_ms)
            return
        records = [entry.record for entry in self._batches[batch_id].entries]
        self._events.append(CancelBatch(batch_id))
        self._finish(batch_id, records, error, now_ms)

    def _finish(
        self, batch_id: int, returned: object, cause: BaseException | None, now_ms: float
    ) -> None:
        if batch_id not in self._batches:
            return
        batch = self._batches[batch_id]
        try:
            failed = entries_to_retry(batch.entries, returned)
        except Exception as error:
            self.stop(f"send gave a bad answer: {_describe(error)}", cause=error, now_ms=now_ms)
            return

        size, max_attempts = len(batch.entries), self._config.max_attempts
        why = "send returned them" if cause is None else _describe(cause)
        for entry in failed:
            entry.attempts += 1
        spent = [entry for entry in failed if entry.attempts >= max_attempts]
        reason = f"{len(spent)} records failed max_attempts ({max_attempts}) times; last, {why}"
        retries, fatal = failed, bool(spent)
        if spent and self._on_undelivered is not None:
            self._queue_hand_back(spent, reason, cause)
            retries, fatal = [entry for entry in failed if entry.attempts < max_attempts], False
        if retries:
            attempts = max(entry.attempts for entry in retries)
            self._buffer.back_off(retries, size, now_ms + self._backoff_ms(attempts))
        del self._batches[batch_id]
        self._delivered += size - len(failed)
        self._retried += 0 if fatal else len(retries)

        try:
            result = ResultInfo(len(failed), size, batch.started_ms)
            self._strategy.register_completed_request(collecting(self._notices, result), now_ms)
        except Exception as error:
            reason, cause, fatal = f"the strategy failed: {_describe(error)}", error, True
        if fatal:
            self.stop(reason, cause=cause, now_ms=now_ms)

    def _queue_hand_back(
        self, entries: list[BufferedRecord], reason: str, cause: BaseException | None
    ) -> None:
        self._hand_backs.append(_HandBack(entries, reason, cause))
        self._awaiting_hand_back += len(entries)

    def _backoff_ms(self, attempts: int) -> float:
        longest_ms = self._config.retry_backoff_ms * 2.0 ** min(attempts - 1, 64)
        return min(longest_ms, self._config.max_retry_backoff_ms) * (1 + self._random()) / 2

    def _pause_until(self, at_ms: float) -> None:
        self._paused_until_ms = max(self._paused_until_ms, at_ms)


def _error(reason: str, records: list[Any], cause: BaseException | None) -> SinkError:
    error = SinkError(reason, records)
    error.__cause__ = cause
    return error


def _describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:  # a broken `__str__` must not keep the records from their way back
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
