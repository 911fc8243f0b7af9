"""The sink writer's configuration, errors and events."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from . import _checks
from ._interfaces import BasicRateLimitingStrategy, checked_strategy

T = TypeVar("T")

_LONGEST_RETRY_AFTER = 86_400


@dataclass(frozen=True, slots=True)
class AsyncSinkWriterConfiguration:
    """How a sink writer batches, paces and retries. Every setting has a default.

    A batch is ready when it is full by count or by bytes, when its oldest record has waited
    `max_time_in_buffer_ms`, on a flush, and when a retry is due. It goes when the strategy allows.

    Attributes:
        max_batch_size: The most records in a batch.
        max_batch_size_in_bytes: The most bytes in a batch. With no limit on bytes, which is the
            default, records are not measured and may be any objects.
        max_in_flight_requests: How many calls of `send` may run at once, whatever the strategy.
            With 1, records go in order, but a retried one follows those of its batch that arrived.
        max_buffered_requests: How many records, despite the name, may wait to be sent before
            `write` waits too. By default 10,000, or two batches if that is more.
        max_time_in_buffer_ms: How long a record waits for its batch to fill.
        max_record_size_in_bytes: `write` refuses a larger record. By default, whatever fits in
            a batch is accepted.
        rate_limiting_strategy: What paces the batches. By default each writer gets AIMD congestion
            control, from one batch to `max_in_flight_requests` batches. A strategy has state, so
            a configuration that names one can serve only one writer at a time.
        request_timeout_ms: How long a `send` may take before it is cancelled and retried.
        fail_on_timeout: Whether such a timeout stops the writer instead.
        max_attempts: How often a record may be sent. Every retry counts, `RetryLater` included.
        retry_backoff_ms: The wait before the first retry. It doubles with each further one, and
            jitter takes off up to half.
        max_retry_backoff_ms: The longest such wait.
        retry_on: Exception types that retry the whole batch, such as `(OSError,)`. So does an
            exception group that holds nothing but these and `RetryLater`.
        close_timeout_ms: How long the writer goes on delivering after an exception or a
            cancellation has ended its block, or when the program exits with it open.
    """

    max_batch_size: int = 500
    max_batch_size_in_bytes: int | None = None
    max_in_flight_requests: int = 1
    max_buffered_requests: int | None = None
    max_time_in_buffer_ms: float = 200
    max_record_size_in_bytes: int | None = None
    rate_limiting_strategy: BasicRateLimitingStrategy | None = None
    _: KW_ONLY
    request_timeout_ms: float = 30_000
    fail_on_timeout: bool = False
    max_attempts: int = 10
    retry_backoff_ms: float = 100
    max_retry_backoff_ms: float = 10_000
    retry_on: tuple[type[Exception], ...] = ()
    close_timeout_ms: float = 5_000

    def __post_init__(self) -> None:
        for name in ("max_batch_size", "max_in_flight_requests", "max_attempts"):
            _checks.integer(name, getattr(self, name))
        for name in (
            "max_batch_size_in_bytes",
            "max_buffered_requests",
            "max_record_size_in_bytes",
        ):
            if getattr(self, name) is not None:
                _checks.integer(name, getattr(self, name))
        _checks.not_negative("close_timeout_ms", self.close_timeout_ms)
        for name in (
            "max_time_in_buffer_ms",
            "request_timeout_ms",
            "retry_backoff_ms",
            "max_retry_backoff_ms",
        ):
            _checks.positive(name, getattr(self, name))
        for low, high in (
            ("max_record_size_in_bytes", "max_batch_size_in_bytes"),
            ("retry_backoff_ms", "max_retry_backoff_ms"),
        ):
            if getattr(self, low) and getattr(self, high):
                _checks.in_order(low, getattr(self, low), high, getattr(self, high))
        if self.max_buffered_requests and self.max_buffered_requests <= self.max_batch_size:
            raise ValueError(
                f"max_buffered_requests ({self.max_buffered_requests}) must be above "
                f"max_batch_size ({self.max_batch_size})"
            )
        if self.rate_limiting_strategy is not None:
            checked_strategy("rate_limiting_strategy", self.rate_limiting_strategy)
        _checks.instance("fail_on_timeout", self.fail_on_timeout, bool)
        if not isinstance(self.retry_on, tuple) or not all(
            isinstance(kind, type) and issubclass(kind, Exception) for kind in self.retry_on
        ):
            raise TypeError("retry_on must be a tuple of exception classes, such as (OSError,)")


class SinkError(Exception):
    """The writer gave up. `__cause__` is the exception behind that, if there was one.

    Attributes:
        undelivered_records: In the order written, every record that is not known to have arrived
            and has not gone to `on_undelivered`.
    """

    def __init__(self, message: str, undelivered_records: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.undelivered_records = list(undelivered_records)


class RetryLater(Exception):
    """Raise this from `send` to retry `records`, by default the whole batch.

    The retry uses up an attempt. Inside an exception group it always retries the whole batch,
    because the group's other tasks were cancelled.

    Args:
        records: Those records of the batch that failed.
        retry_after: How long the writer sends nothing at all, up to a day. It is seconds, or
            whatever a `Retry-After` header held. Text that can't be read, or a time in the past,
            leaves only the usual back-off.

    Attributes:
        retry_date: Text that is no number, since only a clock can turn an HTTP date into seconds.
            The writers of `ratelimitly.sink` do that, and a bare `SinkWriterMachine` ignores it.
    """

    def __init__(
        self,
        records: Iterable[Any] | None = None,
        *,
        retry_after: float | str | bytes | None = None,
    ) -> None:
        super().__init__("the destination asked for a retry")
        self.records = records
        self.retry_date: str | None = None
        if isinstance(retry_after, bytes):
            retry_after = retry_after.decode("latin-1")
        if isinstance(retry_after, str):
            try:
                retry_after = float(retry_after)
            except ValueError:
                self.retry_date, retry_after = str(retry_after), None
        self.retry_after = retry_after

    @property
    def retry_after(self) -> float | None:
        """The seconds to pause for, from 0 to a day."""
        return self._retry_after

    @retry_after.setter
    def retry_after(self, seconds: float | None) -> None:
        if isinstance(seconds, bool) or not isinstance(seconds, int | float | None):
            raise TypeError(
                "retry_after must be seconds or the text of a Retry-After header, "
                f"not {type(seconds).__name__}"
            )
        if seconds is None or (isinstance(seconds, float) and math.isnan(seconds)):
            self._retry_after = None
        else:
            self._retry_after = min(max(0, seconds), _LONGEST_RETRY_AFTER)


def leaves_of(error: BaseException) -> Iterator[BaseException]:
    """The exceptions inside a group, at any depth, or else `error` itself."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from leaves_of(each)
    else:
        yield error


@dataclass(frozen=True, slots=True, kw_only=True)
class SinkStatistics:
    """A writer's counts.

    Attributes:
        buffered: Records that wait to be sent, retried or handed back.
        in_flight: Records in calls of `send` that have not ended.
        in_flight_requests: Those calls.
        delivered: Records that have arrived so far.
        retried: Retries so far, counted for each record.
        handed_back: Records that `on_undelivered` has taken so far.
    """

    buffered: int
    in_flight: int
    in_flight_requests: int
    delivered: int
    retried: int
    handed_back: int


@dataclass(frozen=True, slots=True)
class SendBatch(Generic[T]):
    """Send `records`, then call `complete` or `fail` with `batch_id`."""

    batch_id: int
    records: list[T]


@dataclass(frozen=True, slots=True)
class CancelBatch:
    """This batch's outcome no longer counts: stop sending it, if that is possible."""

    batch_id: int


@dataclass(frozen=True, slots=True)
class AskQuota:
    """Ask for leave to send `records` records, then call `grant` or `deny`."""

    records: int
