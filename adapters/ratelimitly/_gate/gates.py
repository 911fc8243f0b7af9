"""The two public gates. They differ only in how their callers wait."""

from .._runtimes.base import AsyncRuntime, SyncRuntime
from .._runtimes.detection import (
    AsyncChoice,
    SyncChoice,
    gevent_is_in_use,
    new_async_runtime,
    new_sync_runtime,
)
from .._runtimes.threads import ThreadRuntime
from .base import BaseGate
from .shared import Clock
from .slots import AsyncSlot, Slot


class Gate(BaseGate[SyncChoice]):
    """Lets calls from threads or greenlets start as `strategy` allows, in the order they came.

    It works within one process, and needs no client. The strategy learns each call's outcome and
    latency, but nothing from a call that is cancelled or interrupted.

    - A call inside another slot of the same thread or task needs a second slot, and goes first in
      line. If every slot belongs to a caller that waits like this, it raises `HeldBack` rather
      than deadlock.
    - A signal handler or finalizer that interrupts the gate's own bookkeeping gets `HeldBack`.
    - A slot that is never left comes free when it is garbage-collected.
    - If an exception comes out of the strategy, the gate frees the slot twice rather than lose it.
    - A forked child starts with every slot free.

    Args:
        strategy: What decides when a call may start. Give it to nothing else.
        max_queued: How many callers may wait. One more gets `HeldBack` at once.
        max_retry_after: The longest that `Slot.failed` holds the gate, in seconds.
        failed_if_raises: Which exceptions are failures: a class, a tuple of them, or a function of
            the exception. The others count as successes.
        failed_if_returns: A function that says whether a result is a failure. It gets what a
            decorated function returned, or an HTTP client's response before its body is read.
        runtime: How callers wait: `"threads"`, `"gevent"`, or a function that makes a
            `SyncRuntime` of your own. Without it, a caller waits on gevent's hub if gevent has
            patched `threading`, or if a greenlet of its thread has used the gate.
    """

    _runtime_names = ("threads", "gevent")

    def slot(self, timeout: float | None = None) -> Slot:
        """One call's turn, as a `with` block or a decorator.

        Entering it raises `HeldBack` if the time is up, or if too many callers are waiting.

        Args:
            timeout: The longest wait, in seconds. `None` waits as long as it takes.
        """
        return Slot(self, timeout)

    def _runtime(self) -> tuple[SyncRuntime, Clock]:
        runtime: SyncRuntime | None = getattr(self._thread, "runtime", None)
        # Unpatched, the main greenlet looks like a thread. So a thread stays with gevent.
        meets_gevent = not self._choice and type(runtime) is ThreadRuntime and gevent_is_in_use()
        if runtime is None or meets_gevent or not runtime.is_current():
            runtime = self._thread.runtime = new_sync_runtime(self._choice)
        return runtime, runtime.now_ms


class AsyncGate(BaseGate[AsyncChoice]):
    """`Gate` for asyncio, trio and anyio tasks. It needs no starting.

    It follows the loop's clock, trio's `MockClock` included.

    Args:
        runtime: For another loop, a function that makes an `AsyncRuntime` of your own. The other
            arguments are those of `Gate`.
    """

    _latest_clock: Clock | None = None

    def slot(self, timeout: float | None = None) -> AsyncSlot:
        """As `Gate.slot`, for `async with` or to decorate an `async def` function."""
        return AsyncSlot(self, timeout)

    def _runtime(self) -> tuple[AsyncRuntime, Clock]:
        runtime: AsyncRuntime | None = getattr(self._thread, "runtime", None)
        if runtime is None or not runtime.is_current():
            runtime = new_async_runtime(self._choice)
            # Each `trio.run` starts its clock somewhere else, and a strategy must see no jump.
            now_ms, latest = runtime.now_ms, self._latest_clock
            offset_ms = latest() - now_ms() if latest else 0.0
            self._thread.clock = self._latest_clock = lambda: now_ms() + offset_ms
            self._thread.runtime = runtime
        return runtime, self._thread.clock
