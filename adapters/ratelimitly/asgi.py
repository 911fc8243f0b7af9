"""Rate limits and load shedding for any ASGI application, on asyncio or trio."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import AsyncExitStack, suppress
from inspect import isawaitable
from typing import Any, TypeVar

from ratelimitly_core import NoDecision

from ._client.interfaces import AsyncClient
from .web._middleware import Block, Check, Middleware, Passage, logger
from .web._response import Headers, Response, render

__all__ = ["RateLimitMiddleware"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
# Loose, because each framework has its own types for scopes and messages.
_App = Callable[[Any, Any, Any], Awaitable[None]]
_Value = TypeVar("_Value")

_WEBSOCKET_RESPONSE = "websocket.http.response"
_STARTS = {"http.response.start", f"{_WEBSOCKET_RESPONSE}.start", "websocket.accept"}
_BODIES = {"http.response.body", f"{_WEBSOCKET_RESPONSE}.body"}
_OTHER_ANSWERS = {
    "http.response.pathsend",
    "http.response.zerocopysend",
    "websocket.accept",
    "websocket.close",
}


class RateLimitMiddleware(Middleware[_App, AsyncClient]):
    """Checks each HTTP request and WebSocket handshake before `app` sees it.

    A trio or anyio client that isn't running when the application has started up is started
    then, and closed after the application has shut down. No other client is ever closed.
    """

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await _Lifespan(self._client, receive, send).run(self.app, scope)
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        outcome = await self._decide(scope)
        if isinstance(outcome, Response):
            return await _refuse(outcome, scope, receive, send)
        if outcome.is_timing or outcome.headers:
            send = _watched(send, outcome)
        try:
            return await self.app(scope, receive, send)
        finally:
            await outcome.stop_timing(failed=True)

    def _require_kinds(self, client: object, callbacks: Iterable[object]) -> None:
        if not hasattr(client, "__aenter__"):
            raise TypeError(
                "client must be an async client, such as ratelimitly.asyncio.Client(): a sync "
                "one would block the event loop"
            )

    def _admit(self, check: Check, timeout: float) -> Block:
        return self._client.admit(*check.limits, label=check.label, timeout=timeout)

    async def _result(self, returned: _Value | Awaitable[_Value]) -> _Value:
        return await returned if isawaitable(returned) else returned


def _watched(send: _Send, passage: Passage) -> _Send:
    async def watched_send(message: _Message) -> None:
        kind = message["type"]
        if kind in _STARTS:
            passage.status = message.get("status", 101)
            if passage.headers:
                own = list(message.get("headers") or ())
                added = passage.headers_missing_from(name.decode("latin-1") for name, _ in own)
                message = {**message, "headers": own + _encode(added)}
        # Not at the start, which a streaming response sends before it has done any work.
        if kind in _OTHER_ANSWERS or (
            kind in _BODIES and (message.get("body") or not message.get("more_body"))
        ):
            await passage.stop_timing()
        await send(message)

    return watched_send


async def _refuse(response: Response, scope: _Message, receive: _Receive, send: _Send) -> None:
    prefix = "http.response"
    if scope["type"] == "websocket":
        if (await receive())["type"] != "websocket.connect":
            return
        if _WEBSOCKET_RESPONSE not in (scope.get("extensions") or ()):
            await send({"type": "websocket.close", "code": 1013})  # the server answers 403
            return
        prefix = _WEBSOCKET_RESPONSE
    headers, body = render(response, scope.get("method", "GET"))
    await send({"type": f"{prefix}.start", "status": response.status, "headers": _encode(headers)})
    await send({"type": f"{prefix}.body", "body": body})


def _encode(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


class _Lifespan:
    """Passes the lifespan messages on, and readies the client before the server hears "started"."""

    def __init__(self, client: AsyncClient, receive: _Receive, send: _Send) -> None:
        self._client = client
        self._server_receive = receive
        self._server_send = send
        self._app_listens = False
        self._started_here = AsyncExitStack()

    async def run(self, app: _App, scope: _Message) -> None:
        async with self._started_here:
            try:
                await app(scope, self._receive, self._send)
            except Exception as error:
                if self._app_listens:
                    raise
                # This is how ASGI has an application, such as Django, decline the protocol.
                logger.info("the application has no lifespan support: %r", error)
            if not self._app_listens:
                for _ in ("startup", "shutdown"):
                    event = await self._receive()
                    await self._send({"type": f"{event['type']}.complete"})

    async def _receive(self) -> _Message:
        self._app_listens = True
        return await self._server_receive()

    async def _send(self, message: _Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            await self._ready_client()
        elif message["type"].startswith("lifespan.shutdown."):
            await self._started_here.aclose()
        await self._server_send(message)

    async def _ready_client(self) -> None:
        with suppress(NoDecision):  # an outage is for on_unavailable, and must not stop the start
            try:
                await self._client.warm_up()
            except RuntimeError:  # a trio or anyio client that nobody has started
                await self._started_here.enter_async_context(self._client)
                await self._client.warm_up()
