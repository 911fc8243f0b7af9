"""The two ways into httpx and httpx2, whose classes have one interface: hooks, and a transport."""

from collections.abc import Callable
from functools import partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Self, TypeVar
from urllib.request import getproxies

from ratelimitly_core.no_decision import OnNoDecision

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient
from .._gate.gates import AsyncGate, Gate
from ._httpx_hooks import library_of, on_request, on_request_async, on_response, on_response_async
from ._limiter import ATTACHED_TWICE, HttpExchange, Limits, RequestLimiter

_Http = TypeVar("_Http")


def attach(
    http: _Http,
    *,
    client: SyncClient | AsyncClient,
    limits: Limits | Callable[[Any], Limits],
    on_no_decision: OnNoDecision,
    gate: Gate | AsyncGate | None = None,
    max_retry_after: float = 60,
) -> _Http:
    """Make each request of `http` wait for a grant, and return `http`.

    It keeps its proxies, TLS settings, transports and hooks. Each redirect, and each step of an
    authentication, waits for a grant of its own.

    The request's `pool` timeout, which is 5 seconds by default, bounds the wait. When that is up
    or the gate's line is full, the request raises `PoolTimeout`. Without a decision, `"fail"`
    raises `ConnectError`. Their `__cause__` is the `Denied`, `HeldBack` or `NoDecision`.

    Args:
        http: A `Client` or `AsyncClient` of httpx or httpx2, such as an SDK's subclass of one.
        client: A RateLimitly client, which is async if `http` is. You close it yourself.
        limits: Limits and guards, or a function of the request that returns them. An empty list
            or `None` sets no limit.
        on_no_decision: What a request does if the store doesn't answer. `"fail"` raises, `"send"`
            sends it anyway, and `"wait"` asks again, which may charge it twice. With a closed
            client it always fails.
        gate: A `Gate`, or an `AsyncGate` if `http` is async. A request holds a slot until its
            response has been read or closed, or is known to be a failure.
        max_retry_after: The longest that a response's `Retry-After` holds requests, in seconds.

    Raises:
        ValueError: `http` has been attached already.
    """
    library = library_of(http)
    if library is None or not isinstance(http, library.Client | library.AsyncClient):
        raise TypeError(
            f"http must be a Client or AsyncClient of httpx or httpx2, not {_type_of(http)}: "
            "for an SDK, attach a new one and pass it as http_client"
        )
    if getattr(http.send, "func", None) in (_send, _send_async):
        raise ValueError(ATTACHED_TWICE)
    is_awaited = isinstance(http, library.AsyncClient)
    limiter = RequestLimiter(
        client, limits, on_no_decision, gate, max_retry_after, is_awaited=is_awaited
    )
    # The event hooks see each redirect and each step of an authentication. But no hook is called
    # for a request that fails or is cancelled, and its slot must come free. So `send` is wrapped.
    http.send = partial(_send_async if is_awaited else _send, http, limiter, http.send)
    return http


def _send(http: Any, limiter: RequestLimiter, send: Any, /, *args: Any, **kwargs: Any) -> Any:
    _place_hooks(http, on_request, on_response)
    with HttpExchange(limiter):
        return send(*args, **kwargs)


async def _send_async(
    http: Any, limiter: RequestLimiter, send: Any, /, *args: Any, **kwargs: Any
) -> Any:
    _place_hooks(http, on_request_async, on_response_async)
    with HttpExchange(limiter):
        return await send(*args, **kwargs)


def _place_hooks(http: Any, before: object, after: object) -> None:
    """Ours go nearest the wire, whatever the user has done to the lists since."""
    hooks = http.event_hooks
    if hooks["request"][-1:] != [before] or hooks["response"][:1] != [after]:
        http.event_hooks = {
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
    """Each public module mixes a subclass with its library's own base class."""

    _library: Any

    def __init__(
        self,
        *,
        client: SyncClient | AsyncClient,
        limits: Limits | Callable[[Any], Limits],
        on_no_decision: OnNoDecision,
        gate: Gate | AsyncGate | None = None,
        transport: Any = None,
        max_retry_after: float = 60,
    ) -> None:
        library, is_awaited = self._library, isinstance(self, AsyncTransport)
        self._limiter = RequestLimiter(
            client, limits, on_no_decision, gate, max_retry_after, is_awaited=is_awaited
        )
        kind, direct, client_class = (
            (library.AsyncBaseTransport, library.AsyncHTTPTransport, library.AsyncClient)
            if is_awaited
            else (library.BaseTransport, library.HTTPTransport, library.Client)
        )
        if transport is None:
            transport = _ThroughProxies(library, client_class) if getproxies() else direct()
        elif not isinstance(transport, kind):
            raise TypeError(
                f"transport must be an {library.__name__}.{kind.__name__}, "
                f"not {_type_of(transport)}"
            )
        self._transport = transport

    def _exchange_for(self, request: Any) -> HttpExchange:
        # The other library's client would send the request, and then fail a bare assertion.
        if (theirs := library_of(request)) not in (self._library, None):
            raise TypeError(
                f"the transport is for {self._library.__name__}, but the Request comes from "
                f"{theirs.__name__}: import it from ratelimitly.outbound.{theirs.__name__}"
            )
        return HttpExchange(self._limiter)


class SyncTransport(_Transport):
    def handle_request(self, request: Any) -> Any:
        with self._exchange_for(request):
            on_request(request)
            response = self._transport.handle_request(request)
            try:
                on_response(response)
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
    async def handle_async_request(self, request: Any) -> Any:
        with self._exchange_for(request):
            await on_request_async(request)
            response = await self._transport.handle_async_request(request)
            try:
                await on_response_async(response)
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


def _type_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
