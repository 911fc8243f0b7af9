"""A strategy in front of single calls."""

from collections.abc import Callable, Hashable
from typing import Literal

from . import _checks
from ._composition import end_wait
from ._interfaces import RateLimitingStrategy, RequestInfo, ResultInfo
from ._notices import Notice, collecting, take


class StrategyGate:
    """Tells one strategy of single calls, each as a batch of one message.

    The caller names each call with any hashable value, such as a new `object()`. The gate takes
    no lock and calls no listener: after `try_enter` or `leave`, call `take_notices`, release any
    lock of your own, and run what it returned.
    """

    def __init__(self, strategy: RateLimitingStrategy) -> None:
        if isinstance(strategy, type) or not isinstance(strategy, RateLimitingStrategy):
            raise TypeError(
                f"strategy must be a RateLimitingStrategy, not {type(strategy).__name__}"
            )
        self._strategy = strategy
        self._notices: list[Notice] = []
        self._request = collecting(self._notices, RequestInfo(1))
        self._started_ms: dict[Hashable, float] = {}

    def try_enter(self, call: Hashable, *, now_ms: float) -> bool:
        """Give `call` a slot, unless the strategy blocks it. A blocked call doesn't wait."""
        _checks.number("now_ms", now_ms)
        if call in self._started_ms:
            raise ValueError("this call has entered already: name each call with its own object")
        if self._strategy.should_block(self._request, now_ms):
            end_wait(self._strategy)
            return False
        self._strategy.register_in_flight_request(self._request, now_ms)
        self._started_ms[call] = now_ms
        return True

    def leave(
        self, call: Hashable, outcome: Literal["succeeded", "failed", "abandoned"], *, now_ms: float
    ) -> None:
        """Free the slot of `call`. An abandoned call says nothing about the destination.

        A call that holds no slot is ignored, so this can stand in a `finally` around `try_enter`.
        """
        if outcome not in ("succeeded", "failed", "abandoned"):
            raise ValueError(
                f"outcome must be 'succeeded', 'failed' or 'abandoned', not {outcome!r}"
            )
        if call not in self._started_ms:
            return
        result = ResultInfo(
            int(outcome == "failed"), 1, self._started_ms[call], abandoned=outcome == "abandoned"
        )
        collecting(self._notices, result)
        del self._started_ms[call]
        self._strategy.register_completed_request(result, now_ms)

    def take_notices(self) -> list[Callable[[], object]]:
        """The calls owed to a breaker's `on_transition` and to `FlowMetrics`, oldest first."""
        return take(self._notices)
