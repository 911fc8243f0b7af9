"""What only WSGI has: its kinds of body, and no event loop."""

import io
import time
from wsgiref.util import FileWrapper

import pytest

from ratelimitly import Guard, Limit
from ratelimitly.wsgi import RateLimitMiddleware

from .helpers import Wsgi, environ_for

GUARD = Guard("database", threshold_ms=60_000)


@pytest.fixture
def web(cluster):
    return Wsgi(cluster)


def call(web, make_body, limits=(GUARD,), write=None):
    def app(environ, start_response):
        return make_body(start_response("200 OK", []))

    middleware = RateLimitMiddleware(
        app, client=web.new_client(), limits=limits, on_unavailable="deny"
    )
    return middleware({**environ_for(), "wsgi.file_wrapper": FileWrapper}, lambda *_: write)


@pytest.mark.parametrize("body", [[b"a"], FileWrapper(io.BytesIO(b"a"))], ids=type)
def test_lists_and_files_reach_the_server_as_they_are(web, body):
    assert call(web, lambda _: body) is body
    assert web.samples() == 1


def test_without_guards_no_body_is_wrapped(web):
    body = iter([b"a"])
    assert call(web, lambda _: body, [Limit("one", "1/hour")]) is body


def test_a_body_that_is_never_read_is_closed_and_not_reported(web):
    body = io.BytesIO(b"a")
    call(web, lambda _: body).close()
    assert body.closed
    assert web.samples() == 0


def test_the_write_callable_is_timed_too(web):
    written = []
    call(web, lambda write: write(b"a") or iter(()), write=written.append)
    assert (written, web.samples()) == ([b"a"], 1)


def test_an_application_that_raises_before_returning_is_reported_if_slow(web):
    with pytest.raises(ZeroDivisionError):
        call(web, lambda _: time.sleep(0.02) or 1 / 0, [Guard("quick", 10), GUARD])
    assert web.samples() == 1


def test_async_callbacks_are_refused(web):
    async def limits(request):
        return [GUARD]

    with pytest.raises(TypeError, match="no event loop"):
        web.wrap(limits)
    web.wrap(lambda request: limits(request))
    with pytest.raises(TypeError, match="no event loop"):
        web.ask()
