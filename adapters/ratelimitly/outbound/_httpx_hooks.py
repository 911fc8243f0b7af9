"""What happens before and after each request of httpx and httpx2.

The hooks act on the current exchange, so outside one they do nothing.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ratelimitly_core.outbound import NotSent
from ratelimitly_core.steps import Steps

from .._client.runners import run, run_async
from ._httpx_bodies import AsyncBody, Body
from ._limiter import current_exchange

Runner = Callable[[Steps[None]], Any]


def library_of(value: object) -> Any:
    """The module, httpx or httpx2, that an object's class or one of its bases comes from."""
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((sys.modules[name] for name in packages if name in ("httpx", "httpx2")), None)


def on_request(request: Any) -> None:
    run(_wait_to_send(request, run))


async def on_request_async(request: Any) -> None:
    await run_async(_wait_to_send(request, run_async))


def on_response(response: Any) -> None:
    _hand_over(response, Body)


async def on_response_async(response: Any) -> None:
    _hand_over(response, AsyncBody)


def _wait_to_send(request: Any, runner: Runner) -> Steps[None]:
    if (exchange := current_exchange.get()) is None:
        return
    library = library_of(request)
    if isinstance(request.stream, library.ByteStream):
        request.read()  # so that a function of the request can use `content` after a redirect
    if not isinstance(trace := request.extensions.get("trace"), _Trace):
        request.extensions["trace"] = _Trace(trace, runner)
    # The `pool` timeout is the one for waiting before anything is sent.
    timeout = request.extensions.get("timeout", {}).get("pool")
    try:
        yield from exchange.wait_to_send(request, timeout)
    except NotSent as refusal:
        kind = library.PoolTimeout if refusal.is_timeout else library.ConnectError
        raise kind(str(refusal), request=request) from refusal.cause


def _hand_over(response: Any, body: type) -> None:
    exchange = current_exchange.get()
    if exchange is not None and (slot := exchange.answered(response)):
        if response.is_closed:  # its body is in memory, so nobody will close it
            slot._end()
        else:
            response.stream = _body_class(body, library_of(response))(response.stream, slot)


@cache
def _body_class(body: type, library: Any) -> type:
    """Each library insists on its own base class for a response's stream."""
    stream = library.AsyncByteStream if body is AsyncBody else library.SyncByteStream
    return type(body.__name__, (body, stream), {})


class _Trace:
    """The `trace` extension, which tells when a request has its connection, and when it is sent."""

    def __init__(self, users_trace: Callable[..., Any] | None, runner: Runner) -> None:
        self._users_trace = users_trace
        self._runner = runner

    def __call__(self, event: str, info: dict[str, Any]) -> Any:
        return self._runner(self._follow(event, info))

    def _follow(self, event: str, info: dict[str, Any]) -> Steps[None]:
        exchange = current_exchange.get()
        if exchange is not None and exchange.pending is not None:
            # Not the headers' event: HTTP/2 has chosen a stream's id there, and must not wait.
            if event.endswith(".send_request_body.started"):
                if info["request"].method != b"CONNECT":  # which opens a proxy's tunnel
                    yield from exchange.pending.sent()
            elif ".connect_" in event:
                yield from exchange.pending.connected()
        if self._users_trace is not None:
            yield partial(self._users_trace, event, info)
