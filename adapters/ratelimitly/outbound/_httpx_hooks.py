"""What happens around each request of httpx and httpx2, whose classes have the same interface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ratelimitly_core.outbound import NotSent
from ratelimitly_core.steps import Steps

from .._client.runners import run, run_async
from ._httpx_bodies import BaseBody
from ._limiter import current_exchange


@dataclass(frozen=True)
class Hooks:
    """The steps before and after a request, for one library's sync or async classes.

    They act on the current exchange, so outside one they do nothing.
    """

    library: Any
    body: type[BaseBody]
    is_awaited: bool

    def on_request(self, request: Any) -> Any:
        return _run(self._wait_to_send(request), self.is_awaited)

    def on_response(self, response: Any) -> Any:
        return self._hand_over_async(response) if self.is_awaited else self.hand_over(response)

    def _wait_to_send(self, request: Any) -> Steps[None]:
        if (exchange := current_exchange.get()) is None:
            return
        if isinstance(request.stream, self.library.ByteStream):
            request.read()  # so that a function of the request can use `content` after a redirect
        if not isinstance(trace := request.extensions.get("trace"), _Trace):
            request.extensions["trace"] = _Trace(trace, self.is_awaited)
        # The `pool` timeout is the one for waiting before anything is sent.
        timeout = request.extensions.get("timeout", {}).get("pool")
        try:
            yield from exchange.wait_to_send(request, timeout)
        except NotSent as refusal:
            kind = self.library.PoolTimeout if refusal.is_timeout else self.library.ConnectError
            raise kind(str(refusal), request=request) from refusal.cause

    def hand_over(self, response: Any) -> None:
        exchange = current_exchange.get()
        if exchange is not None and (slot := exchange.answered(response)):
            if response.is_closed:  # its body is in memory, so nobody will close it
                slot._end()
            else:
                response.stream = self.body(response.stream, slot)

    async def _hand_over_async(self, response: Any) -> None:
        self.hand_over(response)


class _Trace:
    """The `trace` extension, which tells when a request has its connection, and when it is sent."""

    def __init__(self, users_trace: Callable[..., Any] | None, is_awaited: bool) -> None:
        self._users_trace = users_trace
        self._is_awaited = is_awaited

    def __call__(self, event: str, info: dict[str, Any]) -> Any:
        return _run(self._follow(event, info), self._is_awaited)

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


def _run(steps: Steps[None], is_awaited: bool) -> Any:
    return run_async(steps) if is_awaited else run(steps)
