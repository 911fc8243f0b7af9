"""The two public gates. They differ only in how their callers wait."""

from collections.abc import Callable
from typing import Any, Literal

from ratelimitly_core.flow import BasicRateLimitingStrategy

from .base import BaseGate, Errors
from .shared import Clock
from .sleepers import Blocking, Loops
from .slots import AsyncSlot, Slot


class Gate(BaseGate):
    """Lets calls from threads or greenlets start as `strategy` allows, in the order they came.

    `failed_if_raises` is an exception class, a tuple of them, or a function of the exception.
    `failed_if_returns` is a function of a decorated call's result. The strategy is the gate's
    own: give it to nothing else. Without `runtime`, a caller waits on gevent's hub if gevent has
    patched `threading`, or if a greenlet of its thread has used the gate.

    - A call inside another slot of the same thread or task needs a second slot, and goes first in
      line. If every slot belongs to a caller that waits like this, it raises `HeldBack` rather
      than deadlock.
    - A signal handler or finalizer that interrupts the gate's own bookkeeping gets `HeldBack`.
    - A slot that is never left comes free when it is garbage-collected.
    - If an interrupt lands inside the strategy, the gate may free the slot twice rather than lose
      it. The library's strategies refuse the second time, but a plain counter ends up one too low.
    - A forked child starts with every slot free.
    """

    def __init__(
        self,
        strategy: BasicRateLimitingStrategy,
        *,
        max_queued: int = 65_536,
        max_retry_after: float = 60,
        failed_if_raises: Errors = Exception,
        failed_if_returns: Callable[[Any], object] | None = None,
        runtime: Literal["threads", "gevent"] | None = None,
    ) -> None:
        super().__init__(strategy, max_queued, max_retry_after, failed_if_raises, failed_if_returns)
        self._blocking = Blocking(runtime)

    def slot(self, timeout: float | None = None) -> Slot:
        """A block or decorator that waits for its turn, or raises `HeldBack` after `timeout`."""
        return Slot(self, self._blocking, timeout)

    def _clock(self) -> Clock:
        return self._blocking.now_ms


class AsyncGate(BaseGate):
    """`Gate` for asyncio, trio and anyio tasks. It needs no starting.

    It follows the loop's clock, trio's `MockClock` included.
    """

    def __init__(
        self,
        strategy: BasicRateLimitingStrategy,
        *,
        max_queued: int = 65_536,
        max_retry_after: float = 60,
        failed_if_raises: Errors = Exception,
        failed_if_returns: Callable[[Any], object] | None = None,
    ) -> None:
        super().__init__(strategy, max_queued, max_retry_after, failed_if_raises, failed_if_returns)
        self._loops = Loops()

    def slot(self, timeout: float | None = None) -> AsyncSlot:
        """A block or decorator that waits for its turn, or raises `HeldBack` after `timeout`."""
        return AsyncSlot(self, self._loops, timeout)

    def _clock(self) -> Clock:
        return self._loops.current().now_ms
