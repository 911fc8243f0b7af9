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
    own: give it to nothing else.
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
    """The same for asyncio, trio and anyio tasks, on the loop's clock. It needs no starting."""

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
