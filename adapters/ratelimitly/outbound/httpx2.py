"""Keeping an httpx2 client within its limits."""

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

with needs_extra("httpx2"):
    import httpx2

__all__ = ["AsyncTransport", "Transport", "attach"]

_Http = TypeVar("_Http", bound=httpx2.Client | httpx2.AsyncClient)


class _Body(Body, httpx2.SyncByteStream):
    pass


class _AsyncBody(AsyncBody, httpx2.AsyncByteStream):
    pass


_HOOKS = Hooks(httpx2, _Body, is_awaited=False)
_ASYNC_HOOKS = Hooks(httpx2, _AsyncBody, is_awaited=True)


def attach(
    http: _Http,
    *,
    client: SyncClient | AsyncClient,
    limits: Limits | Callable[[httpx2.Request], Limits],
    on_no_decision: OnNoDecision,
    gate: Gate | AsyncGate | None = None,
    max_retry_after: float = 60,
) -> _Http:
    """Make each request of `http` wait for a grant, and return `http`.

    This is `ratelimitly.outbound.httpx.attach` for an `httpx2.Client` or `httpx2.AsyncClient`,
    which the OpenAI and Anthropic SDKs use. It has the same arguments, and raises httpx2's errors.
    """
    _httpx.attach(http, _HOOKS, _ASYNC_HOOKS, client, limits, on_no_decision, gate, max_retry_after)
    return http


class Transport(_httpx.SyncTransport, httpx2.BaseTransport):
    """`ratelimitly.outbound.httpx.Transport` for an `httpx2.Client`."""

    _hooks = _HOOKS


class AsyncTransport(_httpx.AsyncTransport, httpx2.AsyncBaseTransport):
    """`Transport` for an `httpx2.AsyncClient`, with an async client and an `AsyncGate`."""

    _hooks = _ASYNC_HOOKS
