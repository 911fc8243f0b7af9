"""One web application, called in its own process as a server would call it. See contender.py.

Its name is FRAMEWORK or FRAMEWORK+LIMITER. Each limiter holds one route to a rate by address.
With LISTENER in the environment, uvicorn serves it on that socket instead.
"""

import asyncio
import io
import os
import socket

from ratelimitly import AsyncRateLimitlyClient, Limit, RateLimitlyClient
from tests.benchmarks import contender

ADDRESSES = [f"10.0.{number >> 8}.{number & 255}" for number in range(contender.BUCKETS)]
RATE = f"{contender.RATE}/second"
REDIS = f"redis://127.0.0.1:{os.environ.get('REDIS_PORT')}"
HAS_HEADERS = os.environ.get("WITH") == "headers"
VIEW_AWAITS = os.environ.get("WITH") == "awaiting"
framework, _, limiter_name = contender.name.partition("+")
urlpatterns = []


def settings_for(client_class):
    if os.environ["STORE"] == "redis":
        client = client_class(f"{REDIS}?socket_timeout=30")
    else:
        client = client_class(contender.key, **contender.options)
    headers = "x-ratelimit" if HAS_HEADERS else ()  # the three that Flask-Limiter sends
    return {"client": client, "on_unavailable": "deny", "reset_headers": headers}


def with_middleware(app, module, client_class):
    from ratelimitly.web import by_address

    limit, address = Limit("api", RATE), by_address()
    return module.RateLimitMiddleware(
        app, limits=lambda request: [limit.per(address(request))], **settings_for(client_class)
    )


def with_slowapi(app, view):
    """Its decorator, which is cheaper than its middleware."""
    import slowapi.util

    limiter = slowapi.Limiter(key_func=slowapi.util.get_remote_address, storage_uri=REDIS)
    app.state.limiter = limiter
    return limiter.limit(RATE)(view)


def make_starlette():
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse

    async def view(request):
        return PlainTextResponse("ok")

    app = Starlette()
    app.add_route("/", with_slowapi(app, view) if limiter_name == "slowapi" else view)
    return app


def make_fastapi():
    from fastapi import Depends, FastAPI, Request

    async def nothing(request: Request):
        pass

    async def view(request: Request):
        if VIEW_AWAITS:
            await asyncio.sleep(0)
        return "ok"

    app, dependencies = FastAPI(), []
    if limiter_name == "integration":
        from ratelimitly.web.fastapi import Limiter

        dependencies = [Limiter(app, **settings_for(AsyncRateLimitlyClient)).limit(RATE)]
    elif limiter_name == "empty_dependency":
        dependencies = [Depends(nothing)]
    elif limiter_name == "bare_check":
        client, limit = settings_for(AsyncRateLimitlyClient)["client"], Limit("api", RATE)

        async def view(request: Request):
            return "ok" if await client.check(limit.per(request.client.host)) else 1 / 0

    limited = with_slowapi(app, view) if limiter_name == "slowapi" else view
    app.get("/", dependencies=dependencies)(limited)
    return app


def make_flask():
    import flask

    def view():
        return "ok"

    app = flask.Flask(__name__)
    if limiter_name == "integration":
        from ratelimitly.web.flask import Limiter

        view = Limiter(app, **settings_for(RateLimitlyClient)).limit(RATE)(view)
    elif limiter_name == "flask_limiter":
        import flask_limiter.util

        address = flask_limiter.util.get_remote_address
        settings = {"storage_uri": REDIS, "headers_enabled": HAS_HEADERS}
        view = flask_limiter.Limiter(address, app=app, **settings).limit(RATE)(view)
    app.get("/")(view)
    return app


def make_rest_framework():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import path

    throttles = {
        "own_throttle": ["rest_framework.throttling.AnonRateThrottle"],
        "our_throttle": ["ratelimitly.web.rest_framework.AnonRateThrottle"],
    }
    ours = {name.upper(): value for name, value in settings_for(RateLimitlyClient).items()}
    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["127.0.0.1"],
        INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
        CACHES={
            "default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": REDIS}
        },
        RATELIMITLY=ours,
        REST_FRAMEWORK={
            "DEFAULT_AUTHENTICATION_CLASSES": [],
            "DEFAULT_THROTTLE_CLASSES": throttles.get(limiter_name, []),
            "DEFAULT_THROTTLE_RATES": {"anon": RATE},
        },
    )
    app = get_wsgi_application()
    from rest_framework.response import Response
    from rest_framework.views import APIView

    class View(APIView):
        def get(self, request):
            return Response("ok")

    view = View.as_view()
    if limiter_name == "decorator":
        from ratelimitly.web.django import limit

        view = limit(RATE)(view)
    urlpatterns.append(path("", view))
    return app


def asgi_caller(app):
    scope = {"type": "http", "method": "GET", "scheme": "http", "path": "/", "root_path": ""}
    scope |= {"query_string": b"", "headers": [(b"host", b"127.0.0.1")]}
    statuses = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        if "status" in message:
            statuses.append(message["status"])

    async def call(address):
        await app({**scope, "client": (address, 40000)}, receive, send)
        return statuses.pop() == 200

    return call


def wsgi_caller(app):
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "SERVER_PROTOCOL": "HTTP/1.1"}
    environ |= {"SERVER_NAME": "127.0.0.1", "SERVER_PORT": "80"}
    environ |= {"wsgi.url_scheme": "http", "wsgi.input": io.BytesIO()}
    statuses = []

    def start_response(status, headers, exc_info=None):
        statuses.append(status)

    def call(address):
        body = app({**environ, "REMOTE_ADDR": address}, start_response)
        b"".join(body)
        if hasattr(body, "close"):
            body.close()
        return statuses.pop() == "200 OK"

    return call


def main():
    app = globals()[f"make_{framework}"]()
    if "LISTENER" in os.environ:
        import uvicorn

        listener = socket.socket(fileno=int(os.environ["LISTENER"]))
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
    elif framework in ("starlette", "fastapi"):
        from ratelimitly import asgi

        if limiter_name == "middleware":
            app = with_middleware(app, asgi, AsyncRateLimitlyClient)
        contender.serve_on_chosen_loop(asgi_caller(app), ADDRESSES)
    else:
        from ratelimitly import wsgi

        if limiter_name == "middleware":
            app = with_middleware(app, wsgi, RateLimitlyClient)
        contender.serve_sync(wsgi_caller(app), ADDRESSES, bool)


if __name__ == "__main__":
    main()
