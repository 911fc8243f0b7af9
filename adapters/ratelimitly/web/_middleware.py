"""All that the two middlewares decide.

It is written once, as coroutines. Under WSGI none of them ever suspends, so that middleware runs
them to their end without a loop.
"""

import logging
import threading
from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, fields
from time import monotonic
from typing import Any, Generic, Literal, TypeAlias, TypeVar, get_args

from ratelimitly_core import ClientClosed, Decision, Denied, Guard, Limit, NoDecision
from ratelimitly_core._checks import require_int, require_number

from .._client.interfaces import AsyncClient, SyncClient
from .._log import Throttle
from ._request import DECISION_KEY, Request, quoted
from ._response import Response, plain_response, rate_limit_headers, response_for
from ._stand_in import StandIn

logger = logging.getLogger("ratelimitly.web")

_LONGEST_LABEL_BYTES = 128
# What the default wait adds to the policy's horizon, for time in the client's queue.
_QUEUE_ALLOWANCE_MS = 250
# For this long the first requests may also be waiting for the servers to be looked up.
_LOOKUP_ALLOWANCE_MS = 2000


@dataclass(frozen=True, init=False)
class Check:
    """The limits and guards for one request, and its label in the service's metrics.

    A label is cut to 128 bytes of UTF-8, so one made from a request can't fail the check.
    """

    limits: tuple[Limit | Guard, ...]
    label: str | None

    def __init__(self, *limits: Limit | Guard, label: str | None = None) -> None:
        for item in limits:
            if not isinstance(item, Limit | Guard):
                raise TypeError(
                    f"limits must each be a Limit or a Guard, not {type(item).__name__}"
                )
        if isinstance(label, str):
            label = label.encode(errors="replace")[:_LONGEST_LABEL_BYTES].decode(errors="ignore")
        elif label is not None:
            raise TypeError(f"label must be a str, not {type(label).__name__}")
        self.__dict__.update(limits=limits, label=label)


@dataclass(frozen=True, kw_only=True)
class MiddlewareStatistics:
    """One middleware's totals in this process. Each request is in one of the first five."""

    exempt: int
    granted: int
    denied: int
    unavailable: int
    invalid: int

    refused: int
    would_refuse: int


Choice = Literal["allow", "deny", "local"]
Limits = Check | Limit | Guard | Sequence[Limit | Guard]
Cause = Decision | Exception
Block = AbstractAsyncContextManager[Decision]
_Value = TypeVar("_Value")
_Returned: TypeAlias = _Value | Awaitable[_Value]
_App = TypeVar("_App")
_Client = TypeVar("_Client", bound=SyncClient | AsyncClient)


class _Unsuccessful(Exception):
    """Tells `admit` that the work ended in an error, or without a response."""


class Passage:
    """A request on its way through the application."""

    __slots__ = ("_block", "headers", "status")

    def __init__(self, block: Block | None = None) -> None:
        self._block = block
        self.headers: dict[str, str] = {}
        self.status = 500

    @property
    def is_timing(self) -> bool:
        return self._block is not None

    def headers_missing_from(self, names: Iterable[str]) -> list[tuple[str, str]]:
        present = {name.lower() for name in names}
        return [header for header in self.headers.items() if header[0].lower() not in present]

    async def stop_timing(self, *, failed: bool = False) -> None:
        """Report the latency so far to the guards. Only the first call does anything."""
        block, self._block = self._block, None
        if block is None:
            return
        # A quick 404 or 401 says as little for the backend's health as a quick crash does.
        error = _Unsuccessful() if failed or self.status >= 400 else None
        with suppress(Exception):  # a report never changes the outcome
            await block.__aexit__(type(error) if error else None, error, None)


class Middleware(Generic[_App, _Client]):
    def __init__(
        self,
        app: _App,
        *,
        client: _Client,
        limits: Limits | Callable[[Request], _Returned[Limits | Literal["exempt"]]],
        on_unavailable: Choice | Callable[[Request, NoDecision], _Returned[Choice | Response]],
        timeout: float | None = None,
        rate_headers: bool = False,
        respond: Callable[[Request, Cause, Response], _Returned[Response]] | None = None,
        shadow: bool = False,
        max_local_buckets: int = 16_384,
    ) -> None:
        """Check the settings. The client is not used until the server starts.

        `limits` is fixed, or a function from the request to a list, a `Check` or "exempt".
        `on_unavailable` says what happens without a decision. `timeout`, in seconds, bounds the
        wait for one; the default follows the client's policy. `respond` is given each refusal,
        with its cause, and returns the one to send. With `shadow`, nothing is refused.
        """
        if not callable(app):
            raise TypeError(f"app must be an application, not {type(app).__name__}")
        if not callable(on_unavailable) and on_unavailable not in get_args(Choice):
            raise ValueError("on_unavailable must be 'allow', 'deny', 'local' or a function")
        if respond is not None and not callable(respond):
            raise TypeError(f"respond must be a function, not {type(respond).__name__}")
        self.app = app
        self._client = client
        self._limits = limits if callable(limits) else _as_check(limits)
        if isinstance(self._limits, Check) and not self._limits.limits:
            raise ValueError("limits is empty: give at least one Limit or Guard")
        self._on_unavailable = on_unavailable
        self._timeout = None if timeout is None else require_number("timeout", timeout)
        self._rate_headers = rate_headers
        self._respond = respond
        self._shadow = shadow
        self._stand_in = StandIn(require_int("max_local_buckets", max_local_buckets, 1), _now_ms)
        self._first_request_ms: float | None = None
        self._counts = {field.name: 0 for field in fields(MiddlewareStatistics)}
        self._throttle = Throttle()
        self._lock = threading.Lock()
        self._require_kinds(client, (limits, on_unavailable, respond))

    def statistics(self) -> MiddlewareStatistics:
        """An immutable snapshot of the counters."""
        return MiddlewareStatistics(**self._counts)

    # What a protocol supplies

    def _require_kinds(self, client: object, callbacks: Iterable[object]) -> None:
        """Refuse a client or a callback that is async where it must be sync, or the reverse."""
        raise NotImplementedError

    def _admit(self, check: Check, timeout: float) -> Block:
        raise NotImplementedError

    async def _result(self, returned: _Returned[_Value]) -> _Value:
        """The value of a call to one of the user's callbacks."""
        raise NotImplementedError

    # One request

    async def _decide(self, raw: MutableMapping[str, Any]) -> Passage | Response:
        request = Request(raw)
        if callable(self._limits):
            try:
                chosen: object = await self._result(self._limits(request))
                if chosen == "exempt":
                    self._count("exempt")
                    return Passage()
                check = _as_check(chosen)  # in here, as a generator raises only now
            except (ValueError, OverflowError) as error:  # as from `cost(int(header))`
                return await self._refuse_invalid(request, error)
        else:
            check = self._limits

        block = self._admit(check, self._timeout or self._default_timeout())
        try:
            decision = await _enter(block)
        except NoDecision as error:
            self._count("unavailable")
            return await self._do_without_servers(request, raw, check, error)
        except ValueError as error:  # as for more limits than fit a datagram
            if not callable(self._limits):
                raise  # no request is to blame
            return await self._refuse_invalid(request, error)
        self._count("granted" if decision else "denied")
        return await self._follow(request, raw, decision, block)

    async def _refuse_invalid(self, request: Request, error: Exception) -> Passage | Response:
        self._count("invalid")
        self._log("invalid", f"limits() failed for {request!r}: {quoted(repr(error))}")
        return await self._refuse(request, error, plain_response(400, {}))

    async def _do_without_servers(
        self, request: Request, raw: MutableMapping[str, Any], check: Check, error: NoDecision
    ) -> Passage | Response:
        if isinstance(error, ClientClosed):  # the one cause that the client doesn't log
            self._log("closed", f"on_unavailable decides every request, as {error}")
        choice: object = self._on_unavailable
        if callable(self._on_unavailable):
            choice = await self._result(self._on_unavailable(request, error))
        if choice == "allow":
            return Passage()
        if choice == "local":
            block = self._stand_in.admit(check.limits)
            return await self._follow(request, raw, await _enter(block), block)
        if choice == "deny":
            choice = response_for(error)
        if not isinstance(choice, Response):
            raise TypeError("on_unavailable() must return 'allow', 'deny', 'local' or a Response")
        return await self._refuse(request, error, choice)

    async def _follow(
        self, request: Request, raw: MutableMapping[str, Any], decision: Decision, block: Block
    ) -> Passage | Response:
        raw[DECISION_KEY] = decision
        if not decision:
            response = response_for(decision, rate_headers=self._rate_headers)
            return await self._refuse(request, decision, response)
        passage = Passage(block)
        if self._rate_headers and not self._shadow:
            passage.headers = rate_limit_headers(decision)
        if not decision.guards:
            await passage.stop_timing()  # so that the response needn't be watched
        return passage

    async def _refuse(
        self, request: Request, cause: Cause, response: Response
    ) -> Passage | Response:
        if self._shadow:
            self._count("would_refuse")
            why = quoted(repr(cause) if isinstance(cause, Decision) else type(cause).__name__)
            self._log("shadow", f"shadow mode: {request!r} would get {response.status}: {why}")
            return Passage()
        self._count("refused")
        if self._respond is not None:
            response = await self._result(self._respond(request, cause, response))
            if not isinstance(response, Response):
                raise TypeError(
                    "respond() must return a ratelimitly.web.Response, not "
                    f"{type(response).__module__}.{type(response).__name__}"
                )
        return response

    def _default_timeout(self) -> float:
        """Never less than the horizon, which would cut the policy's replays short."""
        now_ms = _now_ms()
        if self._first_request_ms is None:
            self._first_request_ms = now_ms
        lookup_ms = max(0, self._first_request_ms + _LOOKUP_ALLOWANCE_MS - now_ms)
        return (self._client.policy.calculate_horizon_ms() + _QUEUE_ALLOWANCE_MS + lookup_ms) / 1000

    def _count(self, name: str) -> None:
        with self._lock:
            self._counts[name] += 1

    def _log(self, topic: str, message: str) -> None:
        """Callers choose how often this happens, so only a few of the lines are warnings."""
        with self._lock:
            warning = self._throttle.admit(topic, message, _now_ms())
        logger.log(logging.WARNING if warning else logging.INFO, "%s", warning or message)


async def _enter(block: Block) -> Decision:
    try:
        return await block.__aenter__()
    except Denied as denied:
        return denied.decision


def _as_check(limits: object) -> Check:
    if isinstance(limits, Check):
        return limits
    if isinstance(limits, Limit | Guard):
        return Check(limits)
    if isinstance(limits, Iterable) and not isinstance(limits, str | bytes):
        return Check(*limits)
    raise TypeError(
        "limits must be a list of limits and guards, a Check, or a function that returns one of "
        f"those or 'exempt', not {type(limits).__name__}"
    )


def _now_ms() -> float:
    return monotonic() * 1000
