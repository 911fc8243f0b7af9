"""Reading what `send` answered, in its own job: a lazy answer runs the user's code."""

import inspect
import itertools
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from ratelimitly_core.flow import RetryLater


def listed(answer: Any, batch_size: int) -> Any:
    """The records of an answer as a new list. Anything else is left for the machine to refuse."""
    if (
        not isinstance(answer, Iterable)
        or isinstance(answer, str | bytes | Mapping)
        or inspect.isawaitable(answer)
    ):
        return answer
    return list(itertools.islice(answer, batch_size + 1))  # one too many shows an endless answer


def read_retry(retry: RetryLater, batch_size: int) -> None:
    """List its records, and turn its date into seconds."""
    if type(retry.records) is not list:
        retry.records = listed(retry.records, batch_size)
    if retry.retry_date is not None:
        with suppress(ValueError, OverflowError):  # no date: the usual back-off will do
            date = parsedate_to_datetime(retry.retry_date)
            date = date.replace(tzinfo=date.tzinfo or UTC)  # HTTP's asctime form names no zone
            retry.retry_after = date.timestamp() - time.time()
