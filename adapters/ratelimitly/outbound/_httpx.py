"""The two ways into httpx and httpx2: a client's hooks, and a transport.

Each public module mixes these transports with its library's base classes, and gives them its hooks.
"""

from collections.abc import Callable
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Self
from urllib.request import getproxies

from ratelimitly_core.no_decision import OnNoDecision

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient
from .._gate.gates import AsyncGate, Gate
from ._httpx_hooks import Hooks
from ._limiter import ATTACHED_TWICE, HttpExchange, Limits, RequestLimiter


def attach(http: Any, sync_hooks: Hooks, async_hooks: Hooks, *settings: Any) -> None:
    library = sync_hooks.library
    _refuse_other_library(library, http, "attach")
    if not isinstance(http, library.Client | library.AsyncClient):
        raise TypeError(
            f"http must be an {library.__name__}.Client or AsyncClient, not {_type_of(http)}: "
            "for an SDK, attach a new one and pass it as http_client"
        )
    if isinstance(http.send, _LimitedSend):
        raise ValueError(ATTACHED_TWICE)
    hooks = async_hooks if isinstance(http, library.AsyncClient) else sync_hooks
    limiter = RequestLimiter(*settings, is_awaited=hooks.is_awaited)
    http.send = _LimitedSend(http, hooks, limiter)


class _LimitedSend:
    """A client's `send`, in an exchange.

    The event hooks see each redirect and each step of an authentication. But no hook is called for
    a request that fails or is cancelled, and its slot must come free.
    """

    def __init__(self, http: Any, hooks: Hooks, limiter: RequestLimiter) -> None:
        self._http = http
        self._send = http.send
        self._hooks = hooks
        self._limiter = limiter

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._place_hooks()
        if self._hooks.is_awaited:
            return self._send_async(*arguments, **options)
        with HttpExchange(self._limiter):
            return self._send(*arguments, **options)

    async def _send_async(self, *arguments: Any, **options: Any) -> Any:
        with HttpExchange(self._limiter):
            return await self._send(*arguments, **options)

    def _place_hooks(self) -> None:
        """Ours go nearest the wire, whatever the user has done to the lists since."""
        hooks, before, after = (
            self._http.event_hooks,
            self._hooks.on_request,
            self._hooks.on_response,
        )
        if hooks["request"][-1:] != [before] or hooks["response"][:1] != [after]:
            self._http.event_hooks = {
                "request": [*(hook for hook in hooks["request"] if hook != before), before],
                "response": [after, *(hook for hook in hooks["response"] if hook != after)],
            }


class _ThroughProxies:
    """A transport that obeys `HTTP_PROXY` and its kin. httpx reads them only in its clients."""

    def __init__(self, library: Any, client_class: Any) -> None:
        self._http = client_class(cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])))
        self._no_auth = library.Auth()

    def handle_request(self, request: Any) -> Any:
        return self._http.send(request, stream=True, auth=self._no_auth)

    handle_async_request = handle_request

    def __getattr__(self, name: str) -> Any:
        """A client opens and closes by the same methods as a transport."""
        return getattr(self._http, name)


class _Transport:
    _hooks: Hooks

    def _inner(self, transport: Any, kind: type, direct: type, client_class: type) -> Any:
        library = self._hooks.library
        if transport is None:
            return _ThroughProxies(library, client_class) if getproxies() else direct()
        if not isinstance(transport, kind):
            raise TypeError(
                f"transport must be an {library.__name__}.{kind.__name__}, "
                f"not {_type_of(transport)}"
            )
        return transport


class SyncTransport(_Transport):
    def __init__(
        self,
        *,
        client: SyncClient,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: Gate | None = None,
        transport: Any = None,
        max_retry_after: float = 60,
    ) -> None:
        self._limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=False
        )
        library = self._hooks.library
        self._transport = self._inner(
            transport, library.BaseTransport, library.HTTPTransport, library.Client
        )

    def handle_request(self, request: Any) -> Any:
        _refuse_other_library(self._hooks.library, request, "the transport")
        with HttpExchange(self._limiter):
            self._hooks.on_request(request)
            response = self._transport.handle_request(request)
            try:
                self._hooks.hand_over(response)
            except BaseException:
                response.close()
                raise
            return response

    def close(self) -> None:
        """Close the inner transport. The RateLimitly client stays open."""
        self._transport.close()

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._transport.__exit__(*error)


class AsyncTransport(_Transport):
    def __init__(
        self,
        *,
        client: AsyncClient,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: AsyncGate | None = None,
        transport: Any = None,
        max_retry_after: float = 60,
    ) -> None:
        self._limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=True
        )
        library = self._hooks.library
        self._transport = self._inner(
            transport, library.AsyncBaseTransport, library.AsyncHTTPTransport, library.AsyncClient
        )

    async def handle_async_request(self, request: Any) -> Any:
        _refuse_other_library(self._hooks.library, request, "the transport")
        with HttpExchange(self._limiter):
            await self._hooks.on_request(request)
            response = await self._transport.handle_async_request(request)
            try:
                self._hooks.hand_over(response)
            except BaseException:
                await response.aclose()
                raise
            return response

    async def aclose(self) -> None:
        """Close the inner transport. The RateLimitly client stays open."""
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._transport.__aexit__(*error)


def _refuse_other_library(library: Any, value: object, what: str) -> None:
    """The other library's client would send the request, and then fail a bare assertion."""
    if isinstance(value, library.Request | library.Client | library.AsyncClient):
        return
    for kind in type(value).__mro__:
        if (theirs := kind.__module__.partition(".")[0]) in {"httpx", "httpx2"} - {
            library.__name__
        }:
            raise TypeError(
                f"{what} is for {library.__name__}, but the {kind.__name__} comes from {theirs}: "
                f"import {what} from ratelimitly.outbound.{theirs}"
            )


def _type_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
