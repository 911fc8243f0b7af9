"""Calling the user's functions in the background, and reading what `send` answered."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from ratelimitly_core.flow import RetryLater, holds_records, leaves_of

from .._retry_after import seconds_in
from ._undelivered import is_cancellation

# Is given a call's result and its exception.
Done = Callable[[Any, BaseException | None], None]


def run_job(call: Callable[[], Any], done: Done) -> None:
    try:
        result = call()
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("SinkWriter awaits nothing: use a plain function, or AsyncSinkWriter")
    except BaseException as error:  # SystemExit and gevent.Timeout, too, would go unseen here
        done(None, error)
        if isinstance(error, KeyboardInterrupt):  # gevent passes it on to the main greenlet
            raise
    else:
        done(result, None)


async def run_job_async(call: Callable[[], Any], done: Done) -> None:
    try:
        result = call()
        if inspect.isawaitable(result):
            result = await result
    except Exception as error:
        done(None, error)
    except GeneratorExit:  # the loop has gone
        raise
    except BaseException as error:
        # A shutdown cancels every task. The one that holds the writer open still delivers.
        retry = RetryLater()
        retry.args = (f"the call was ended by {type(error).__name__}",)
        done(None, retry if is_cancellation(error) else error)
        raise
    else:
        done(result, None)


def call_send(send: Callable[[list[Any]], Any], records: list[Any], *, is_async: bool) -> Any:
    batch_size = len(records)
    answer = send(records)
    if not is_async:
        return _listed(answer, batch_size)  # a generator does its sending as it is read
    if not inspect.isawaitable(answer):
        raise TypeError("AsyncSinkWriter needs an async send: use SinkWriter with a blocking one")
    return answer


def read_answer(
    answer: Any, error: BaseException | None, batch_size: int
) -> tuple[Any, BaseException | None]:
    """The records to retry, and the error. A lazy answer runs the user's code, so a job does it."""
    try:
        for each in leaves_of(error) if error is not None else ():
            if isinstance(each, RetryLater):
                each.records = _listed(each.records, batch_size)
                if each.retry_date is not None:
                    each.retry_after = seconds_in(each.retry_date)
        return _listed(answer, batch_size), error
    except Exception as second:
        return None, second


def _listed(answer: Any, batch_size: int) -> Any:
    """The records of an answer as a new list. Anything else is left for the machine to refuse."""
    if not holds_records(answer):
        return answer
    return list(itertools.islice(answer, batch_size + 1))  # one too many shows an endless answer
