"""Transports that keep an httpx client within its limits."""

from .._extras import needs_extra
from . import _httpx

with needs_extra("httpx"):
    import httpx

__all__ = ["AsyncTransport", "Transport"]


class _Body(_httpx.Body, httpx.SyncByteStream):
    pass


class _AsyncBody(_httpx.AsyncBody, httpx.AsyncByteStream):
    pass


class Transport(_httpx.SyncTransport, httpx.BaseTransport):
    """Sends each request through `transport`, once `gate` and `limits` allow it."""

    _library = httpx
    _body = _Body


class AsyncTransport(_httpx.AsyncTransport, httpx.AsyncBaseTransport):
    """The same for an `httpx.AsyncClient`."""

    _library = httpx
    _body = _AsyncBody
