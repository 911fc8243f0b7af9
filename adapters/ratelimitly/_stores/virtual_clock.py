"""Noticing that a test runs its loop in virtual time. No loop is imported here."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from .._runtimes.base import do_nothing


class VirtualClock(NamedTuple):
    """Both functions work from any thread."""

    seconds: Callable[[], float]
    is_running: Callable[[], bool]


def current_virtual_clock() -> VirtualClock | None:
    """trio's `MockClock`, or the clock of an asyncio loop that keeps its own time."""
    trio, asyncio = sys.modules.get("trio"), sys.modules.get("asyncio")
    if trio is not None and trio.lowlevel.in_trio_task():
        clock, testing = trio.lowlevel.current_clock(), sys.modules.get("trio.testing")
        if testing is not None and isinstance(clock, testing.MockClock):
            token = trio.lowlevel.current_trio_token()
            return VirtualClock(clock.current_time, partial(_trio_is_running, token))
    elif asyncio is not None:
        from .._runtimes.asyncio import keeps_virtual_time

        with suppress(RuntimeError):  # no loop is running
            if keeps_virtual_time(loop := asyncio.get_running_loop()):
                return VirtualClock(loop.time, loop.is_running)
    return None


def _trio_is_running(token: Any) -> bool:
    try:
        token.run_sync_soon(do_nothing, idempotent=True)
    except sys.modules["trio"].RunFinishedError:
        return False
    return True
