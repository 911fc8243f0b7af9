"""What every transport shares: its settings, the wait before a request, and reading a response."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from ratelimitly_core import Guard, Limit
from ratelimitly_core.arguments import split
from ratelimitly_core.checks import require_number
from ratelimitly_core.flow import NoOpRateLimitingStrategy
from ratelimitly_core.no_decision import OnNoDecision, require_choice
from ratelimitly_core.outbound import Holds, SendRules
from ratelimitly_core.steps import Steps

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient
from .._decorating import is_async
from .._gate.gates import AsyncGate, Gate
from .._gate.slots import BaseSlot
from .._lock import STATE_LOCK
from .._log import Throttle, logger
from .._retry_after import seconds_in

Limits = Limit | Guard | Iterable[Limit | Guard] | None

_OVERLOADED = (429, 503)


def origin_of(scheme: str, host: str | None, port: int | None) -> Hashable:
    return scheme, host, port or {"http": 80, "https": 443}.get(scheme)


class RequestLimiter:
    def __init__(
        self,
        client: Any,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: Any,
        max_retry_after: float,
        *,
        is_awaited: bool,
    ) -> None:
        if not isinstance(client, AsyncClient if is_awaited else SyncClient):
            raise TypeError(
                f"client must be {'an async' if is_awaited else 'a sync'} RateLimitly client, not "
                f"{type(client).__module__}.{type(client).__name__}"
            )
        require_choice(on_no_decision)
        gate_class = AsyncGate if is_awaited else Gate
        if gate is None:
            gate = gate_class(NoOpRateLimitingStrategy())
        elif not isinstance(gate, gate_class):
            name = gate_class.__name__
            raise TypeError(f"gate must be made with {name}(strategy), not {type(gate).__name__}")
        if is_async(limits):
            raise TypeError("limits must be a list or a plain function, not an async one")
        self._limits = limits if callable(limits) else _listed(limits)
        self._longest_hold = require_number("max_retry_after", max_retry_after, zero_allowed=True)
        self._throttle = Throttle()

        def enter_slot(timeout: float | None) -> Any:
            slot = gate.slot(timeout)
            return slot.__aenter__() if is_awaited else slot.__enter__()

        self._rules = SendRules(
            on_no_decision,
            Holds(),
            client._now_ms,
            client._pause,
            enter_slot,
            client.acquire,
            self._warn,
        )

    def wait(self, request: object, origin: Hashable, timeout: float | None) -> Steps[Any]:
        limits = _listed(self._limits(request)) if callable(self._limits) else self._limits
        return self._rules.wait_to_send(origin, limits, timeout)

    def answered(self, slot: BaseSlot, origin: Hashable, response: Any) -> None:
        """The headers have come. The slot is now the response's, whichever thread reads it."""
        if response.status_code in _OVERLOADED:
            slot.failed()
            if seconds := seconds_in(response.headers.get("Retry-After")):
                until_ms = self._rules.now_ms() + min(seconds, self._longest_hold) * 1000
                STATE_LOCK.soon(self._rules.holds.hold, origin, until_ms)
        slot._judge(response)
        slot.detach()

    def _warn(self, message: str) -> None:
        if line := self._throttle.admit("outage", message, self._rules.now_ms()):
            logger.warning("%s", line)


def _listed(limits: Limits) -> list[Limit | Guard]:
    if isinstance(limits, Limit | Guard):
        return [limits]
    if isinstance(limits, str | bytes) or not isinstance(limits, Iterable | None):
        raise TypeError(
            f"limits must be a list such as [Limit('api', '10/second')], or a function of the "
            f"request that returns one, not {type(limits).__name__}"
        )
    rates, guards = split(limits or ())
    return [*rates, *guards]
