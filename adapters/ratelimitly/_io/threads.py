"""Starting and waking threads in ways that an exception from a signal handler can't break.

`threading.Thread.start` and `threading.Event` take locks in Python code. An exception that lands
there can leave one held for good, so callers' threads use only steps that are single calls into C.
"""

import _thread
import sys
import threading
from collections import deque
from collections.abc import Callable

from ratelimitly_core.engine import is_interrupt

# Freeing a `Thread` runs Python code, which swallows a signal handler's exception. Left to the
# garbage collector, that could happen in a caller's thread. From here they go in one of ours.
_recent: deque[threading.Thread] = deque(maxlen=16)


def start_thread(work: Callable[[], object], name: str) -> None:
    """A daemon, so that it can't hold up exit. Raises `RuntimeError` if no thread can start."""
    if sys.is_finalizing():
        raise RuntimeError("no thread can start while the interpreter exits")
    _thread.start_new_thread(_start_named, (work, name))


def _start_named(work: Callable[[], object], name: str) -> None:
    try:
        _recent.append(thread := threading.Thread(target=work, name=name, daemon=True))
        thread.start()
    except RuntimeError:
        work()


class Latch:
    """Lets one sleeping thread go. Any thread may set it, any number of times."""

    __slots__ = ("_lock",)

    def __init__(self, new_lock: Callable[[], "threading.Lock"] | None = None) -> None:
        # Looked up now and not on import, as gevent may have patched it since.
        self._lock = (new_lock or threading.Lock)()
        self._lock.acquire()

    def set(self) -> None:
        try:
            self._lock.release()
        except RuntimeError as error:  # it was set already
            if is_interrupt(error):
                raise

    def wait(self, seconds: float) -> bool:
        return self._lock.acquire(True, seconds)
