"""Native threads that have a gevent hub of their own, and leave it before the interpreter exits.

CPython ends a daemon thread by unwinding its stack when it next wants the GIL. If a hub is running
there, greenlet's destructors then follow stale pointers, and the process can crash.
"""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._unpatched import unpatched

_EXIT_WAIT_SECONDS = 0.5
_POLL_SECONDS = 0.002

# Each live thread's id, with what makes it leave its hub while it is at work.
_threads: dict[int, Callable[[], object] | None] = {}
_exiting = False


def start_hub_thread(work: Callable[[], object]) -> None:
    """A daemon, and native even when patched. Raises `RuntimeError` if no thread can start."""
    if sys.is_finalizing():
        raise RuntimeError("no thread can start while the interpreter exits")
    unpatched("_thread", "start_new_thread")(_run, (work, _exiting))


def is_hub_thread(native_id: int) -> bool:
    return native_id in _threads


def _run(work: Callable[[], object], started_during_exit: bool) -> None:
    gevent, hub = sys.modules["gevent"], None
    thread = unpatched("_thread", "get_ident")()
    try:
        _threads[thread] = None
        hub = gevent.get_hub()
        _threads[thread] = partial(hub.loop.run_callback_threadsafe, gevent.getcurrent().throw)
        # Exit may have overtaken this thread. But a later exit handler may be waiting for it.
        if started_during_exit or not _exiting:
            with suppress(gevent.GreenletExit):
                work()
    finally:
        _threads[thread] = None
        if hub is not None and not _exiting:
            hub.destroy()  # which enters the hub once more, and closes its descriptors
        del _threads[thread]


@atexit.register
def _leave_hubs() -> None:
    """A thread that outlasts the wait is blocked outside its hub, where it is safe to end."""
    global _exiting
    _exiting = True
    give_up_at = time.monotonic() + _EXIT_WAIT_SECONDS
    while _threads and time.monotonic() < give_up_at:
        for leave in filter(None, _threads.copy().values()):
            leave()
        unpatched("time", "sleep")(_POLL_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.clear)
