"""What the HTTP libraries share: the settings, the wait before a request, and its response."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from ratelimitly_core import Decision, Guard, Limit
from ratelimitly_core.arguments import split
from ratelimitly_core.checks import require_number
from ratelimitly_core.no_decision import OnNoDecision, require_choice
from ratelimitly_core.outbound import (
    ConnectionQueue,
    Holds,
    OutboundRequest,
    Recipient,
    SendRules,
    credentials_in,
    is_overload,
)
from ratelimitly_core.steps import Steps

from .._client.asynchronous import AsyncClient
from .._client.base import Items
from .._client.runners import run, run_async
from .._client.sync import SyncClient
from .._decorating import is_async
from .._gate.gates import AsyncGate, Gate
from .._gate.slots import AsyncSlot, BaseSlot
from .._lock import STATE_LOCK
from .._log import Throttle, logger
from .._retry_after import seconds_in_headers

Limits = Limit | Guard | Iterable[Limit | Guard] | None

ATTACHED_TWICE = "this HTTP client is limited already: give all its limits to one attach()"

_DECISION = "ratelimitly_decision"


def decision_of(response: object) -> Decision | None:
    """The grant that a request was sent with, to pass to the client's `settle`.

    After redirects it is the last request's grant. The others are those of `response.history`.

    Args:
        response: A response of httpx, httpx2 or requests. The OpenAI and Anthropic SDKs have it
            as a stream's `response`, and as `http_response` after `with_raw_response`.

    Returns:
        The grant, or `None` if the request had no limits, or was sent without a decision under
        `on_no_decision="send"`.

    Raises:
        TypeError: It is not a response of one of those libraries.
        ValueError: Its request did not pass through `attach`, a transport or an adapter.
    """
    if not (hasattr(response, "status_code") and hasattr(response, "history")):
        raise TypeError(
            f"decision_of() takes a response of httpx, httpx2 or requests, not "
            f"{type(response).__name__}: an SDK has it as stream.response or raw.http_response"
        )
    if _DECISION not in _notes_on(response):
        raise ValueError("this response's request was not limited: use attach() on its HTTP client")
    decision: Decision | None = _notes_on(response)[_DECISION]
    return decision


def _notes_on(response: object) -> dict[str, Any]:
    """httpx has `extensions` for this, which a transport that rebuilds a response passes on."""
    return getattr(response, "extensions", vars(response))


class RequestLimiter:
    """The limits, gate and holds of one HTTP client."""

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
        if not isinstance(gate, gate_class | None):
            name = gate_class.__name__
            raise TypeError(f"gate must be made with {name}(strategy), not {type(gate).__name__}")
        if is_async(limits):
            raise TypeError("limits must be a list or a plain function, not an async one")
        self._limits = limits if callable(limits) else _listed(limits)
        self._longest_hold = require_number("max_retry_after", max_retry_after, zero_allowed=True)
        throttle, runner = Throttle(), run_async if is_awaited else run

        def acquire(
            items: Items, timeout: float | None, choice: OnNoDecision, ask: Callable[[], Steps[Any]]
        ) -> Steps[Decision]:
            steps: Steps[Decision] = client._acquire(
                items, None, timeout, choice, lambda _: runner(ask())
            )
            return steps

        def warn(message: str) -> None:
            if line := throttle.admit("outage", message, client._now_ms()):
                logger.warning("%s", line)

        self.rules = SendRules(
            on_no_decision,
            Holds(),
            ConnectionQueue(),
            now_ms=client._now_ms,
            sleep=client._pause,
            enter_slot=None if gate is None else partial(_enter_slot, gate),
            acquire=acquire,
            check=client.check,
            spend=client.spend,
            warn=warn,
        )

    def limits_of(self, request: object) -> list[Limit | Guard]:
        return _listed(self._limits(request)) if callable(self._limits) else self._limits

    def note_overload(self, recipient: Recipient, status: int, headers: Any) -> bool:
        """Start the hold that a response asks for, and return whether it is an overload."""
        seconds = seconds_in_headers(headers)
        if not is_overload(status, has_retry_after=seconds is not None):
            return False
        if seconds:
            until_ms = self.rules.now_ms() + min(seconds, self._longest_hold) * 1000
            STATE_LOCK.soon(self.rules.holds.hold, recipient, status, until_ms)
        return True


def _enter_slot(gate: Gate | AsyncGate, timeout: float | None) -> Any:
    slot = gate.slot(timeout)
    return slot.__aenter__() if isinstance(slot, AsyncSlot) else slot.__enter__()


class HttpExchange:
    """A block in which an HTTP library sends requests, one after another.

    The library's hooks find it in `current_exchange`. Its end frees a request that got no response.
    """

    def __init__(self, limiter: RequestLimiter) -> None:
        self._limiter = limiter
        self.pending: OutboundRequest | None = None

    def __enter__(self) -> Self:
        self._token = current_exchange.set(self)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.end_pending(error)
        finally:
            current_exchange.reset(self._token)

    def wait_to_send(self, request: Any, timeout: float | None) -> Steps[None]:
        limits = self._limiter.limits_of(request)
        self.pending = OutboundRequest(self._limiter.rules, _recipient_of(request), limits, timeout)
        return self.pending.wait_to_send()

    def end_pending(self, error: BaseException | None) -> None:
        if (pending := self.pending) is not None:
            self.pending = None
            self._limiter.rules.connections.leave(pending)
            if pending.slot is not None:
                pending.slot._end(error)

    def will_retry(self, response: Any) -> None:
        """urllib3 has judged the request a failure, with a response of its own kind or none."""
        assert self.pending is not None
        if response is not None:
            self._limiter.note_overload(self.pending.recipient, response.status, response.headers)
        if self.pending.slot is not None:
            self.pending.slot.failed()
        self.end_pending(None)

    def answered(self, response: Any) -> BaseSlot | None:
        """The headers have come. Returns a slot that is now the body's to end, on any thread."""
        assert self.pending is not None
        pending, status = self.pending, response.status_code
        self._limiter.rules.connections.answered(pending)
        _notes_on(response)[_DECISION] = pending.decision
        is_overloaded = self._limiter.note_overload(pending.recipient, status, response.headers)
        slot: BaseSlot | None = pending.slot
        if slot is not None:
            if is_overloaded:
                slot.failed()
            slot._judge(response)
            if slot._outcome is None:
                slot.detach()
                self.pending = None
                return slot
        # A failure needs no body to be judged, and its caller may retry without closing it.
        self.end_pending(None)
        return None


current_exchange: ContextVar[HttpExchange | None] = ContextVar("ratelimitly_exchange", default=None)


def _recipient_of(request: Any) -> Recipient:
    url = urlsplit(str(request.url))
    origin = url.scheme, url.hostname, url.port or {"http": 80, "https": 443}.get(url.scheme)
    fields = [*request.headers.items(), *parse_qsl(url.query)]
    return Recipient(origin, credentials_in((str(name), str(value)) for name, value in fields))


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
