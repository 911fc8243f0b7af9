"""Keeping a client of httpx2, which the OpenAI and Anthropic SDKs use, within its limits."""

from .._extras import needs_extra
from . import _httpx
from ._httpx import attach

with needs_extra("httpx2"):
    import httpx2

__all__ = ["AsyncTransport", "Transport", "attach"]


class Transport(_httpx.SyncTransport, httpx2.BaseTransport):
    """`ratelimitly.outbound.httpx.Transport` for an `httpx2.Client`."""

    _library = httpx2


class AsyncTransport(_httpx.AsyncTransport, httpx2.AsyncBaseTransport):
    """`Transport` for an `httpx2.AsyncClient`, with an async client and an `AsyncGate`."""

    _library = httpx2
