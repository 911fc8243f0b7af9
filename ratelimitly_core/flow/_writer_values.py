"""The sink writer's configuration, errors and events."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from . import _checks
from ._interfaces import BasicRateLimitingStrategy, checked_strategy

T = TypeVar("T")

_LONGEST_RETRY_AFTER = 86_400


@dataclass(frozen=True, slots=True)
class AsyncSinkWriterConfiguration:
    """How a sink writer batches, paces and retries.

    Without a `rate_limiting_strategy`, each writer gets congestion control that starts at one
    batch and grows to `max_in_flight_requests` batches. A strategy has state, so a configuration
    that names one can serve only one writer at a time.

    A record is sent up to `max_attempts` times. The wait between attempts doubles from
    `retry_backoff_ms` to `max_retry_backoff_ms`, less up to half for jitter. An exception of a
    type in `retry_on` retries its whole batch, as does a request that takes
    `request_timeout_ms`, unless `fail_on_timeout` makes that fatal.
    """

    max_batch_size: int
    max_batch_size_in_bytes: int
    max_in_flight_requests: int
    max_buffered_requests: int
    max_time_in_buffer_ms: float
    max_record_size_in_bytes: int
    rate_limiting_strategy: BasicRateLimitingStrategy | None = None
    _: KW_ONLY
    request_timeout_ms: float = 30_000
    fail_on_timeout: bool = False
    max_attempts: int = 10
    retry_backoff_ms: float = 100
    max_retry_backoff_ms: float = 10_000
    retry_on: tuple[type[Exception], ...] = ()

    def __post_init__(self) -> None:
        for name in (
            "max_batch_size",
            "max_batch_size_in_bytes",
            "max_in_flight_requests",
            "max_buffered_requests",
            "max_record_size_in_bytes",
            "max_attempts",
        ):
            _checks.integer(name, getattr(self, name))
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
            _checks.in_order(low, getattr(self, low), high, getattr(self, high))
        if self.max_buffered_requests <= self.max_batch_size:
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

    `undelivered_records` holds, in the order written, every record that is not known to have
    arrived and has not gone to `on_undelivered`.
    """

    def __init__(self, message: str, undelivered_records: Iterable[Any] = ()) -> None:
        super().__init__(message)
        self.undelivered_records = list(undelivered_records)


class RetryLater(Exception):
    """Raise this from `send` to retry `records`, by default the whole batch.

    The retry uses up an attempt. With `retry_after`, the writer sends nothing at all for that
    long, up to a day. It is seconds, or whatever a `Retry-After` header held: text that can't be
    read, or a time in the past, leaves only the usual back-off.

    Text that is no number is kept as `retry_date`, since only a clock can turn an HTTP date into
    seconds. The writers of `ratelimitly.sink` do that, and set `retry_after`.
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


@dataclass(frozen=True, slots=True, kw_only=True)
class SinkStatistics:
    """A writer's counts. `buffered` includes records that wait to be retried."""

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
