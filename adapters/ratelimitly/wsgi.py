"""Rate limits and load shedding for any WSGI application, under threads or gevent."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from typing import Any, Self, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratelimitly_core import Decision

from ._client.interfaces import SyncClient
from .web._middleware import Block, Check, Middleware, Passage
from .web._response import Headers, Response, render, status_line

__all__ = ["RateLimitMiddleware"]

_Value = TypeVar("_Value")
_NO_LOOP = "WSGI has no event loop: limits, on_unavailable and respond must be plain functions"


class RateLimitMiddleware(Middleware[WSGIApplication, SyncClient]):
    """Checks each request before `app` sees it. It never closes the client."""

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        outcome = _run(self._decide(environ))
        if isinstance(outcome, Response):
            headers, content = render(outcome, environ["REQUEST_METHOD"])
            start_response(status_line(outcome), headers)
            return [content]
        if outcome.is_timing or outcome.headers:
            start_response = _watched(start_response, outcome)
        try:
            body = self.app(environ, start_response)
        except BaseException:
            _run(outcome.stop_timing(failed=True))
            raise
        if outcome.is_timing and _is_complete(body, environ):
            _run(outcome.stop_timing())
        return _TimedBody(body, outcome) if outcome.is_timing else body

    def _require_kinds(self, client: object, callbacks: Iterable[object]) -> None:
        if not hasattr(client, "__enter__"):
            raise TypeError(
                "client must be a sync client: ratelimitly.blocking.Client() or "
                "ratelimitly.gevent.Client()"
            )
        if any(map(iscoroutinefunction, callbacks)):
            raise TypeError(_NO_LOOP)

    def _admit(self, check: Check, timeout: float) -> Block:
        return _SyncBlock(self._client.admit(*check.limits, label=check.label, timeout=timeout))

    async def _result(self, returned: _Value | Awaitable[_Value]) -> _Value:
        if not isawaitable(returned):
            return returned
        if iscoroutine(returned):
            returned.close()
        raise TypeError(_NO_LOOP)


def _run(coroutine: Coroutine[Any, Any, _Value]) -> _Value:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: _Value = end.value
        return result
    raise AssertionError("a coroutine of the WSGI middleware suspended")


class _SyncBlock:
    def __init__(self, block: AbstractContextManager[Decision]) -> None:
        self._block = block

    async def __aenter__(self) -> Decision:
        return self._block.__enter__()

    async def __aexit__(self, *error: Any) -> None:
        self._block.__exit__(*error)


def _watched(start_response: StartResponse, passage: Passage) -> StartResponse:
    def watched_start(status: str, headers: Headers, exc_info: Any = None) -> Callable[..., object]:
        passage.status = int(status[:3])
        headers = [*headers, *passage.headers_missing_from(name for name, _ in headers)]
        write = start_response(status, headers, exc_info)

        def watched_write(data: bytes) -> object:
            if data:
                _run(passage.stop_timing())
            return write(data)

        return watched_write

    return watched_start


def _is_complete(body: Iterable[bytes], environ: WSGIEnvironment) -> bool:
    """Whether the work is done. Servers treat these bodies specially, so they stay unwrapped."""
    file_wrapper = environ.get("wsgi.file_wrapper")
    return isinstance(body, list | tuple) or (
        isinstance(file_wrapper, type) and isinstance(body, file_wrapper)
    )


class _TimedBody:
    """Stops the timing at the body's first byte, or at its end."""

    def __init__(self, body: Iterable[bytes], passage: Passage) -> None:
        self._body = body
        self._chunks: Iterator[bytes] | None = None
        self._passage = passage

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            chunk = next(self._chunks)
        except BaseException as error:
            _run(self._passage.stop_timing(failed=not isinstance(error, StopIteration)))
            raise
        if chunk and self._passage.is_timing:
            _run(self._passage.stop_timing())
        return chunk

    def close(self) -> None:
        _run(self._passage.stop_timing(failed=True))
        if hasattr(self._body, "close"):
            self._body.close()
