"""Keeping an httpx client within its limits."""

from collections.abc import Callable
from typing import TypeVar

from ratelimitly_core.no_decision import OnNoDecision

from .._client.asynchronous import AsyncClient
from .._client.sync import SyncClient
from .._extras import needs_extra
from .._gate.gates import AsyncGate, Gate
from . import _httpx
from ._httpx_bodies import AsyncBody, Body
from ._httpx_hooks import Hooks
from ._limiter import Limits

with needs_extra("httpx"):
    import httpx

__all__ = ["AsyncTransport", "Transport", "attach"]

_Http = TypeVar("_Http", bound=httpx.Client | httpx.AsyncClient)


class _Body(Body, httpx.SyncByteStream):
    pass


class _AsyncBody(AsyncBody, httpx.AsyncByteStream):
    pass


_HOOKS = Hooks(httpx, _Body, is_awaited=False)
_ASYNC_HOOKS = Hooks(httpx, _AsyncBody, is_awaited=True)


def attach(
    http: _Http,
    *,
    client: SyncClient | AsyncClient,
    limits: Limits | Callable[[httpx.Request], Limits],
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
        http: An `httpx.Client` or `httpx.AsyncClient`, such as an SDK's subclass of one.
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
    _httpx.attach(http, _HOOKS, _ASYNC_HOOKS, client, limits, on_no_decision, gate, max_retry_after)
    return http


class Transport(_httpx.SyncTransport, httpx.BaseTransport):
    """`attach` as a transport, to put inside one that retries or caches.

    A client skips its `transport` for requests that its `proxy` or `mounts` match, and doesn't pass
    on `verify`, `http2` or its pool's limits. Set those on the inner transport.

    Args:
        transport: What sends each request. The default obeys the environment's proxy settings.
            The other arguments are those of `attach`.
    """

    _hooks = _HOOKS


class AsyncTransport(_httpx.AsyncTransport, httpx.AsyncBaseTransport):
    """`Transport` for an `httpx.AsyncClient`, with an async client and an `AsyncGate`."""

    _hooks = _ASYNC_HOOKS
