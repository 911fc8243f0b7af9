"""Transports that keep an httpx2 client within its limits."""

from .._extras import needs_extra
from . import _httpx

with needs_extra("httpx2"):
    import httpx2

__all__ = ["AsyncTransport", "Transport"]


class _Body(_httpx.Body, httpx2.SyncByteStream):
    pass


class _AsyncBody(_httpx.AsyncBody, httpx2.AsyncByteStream):
    pass


class Transport(_httpx.SyncTransport, httpx2.BaseTransport):
    """Sends each request through `transport`, once `gate` and `limits` allow it."""

    _library = httpx2
    _body = _Body


class AsyncTransport(_httpx.AsyncTransport, httpx2.AsyncBaseTransport):
    """The same for an `httpx2.AsyncClient`."""

    _library = httpx2
    _body = _AsyncBody
