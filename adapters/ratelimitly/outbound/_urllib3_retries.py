"""Making the retries that urllib3 sends by itself, inside an adapter, wait for their grants."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from urllib3 import Retry

_Callbacks = tuple[Callable[[Any], None], Callable[[], None]]
# An adapter serves many threads, and perhaps other sessions, so these can't be kept on it.
_callbacks: ContextVar[_Callbacks | None] = ContextVar("ratelimitly_retries", default=None)


@contextmanager
def limited_retries(
    adapter: Any, on_failure: Callable[[Any], None], wait: Callable[[], None]
) -> Iterator[None]:
    """In the block, each retry calls `on_failure(response or None)`, backs off, and then `wait`."""
    retries: Any = getattr(adapter, "max_retries", None)
    can_retry = isinstance(retries, Retry) and retries.total != 0
    if can_retry and not isinstance(retries, _LimitedRetry):
        retries = copy.copy(retries)
        retries.__class__ = _limited_subclass(retries.__class__)
        adapter.max_retries = retries
    token = _callbacks.set((on_failure, wait))
    try:
        yield
    finally:
        _callbacks.reset(token)


class _LimitedRetry(Retry):
    def sleep(self, response: Any = None) -> None:
        """urllib3 calls this before each retry."""
        if (callbacks := _callbacks.get()) is None:
            super().sleep(response)
            return
        on_failure, wait = callbacks
        on_failure(response)
        super().sleep(response)
        wait()


@cache
def _limited_subclass(retry_class: type) -> type:
    """A `Retry` makes its successor from its own class, which may be the user's."""
    return type(retry_class.__name__, (_LimitedRetry, retry_class), {})
