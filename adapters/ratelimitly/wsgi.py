"""Rate limits and load shedding for any WSGI application, under threads or gevent."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratelimitly_core.web.response import Headers, render, status_line
from ratelimitly_core.web.verdict import Verdict

from ._client.runners import run
from ._client.sync import SyncClient
from .web._judge import Judge
from .web._middleware import Middleware

__all__ = ["RateLimitMiddleware"]


class RateLimitMiddleware(Middleware[WSGIApplication, SyncClient, Judge]):
    """Checks each request before `app` sees it. It never closes the client.

    WSGI has no start-up event, so the first request finds the store, unless the worker has called
    `client.warm_up()`.
    """

    _new_judge = Judge

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        verdict = self._judge.decide(environ, self._limits)
        if verdict.refusal is not None:
            headers, content = render(verdict.refusal, environ["REQUEST_METHOD"])
            start_response(status_line(verdict.refusal), headers)
            return [content]
        if not verdict._needs_response:
            return self.app(environ, start_response)
        watch = _Watch(self._judge, verdict, start_response)
        try:
            body = self.app(environ, watch.start_response)
        except BaseException:
            watch.stop_timing(failed=True)
            raise
        if verdict.is_timing and _is_complete(body, environ):
            watch.stop_timing()
        return _TimedBody(body, watch) if verdict.is_timing else body


class _Watch:
    """Adds a verdict's headers to the response, and keeps its status for the guards."""

    def __init__(self, judge: Judge, verdict: Verdict, start_response: StartResponse) -> None:
        self._judge = judge
        self._verdict = verdict
        self._start_response = start_response
        self._status: int | None = None

    def start_response(
        self, status: str, headers: Headers, exc_info: Any = None
    ) -> Callable[..., object]:
        self._status = int(status[:3])
        run(self._judge._judging.finish([self._verdict], self._status))
        headers = [*headers, *self._verdict.headers(name for name, _ in headers).items()]
        write = self._start_response(status, headers, exc_info)

        def watched_write(data: bytes) -> object:
            if data:
                self.stop_timing()
            return write(data)

        return watched_write

    def stop_timing(self, *, failed: bool = False) -> None:
        self._verdict._stop_timing(None if failed else self._status)


def _is_complete(body: Iterable[bytes], environ: WSGIEnvironment) -> bool:
    """Whether the work is done. Servers treat these bodies specially, so they stay unwrapped."""
    file_wrapper = environ.get("wsgi.file_wrapper")
    return isinstance(body, list | tuple) or (
        isinstance(file_wrapper, type) and isinstance(body, file_wrapper)
    )


class _TimedBody:
    """Stops the timing at the body's first byte, or at its end."""

    def __init__(self, body: Iterable[bytes], watch: _Watch) -> None:
        self._body = body
        self._chunks: Iterator[bytes] | None = None
        self._watch = watch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            if self._chunks is None:
                self._chunks = iter(self._body)
            chunk = next(self._chunks)
        except BaseException as error:
            self._watch.stop_timing(failed=not isinstance(error, StopIteration))
            raise
        if chunk:
            self._watch.stop_timing()
        return chunk

    def close(self) -> None:
        self._watch.stop_timing(failed=True)
        if hasattr(self._body, "close"):
            self._body.close()
