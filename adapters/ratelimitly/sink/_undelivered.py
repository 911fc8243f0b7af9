"""Leaving undelivered records on an exception, and finding them on whatever is caught.

Nurseries and `except*` rebuild exception groups without their attributes, but keep the exceptions
inside. So the records go on each of those too.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ratelimitly_core.flow import SinkError, leaves_of

# The attribute that maps each writer, by a token, to its records.
_BY_WRITER = "_undelivered_by_writer"


def undelivered_records(error: BaseException) -> list[Any]:
    """The records that sink writers left undelivered when `error` ended their blocks.

    It looks inside exception groups, and along causes and contexts. Each writer's records come
    once, in the order written. So an earlier failure's records come too, if that failure was still
    being handled. The attribute `error.undelivered_records` has only the innermost writer's.
    """
    related = list(_related(error))
    found: dict[object, list[Any]] = {}
    for each in related:
        for writer, records in vars(each).get(_BY_WRITER, {}).items():
            found.setdefault(writer, records)
    if not found:  # the error of a bare machine, or one that `on_undelivered` was given
        found = {
            id(each): each.undelivered_records for each in related if isinstance(each, SinkError)
        }
    return [record for records in found.values() for record in records]


def is_cancellation(error: BaseException) -> bool:
    """Whether it is of the kind that a cancel scope, a task or a greenlet swallows."""
    seen_by_someone = Exception | KeyboardInterrupt | SystemExit
    return not any(isinstance(each, seen_by_someone) for each in leaves_of(error))


def mark(error: BaseException, writer: object, records: list[Any]) -> None:
    """Make `undelivered_records` find `records`, the last word of that writer."""
    for each in _members(error):
        vars(each).setdefault(_BY_WRITER, {})[writer] = records  # works on a frozen one too


def is_marked(error: BaseException, writer: object) -> bool:
    return writer in vars(error).get(_BY_WRITER, ())


def attach(error: BaseException, records: list[Any], note: str) -> None:
    """Set the attribute `undelivered_records`, or add `note` if another writer has."""
    with suppress(AttributeError):  # a frozen exception
        if hasattr(error, "undelivered_records"):
            error.add_note(note)
    for each in _members(error):
        vars(each).setdefault("undelivered_records", records)


def _related(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += each.__context__, each.__cause__
            if isinstance(each, BaseExceptionGroup):
                pending += reversed(each.exceptions)


def _members(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _members(each)
