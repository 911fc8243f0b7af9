"""What a request waits for before it leaves, and what its response means. No HTTP library is here.

The order is the origin's hold, a slot, and last the grant, because a grant counts from the moment
it is made: a request that waited afterwards would arrive in a later window than it was counted in.
For that reason a request that meets a new hold on its way starts again, and asks for a new grant.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from math import inf
from typing import Any, ClassVar, Generic, Literal, TypeVar

from ratelimitly_core import ClientClosed, Denied, Guard, HeldBack, Limit, NoDecision
from ratelimitly_core._checks import require_number
from ratelimitly_core.flow import NoOpRateLimitingStrategy

from .._client.base import split
from .._client.decorating import is_async
from .._gate.gates import AsyncGate, Gate
from .._gate.shared import Clock
from .._gate.slots import AsyncSlot, BaseSlot, Slot
from .._log import Throttle, logger
from .._retry_after import seconds_in

_Gate = TypeVar("_Gate", Gate, AsyncGate)

Limits = Limit | Guard | Iterable[Limit | Guard] | None
OnNoDecision = Literal["wait", "send", "fail"]

_OVERLOADED = (429, 503)
_MAX_HELD_ORIGINS = 4096
_OUTAGE_PAUSE_SECONDS = 0.25


class NotSent(Exception):
    """For the transport to turn into its library's own error."""

    def __init__(self, cause: Denied | NoDecision, *, is_timeout: bool) -> None:
        super().__init__(f"the request was not sent: {cause}")
        self.cause = cause
        self.is_timeout = is_timeout


def origin_of(scheme: str, host: str | None, port: int | None) -> Hashable:
    return scheme, host, port or {"http": 80, "https": 443}.get(scheme)


class _Errand:
    """One request, while it waits."""

    def __init__(
        self, origin: Hashable, limits: list[Limit | Guard], timeout: float | None, clock: Clock
    ) -> None:
        self.origin = origin
        self.limits = limits
        self.outage: NoDecision | None = None
        self.pause: Any = None  # a gate that holds this request alone, after no decision
        self.clock = clock
        self._deadline_ms = inf if timeout is None else clock() + timeout * 1000

    def seconds_left(self) -> float | None:
        return None if self._deadline_ms == inf else max(0, self._deadline_ms - self.clock()) / 1000


class _Clearance(Generic[_Gate]):
    _gate_class: type[_Gate]
    _client_kind: ClassVar[str]

    def __init__(
        self,
        client: Any,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: _Gate | None,
        max_retry_after: float,
    ) -> None:
        acquire = getattr(client, "acquire", None)
        if acquire is None or is_async(acquire) != (self._gate_class is AsyncGate):
            raise TypeError(
                f"client must be {self._client_kind} RateLimitly client, not "
                f"{type(client).__module__}.{type(client).__name__}"
            )
        if on_no_decision not in ("wait", "send", "fail"):
            raise ValueError(
                f"on_no_decision must be 'wait', 'send' or 'fail', not {on_no_decision!r}"
            )
        if gate is not None and not isinstance(gate, self._gate_class):
            name = self._gate_class.__name__
            raise TypeError(f"gate must be made with {name}(strategy), not {type(gate).__name__}")
        if is_async(limits):
            raise TypeError("limits must be a list or a plain function, not an async one")
        self._client = client
        self._limits = limits if callable(limits) else _listed(limits)
        self._on_no_decision = on_no_decision
        self._longest_hold = require_number("max_retry_after", max_retry_after, zero_allowed=True)
        self._gate: _Gate = gate or self._open_gate()
        # An origin that has been held gets a gate of its own, which only ever holds.
        self._holds: OrderedDict[Hashable, _Gate] = OrderedDict()
        self._throttle = Throttle()

    def answered(self, slot: BaseSlot[Any], origin: Hashable, response: Any) -> None:
        """The headers have come. The slot is now the response's, whichever thread reads it."""
        if response.status_code in _OVERLOADED:
            slot.failed()
            if seconds := seconds_in(response.headers.get("Retry-After")):
                self._hold(origin, min(seconds, self._longest_hold))
        slot._judge(response)
        slot.detach()

    def _open_gate(self) -> _Gate:
        return self._gate_class(NoOpRateLimitingStrategy(), max_retry_after=inf)

    def _errand(self, request: object, origin: Hashable, timeout: float | None) -> _Errand:
        limits = _listed(self._limits(request)) if callable(self._limits) else self._limits
        return _Errand(origin, limits, timeout, self._gate._clock())

    def _hold(self, origin: Hashable, seconds: float) -> None:
        gate = self._holds.setdefault(origin, self._open_gate())
        gate._hold(seconds, gate._clock())
        with suppress(KeyError):  # another thread has just dropped it
            self._holds.move_to_end(origin)
        if len(self._holds) > _MAX_HELD_ORIGINS:
            self._holds.popitem(last=False)

    def _holds_on(self, errand: _Errand) -> list[_Gate]:
        return [gate for gate in (errand.pause, self._holds.get(errand.origin)) if gate is not None]

    def _is_held(self, errand: _Errand) -> bool:
        gate = self._holds.get(errand.origin)
        return gate is not None and gate._is_held()

    def _may_go_undecided(self, errand: _Errand, error: NoDecision) -> bool:
        # The request's own timeout can cut the last question short. That is no outage.
        if errand.seconds_left() == 0:
            raise NotSent(error, is_timeout=True)
        if self._on_no_decision == "fail" or isinstance(error, ClientClosed):
            raise NotSent(error, is_timeout=False)
        warning = f"no decision on a request (on_no_decision={self._on_no_decision!r}): {error}"
        if line := self._throttle.admit("outage", warning, errand.clock()):
            logger.warning("%s", line)
        if self._on_no_decision == "wait":
            errand.outage = error
            # Holding the origin would cost the other requests the grants that they are getting.
            errand.pause = errand.pause or self._open_gate()
            errand.pause._hold(_OUTAGE_PAUSE_SECONDS, errand.pause._clock())
        return self._on_no_decision == "send"


class Clearance(_Clearance[Gate]):
    _gate_class, _client_kind = Gate, "a sync"

    def wait(self, request: object, origin: Hashable, timeout: float | None) -> Slot:
        """A slot that is held, for a request that must leave now. Raises `NotSent`."""
        errand = self._errand(request, origin, timeout)
        try:
            while (slot := self._attempt(errand)) is None:
                pass
        except (Denied, HeldBack) as error:
            raise NotSent(errand.outage or error, is_timeout=True) from None
        return slot

    def _attempt(self, errand: _Errand) -> Slot | None:
        for hold in self._holds_on(errand):
            with hold.slot(errand.seconds_left()):
                pass
        slot, is_clear = self._gate.slot(errand.seconds_left()).__enter__(), False
        try:
            if not self._is_held(errand) and self._acquire(errand) and not self._is_held(errand):
                slot.restart()
                is_clear = True
        finally:
            if not is_clear:
                slot._leave("abandoned")
        return slot if is_clear else None

    def _acquire(self, errand: _Errand) -> bool:
        errand.outage = None
        try:
            if errand.limits:
                self._client.acquire(*errand.limits, timeout=errand.seconds_left())
        except NoDecision as error:
            return self._may_go_undecided(errand, error)
        return True


class AsyncClearance(_Clearance[AsyncGate]):
    _gate_class, _client_kind = AsyncGate, "an async"

    async def wait(self, request: object, origin: Hashable, timeout: float | None) -> AsyncSlot:
        errand = self._errand(request, origin, timeout)
        try:
            while (slot := await self._attempt(errand)) is None:
                pass
        except (Denied, HeldBack) as error:
            raise NotSent(errand.outage or error, is_timeout=True) from None
        return slot

    async def _attempt(self, errand: _Errand) -> AsyncSlot | None:
        for hold in self._holds_on(errand):
            async with hold.slot(errand.seconds_left()):
                pass
        slot, is_clear = await self._gate.slot(errand.seconds_left()).__aenter__(), False
        try:
            is_granted = not self._is_held(errand) and await self._acquire(errand)
            if is_granted and not self._is_held(errand):
                slot.restart()
                is_clear = True
        finally:
            if not is_clear:
                slot._leave("abandoned")
        return slot if is_clear else None

    async def _acquire(self, errand: _Errand) -> bool:
        errand.outage = None
        try:
            if errand.limits:
                await self._client.acquire(*errand.limits, timeout=errand.seconds_left())
        except NoDecision as error:
            return self._may_go_undecided(errand, error)
        return True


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
