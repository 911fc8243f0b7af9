"""Turning what a `Retry-After` header held into seconds."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime

from ratelimitly_core.flow import RetryLater


def seconds_in(retry_after: float | str | bytes | None) -> float | None:
    """From 0 to a day, or `None` for text that is neither a number nor a date."""
    retry = RetryLater(retry_after=retry_after)
    if retry.retry_date is not None:
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(retry.retry_date)
            date = date.replace(tzinfo=date.tzinfo or UTC)  # HTTP's asctime form names no zone
            retry.retry_after = date.timestamp() - time.time()
    return retry.retry_after


def seconds_in_headers(headers: Mapping[str, str]) -> float | None:
    """The wait that a response asks for. The headers in milliseconds are the more exact."""
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        with suppress(KeyError, ValueError):
            if (milliseconds := float(headers[name])) >= 0:
                return seconds_in(milliseconds / 1000)
    return seconds_in(headers.get("retry-after"))
