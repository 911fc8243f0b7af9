"""Choosing the runtime of a gate or a writer. A loop is imported only if the caller is on it."""

import sys
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

from .._extras import needs_extra
from .base import AsyncRuntime, Runtime, SyncRuntime
from .threads import ThreadRuntime

_Runtime = TypeVar("_Runtime", bound=Runtime)

SyncChoice: TypeAlias = Literal["threads", "gevent"] | Callable[[], SyncRuntime] | None
AsyncChoice: TypeAlias = Callable[[], AsyncRuntime] | None


def require_choice(choice: object, *names: str) -> None:
    if not (choice is None or callable(choice) or choice in names):
        allowed = "".join(f"{name!r}, " for name in names)
        raise ValueError(
            f"runtime must be {allowed}None, or a function that makes a runtime, not {choice!r}"
        )


def new_sync_runtime(choice: SyncChoice) -> SyncRuntime:
    if callable(choice):
        return checked(choice(), SyncRuntime)  # type: ignore[type-abstract]
    if choice == "threads" or (choice is None and not gevent_is_in_use()):
        return ThreadRuntime()
    with needs_extra("gevent"):
        from .gevent import GeventRuntime
    return GeventRuntime()


def new_async_runtime(choice: AsyncChoice) -> AsyncRuntime:
    if choice is not None:
        return checked(choice(), AsyncRuntime)  # type: ignore[type-abstract]
    trio = sys.modules.get("trio")
    if trio is not None and trio.lowlevel.in_trio_task():
        from .trio import TrioRuntime

        return TrioRuntime()
    from .asyncio import AsyncioRuntime

    return AsyncioRuntime()


def checked(runtime: object, kind: type[_Runtime]) -> _Runtime:
    """A runtime that has just been made, on its loop."""
    if not isinstance(runtime, kind):
        article = "an" if kind is AsyncRuntime else "a"
        raise TypeError(
            f"new_runtime must return {article} {kind.__name__}, not {type(runtime).__name__}"
        )
    runtime.is_current()  # by default, this first question tells it the loop's thread
    return runtime


def gevent_is_in_use() -> bool:
    monkey, gevent = sys.modules.get("gevent.monkey"), sys.modules.get("gevent")
    if monkey is not None and monkey.is_module_patched("threading"):
        return True
    return gevent is not None and isinstance(gevent.getcurrent(), gevent.Greenlet)
