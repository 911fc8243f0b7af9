"""The ASGI messages that the middleware and the FastAPI integration both handle."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import AsyncExitStack, suppress
from typing import Any

from ratelimitly_core import NoDecision
from ratelimitly_core.web.response import Response, render
from ratelimitly_core.web.verdict import Verdict, headers_of

from .._client.runners import run_async
from ._judge import AsyncJudge
from ._log import logger

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
# Loose, because each framework has its own types for scopes and messages.
App = Callable[[Any, Any, Any], Awaitable[None]]

_WEBSOCKET_RESPONSE = "websocket.http.response"
_STARTS = {"http.response.start", f"{_WEBSOCKET_RESPONSE}.start", "websocket.accept"}
_BODIES = {"http.response.body", f"{_WEBSOCKET_RESPONSE}.body"}
_OTHER_ANSWERS = {
    "http.response.pathsend",
    "http.response.zerocopysend",
    "websocket.accept",
    "websocket.close",
}


class ResponseWatch:
    """Adds the verdicts' headers to a response, and finishes them as it goes out."""

    __slots__ = ("_plain_send", "_status", "judge", "verdicts")

    def __init__(self, judge: AsyncJudge, send: _Send, verdicts: list[Verdict]) -> None:
        self.judge = judge
        self.verdicts = verdicts
        self._plain_send = send
        self._status: int | None = None

    async def run(self, app: App, scope: _Message, receive: _Receive) -> None:
        try:
            await app(scope, receive, self.send)
            for verdict in self.verdicts:
                if verdict._own and verdict._own.to_reset:  # after the response had begun
                    await run_async(self.judge._judging.finish([verdict], self._status))
        finally:
            for verdict in self.verdicts:
                if verdict._needs_response:
                    verdict._stop_timing(None)

    async def send(self, message: _Message) -> None:
        for verdict in self.verdicts:
            if verdict._needs_response or (verdict._own and verdict._own.to_reset):
                message = await self._follow(message)
                break
        await self._plain_send(message)

    async def _follow(self, message: _Message) -> _Message:
        kind = message["type"]
        if kind in _STARTS or (kind == "websocket.close" and self._status is None):
            self._status = message.get("status", 101 if kind in _STARTS else 403)
            await run_async(self.judge._judging.finish(self.verdicts, self._status))
        if kind in _STARTS:
            headers = list(message.get("headers") or ())
            added = headers_of(self.verdicts, (name.decode("latin-1") for name, _ in headers))
            message = {**message, "headers": headers + _encode(added.items())}
        # Not at the start, which a streaming response sends before it has done any work.
        if kind in _OTHER_ANSWERS or (
            kind in _BODIES and (message.get("body") or not message.get("more_body"))
        ):
            for verdict in self.verdicts:
                verdict._stop_timing(self._status)
        return message


async def refuse(response: Response, scope: _Message, receive: _Receive, send: _Send) -> None:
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


def _encode(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


class Lifespan:
    """Passes the lifespan messages on, and readies the client before the server hears "started"."""

    def __init__(self, client: Any, receive: _Receive, send: _Send) -> None:
        self._client = client
        self._server_receive = receive
        self._server_send = send
        self._app_listens = False
        self._started_here = AsyncExitStack()

    async def run(self, app: App, scope: _Message) -> None:
        if self._client is None:  # a limiter that is switched off needs none
            await app(scope, self._server_receive, self._server_send)
            return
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
