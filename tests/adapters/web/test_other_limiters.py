"""Each row of other-limiters.md that says "The same", run in both libraries."""

import fastapi
import flask
import pytest
from django.core.cache import cache
from django.core.exceptions import PermissionDenied
from django.test import RequestFactory

import ratelimitly.asyncio
import ratelimitly.blocking
import ratelimitly.web.django
import ratelimitly.web.fastapi
import ratelimitly.web.flask

from .helpers import ask_asgi, ask_wsgi
from .test_django import ok, user_of

# Their windows are fixed, so a long one is unlikely to end within a test.
TWO, THREE, FIVE = "2/day", "3/day", "5/day"


def flask_answers(make_limiter, config):
    app, outer = flask.Flask("shop"), flask.Blueprint("outer", "outer")
    app.config.update(config)
    limiter = make_limiter()
    limiter.init_app(app)
    ways = {
        "default": lambda view: view,
        "own": limiter.limit(FIVE),
        "added": limiter.limit(FIVE, override_defaults=False),
        "exempt": limiter.exempt,
        "cost": limiter.limit(FIVE, cost=2),
        "costed": limiter.limit(FIVE, cost=lambda: 2),
        "chosen": limiter.limit(lambda: TWO),
        "methods": limiter.limit(TWO, methods=["POST"]),
    }
    for name, way in ways.items():

        def view():
            return "ok"

        view.__name__ = view.__qualname__ = name
        app.route(f"/{name}", methods=["GET", "POST"])(way(view))
    limiter.limit(TWO)(outer)
    outer.get("/blueprint")(lambda: "ok")
    app.register_blueprint(outer)
    requests = [("methods", "POST"), *((name, "GET") for name in [*ways, "blueprint"])]
    return [
        (
            name,
            [ask_wsgi(app, f"/{name}", method=method, peer=f"10.0.0.{n}").status for _ in range(6)],
        )
        for n, (name, method) in enumerate(requests)
    ]


@pytest.mark.parametrize(
    ("settings", "config"),
    [
        ({"default_limits": [THREE]}, {}),
        ({}, {"RATELIMIT_DEFAULT": THREE}),
        ({"enabled": False}, {}),
        ({}, {"RATELIMIT_ENABLED": False}),
    ],
)
def test_flask_limiter(settings, config, redis_url):
    rival = pytest.importorskip("flask_limiter")
    url = redis_url.partition("?")[0]

    def ours():
        client = ratelimitly.blocking.Client(redis_url)
        return ratelimitly.web.flask.Limiter(client=client, on_unavailable="deny", **settings)

    def theirs():
        limiters.append(
            rival.Limiter(lambda: flask.request.remote_addr, storage_uri=url, **settings)
        )
        return limiters[0]

    limiters = []  # its views hold it only weakly
    assert flask_answers(ours, config) == flask_answers(theirs, config)


@pytest.mark.parametrize(
    "options", [{}, {"cost": 2}, {"cost": lambda request: 2}, {"methods": ["POST"]}]
)
@pytest.mark.parametrize("enabled", [True, False])
def test_slowapi(options, enabled):
    rival = pytest.importorskip("slowapi")

    async def view(request: fastapi.Request):
        return "ok"

    def answers(app):
        return [ask_asgi(app, "/a", method=each).status for each in ["GET", "POST"] * 4]

    ours, theirs = fastapi.FastAPI(), fastapi.FastAPI()
    client = ratelimitly.asyncio.Client("memory://")
    limiter = ratelimitly.web.fastapi.Limiter(
        ours, client=client, on_unavailable="deny", enabled=enabled
    )
    ours.api_route("/a", methods=["GET", "POST"], dependencies=[limiter.limit(THREE, **options)])(
        view
    )
    limiter = rival.Limiter(lambda request: request.client.host, enabled=enabled)
    theirs.api_route("/a", methods=["GET", "POST"])(limiter.limit(THREE, **options)(view))
    assert answers(ours) == answers(theirs)


def test_slowapis_exempt():
    rival = pytest.importorskip("slowapi")
    middleware = pytest.importorskip("slowapi.middleware")

    def answers(app, limiter):
        async def limited():
            return "ok"

        async def free():
            return "ok"

        app.get("/limited")(limited)
        app.get("/free")(limiter.exempt(free))
        return [ask_asgi(app, path).status for path in ["/limited", "/free"] * 3]

    limiter = ratelimitly.web.fastapi.Limiter(on_unavailable="deny")
    ours, theirs = fastapi.FastAPI(dependencies=[limiter.limit(TWO)]), fastapi.FastAPI()
    limiter.init_app(ours, client=ratelimitly.asyncio.Client("memory://"))
    theirs.state.limiter = rival.Limiter(lambda request: "ada", default_limits=[TWO])
    theirs.add_middleware(middleware.SlowAPIMiddleware)
    assert answers(ours, limiter) == answers(theirs, theirs.state.limiter)


@pytest.mark.parametrize("key", ["ip", "user_or_ip", "header:x-key", "get:q", "post:name"])
def test_django_ratelimit(django_urls, key):
    rival = pytest.importorskip("django_ratelimit.decorators")

    def answers(view):
        for value in "1112122":
            headers = {"X-Key": value, "User": value if value == "1" else ""}
            options = {"headers": headers, "REMOTE_ADDR": f"10.0.0.{value}"}
            request = RequestFactory().post(f"/?q={value}", {"name": value}, **options)
            request.user = user_of(request)
            try:
                yield view(request).status_code
            except PermissionDenied:
                yield 429

    cache.clear()
    ours = list(answers(ratelimitly.web.django.limit("2/d", key=key)(ok)))
    assert ours == list(answers(rival.ratelimit(key=key, rate="2/d")(ok)))
    assert 429 in ours
