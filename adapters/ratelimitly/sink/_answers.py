"""Reading what `send` answered, in its own job: a lazy answer runs the user's code."""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ratelimitly_core.flow import RetryLater

from .._retry_after import seconds_in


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
        seconds = seconds_in(retry.retry_date)
        if seconds is not None:  # without a date, the usual back-off will do
            retry.retry_after = seconds
