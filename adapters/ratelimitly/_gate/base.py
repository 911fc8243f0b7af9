"""What both gates have: the shared state, each thread's runtime, and what counts as a failure."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ratelimitly_core.checks import require_number
from ratelimitly_core.flow import BasicRateLimitingStrategy, StrategyGate

from .._decorating import is_async
from .._retry_after import seconds_in
from .._runtimes.base import Runtime
from .._runtimes.detection import AsyncChoice, SyncChoice, require_choice
from .._unpatched import unpatched
from .shared import Clock, SharedGate

_Choice = TypeVar("_Choice", SyncChoice, AsyncChoice)

Errors = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], object]


class BaseGate(Generic[_Choice]):
    _runtime_names: tuple[str, ...] = ()

    def __init__(
        self,
        strategy: BasicRateLimitingStrategy,
        *,
        max_queued: int = 65_536,
        max_retry_after: float = 60,
        failed_if_raises: Errors = Exception,
        failed_if_returns: Callable[[Any], object] | None = None,
        runtime: _Choice | None = None,
    ) -> None:
        require_choice(runtime, *self._runtime_names)
        self._choice: _Choice | None = runtime
        self._shared = SharedGate(StrategyGate(strategy, max_queued=max_queued))
        # Not gevent's `local`, which would give each greenlet a runtime.
        self._thread = unpatched("_thread", "_local")()
        self._longest_hold = require_number("max_retry_after", max_retry_after, zero_allowed=True)
        self._failed_if_raises = _error_test(failed_if_raises)
        self._failed_if_returns = failed_if_returns
        if failed_if_returns is not None and not _is_plain_function(failed_if_returns):
            raise TypeError("failed_if_returns must be a plain function of the call's result")

    def _runtime(self) -> tuple[Runtime, Clock]:
        """The caller's runtime, and the gate's clock there."""
        raise NotImplementedError

    def _hold(self, retry_after: float | str | bytes | None, clock: Clock) -> None:
        if seconds := seconds_in(retry_after):
            for_ms = min(seconds, self._longest_hold) * 1000
            self._shared.tell(lambda gate, now_ms: gate.hold(for_ms, now_ms=now_ms), clock)


def _is_plain_function(value: object) -> bool:
    return callable(value) and not is_async(value)


def _error_test(errors: Any) -> Callable[[Exception], object]:
    if _is_plain_function(errors) and not isinstance(errors, type):
        test: Callable[[Exception], object] = errors
        return test
    kinds = tuple(errors) if isinstance(errors, tuple | list | set | frozenset) else (errors,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(
            "failed_if_raises must be a subclass of Exception, a tuple of them, or a plain "
            "function of the exception. A cancellation is never a failure"
        )

    def matches(error: Exception) -> bool:
        inner = error.exceptions if isinstance(error, ExceptionGroup) else ()
        return isinstance(error, kinds) or any(map(matches, inner))

    return matches
