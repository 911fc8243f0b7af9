"""Keeping an httpx client within its limits."""

from .._extras import needs_extra
from . import _httpx
from ._httpx import attach

with needs_extra("httpx"):
    import httpx

__all__ = ["AsyncTransport", "Transport", "attach"]


class Transport(_httpx.SyncTransport, httpx.BaseTransport):
    """`attach` as a transport, to put inside one that retries or caches.

    A client skips its `transport` for requests that its `proxy` or `mounts` match, and doesn't pass
    on `verify`, `http2` or its pool's limits. Set those on the inner transport.

    Args:
        transport: What sends each request. The default obeys the environment's proxy settings.
            The other arguments are those of `attach`.
    """

    _library = httpx


class AsyncTransport(_httpx.AsyncTransport, httpx.AsyncBaseTransport):
    """`Transport` for an `httpx.AsyncClient`, with an async client and an `AsyncGate`."""

    _library = httpx
