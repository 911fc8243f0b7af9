"""Rate limits and load shedding for any ASGI application, on asyncio or trio."""

import sys
from functools import cached_property
from typing import Any

from ratelimitly_core.web.request import ROOT_PATH_KEY

from ._client.asynchronous import AsyncClient
from .web._asgi import App, Lifespan, ResponseWatch, refuse
from .web._judge import AsyncJudge
from .web._middleware import Middleware

__all__ = ["RateLimitMiddleware"]

_MOST_WRAPPERS = 64


class RateLimitMiddleware(Middleware[App, AsyncClient, AsyncJudge]):
    """Checks each HTTP request and WebSocket handshake before `app` sees it.

    A trio or anyio client that isn't running when the application has started up is started
    then, and closed after the application has shut down. No other client is ever closed.
    Start it yourself where there are no lifespan events, as in a mounted application. An outage
    doesn't stop the start-up.

    A WebSocket's messages are not checked. Its refusal is 403 if the server lacks ASGI's
    `websocket.http.response` extension. FastAPI's `root_path` is found through wrappers that have
    an `app` attribute; behind any other, give it to the server instead.
    """

    _new_judge = AsyncJudge

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] not in ("http", "websocket"):
            if scope["type"] == "lifespan":
                return await Lifespan(self._judge._client, receive, send).run(self.app, scope)
            return await self.app(scope, receive, send)
        if self._own_root_path:
            scope[ROOT_PATH_KEY] = self._own_root_path
        verdict = await self._judge.decide(scope, self._limits)
        if verdict.refusal is not None:
            return await refuse(verdict.refusal, scope, receive, send)
        return await ResponseWatch(self._judge, send, [verdict]).run(self.app, scope, receive)

    @cached_property
    def _own_root_path(self) -> str:
        """The mount point that FastAPI or Django strips from paths, whatever the server says."""
        fastapi, django = sys.modules.get("fastapi"), sys.modules.get("django.conf")
        app: Any = self.app
        for _ in range(_MOST_WRAPPERS):
            if fastapi and isinstance(app, fastapi.FastAPI):
                return str(app.root_path or "")
            if type(app).__module__.startswith(("fastapi.routing", "starlette.routing")):
                return ""  # the middleware is inside the application, which has set root_path
            app = getattr(app, "app", None)
        if django and django.settings.configured:
            return str(django.settings.FORCE_SCRIPT_NAME or "")
        return ""
