"""The lock around our short critical sections, and the one essay on interrupts.

Python can run a signal handler after any call and at any turn of a loop, and a finalizer whenever
it allocates. Either may call this library, and a handler may raise: Ctrl-C does, and so does a task
queue's time limit. We promise two things.

1. The exception reaches the caller. The client stays usable, and no count is thrown away. A second
   signal during that clean-up is not defended against.
2. A nested call never hangs. It gets its answer, or `NoDecision` if it has landed inside one of our
   critical sections.

An interrupt can't be told from any other exception: `TimeoutError` is a favourite of handlers. So
we never try. We catch only what is ours: our own error classes, an `OSError` that has an `errno`,
and the `RuntimeError` of a thread that can't start. An `Exception` that comes out of a user's code
is that code's failure. Anything else passes through, and no code looks at a traceback or a frame.

Shared state changes only in steps: a section under this lock, or a step of a driver, which one
thread uses at a time. No user's code and no log line runs inside a step. A flow-control strategy
is the one exception, so strategies have a lock of their own. A step that an exception cuts short
leaves one known state:

- Counts are never rebuilt, so each change to them is made without a call in the middle.
- Whatever schedules calls trusts only its table of waiting calls, and rebuilds the rest from that.
  The driver has `Engine.recover` for this, and the queue of `acquire` starts a new room.

A nested call can't wait for the section that it has interrupted. If it needs an answer it gets
`LockBusy`. If it needs none, as when a finalizer gives up a slot, it runs when the section ends.

A fork waits until no section is running, so the child's copy of everything is whole.
"""

import _thread
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ratelimitly_core import Shed

_Result = TypeVar("_Result")

# Sections take microseconds. But a finalizer inside one could wait for a lock of its own, such as
# a log handler's, whose holder is waiting for ours.
_PATIENCE_SECONDS = 5.0


class LockBusy(Shed):
    _advice = (
        "this call was made by a signal handler or a finalizer that had interrupted the library's "
        "own work, so it could not be answered: try again afterwards"
    )


class Lock:
    def __init__(self) -> None:
        # Reentrant, so that a nested call gets as far as `_is_held`. gevent doesn't patch this one.
        self._lock = _thread.RLock()
        self._is_held = False
        self._postponed: deque[Callable[[], object]] = deque()
        if hasattr(os, "register_at_fork"):
            release = self._lock.release
            os.register_at_fork(
                before=self._lock.acquire, after_in_parent=release, after_in_child=release
            )

    def run(self, work: Callable[..., _Result], /, *arguments: Any) -> _Result:
        """`work(*arguments)`, as a critical section. It may raise `LockBusy`."""
        # Not `with`: Python 3.14 can be interrupted between taking a lock and guarding the block.
        try:
            if not self._lock.acquire(True, _PATIENCE_SECONDS) or self._is_held:
                raise LockBusy
            try:
                self._is_held = True
                result = work(*arguments)
            finally:
                self._is_held = False
        except BaseException:
            try:  # noqa: SIM105 - `suppress` is a call, after which a handler could run
                self._lock.release()
            except RuntimeError:
                pass  # this thread never got it
            raise
        self._lock.release()
        if self._postponed:
            self._run_postponed()
        return result

    def now_or_after(self, job: Callable[[], object], /) -> None:
        """Call `job`, which takes this lock: now, or else after the section that is running."""
        try:
            job()
        except LockBusy:
            self._postponed.append(job)

    def soon(self, work: Callable[..., object], /, *arguments: Any) -> None:
        """As `run`, for work that needs no answer."""
        try:
            self.run(work, *arguments)
        except LockBusy:
            self._postponed.append(partial(self.run, work, *arguments))

    def _run_postponed(self) -> None:
        for _ in range(len(self._postponed)):
            try:
                job = self._postponed.popleft()
            except IndexError:  # another thread was quicker
                return
            self.now_or_after(job)


# A strategy may call a client, so its lock is taken first. Forks take them in that order too, as
# Python calls the hooks that were registered last first.
STATE_LOCK = Lock()
STRATEGY_LOCK = Lock()
