"""`ratelimitly caller` finds the very buckets that requests are charged to."""

import sys
from types import SimpleNamespace

import django.test
import fastapi
import flask
import pytest
from click.testing import CliRunner
from django.views import View

import ratelimitly.asyncio
import ratelimitly.blocking
import ratelimitly.trio
import ratelimitly.web.fastapi
import ratelimitly.web.flask
from ratelimitly import Limit
from ratelimitly.cli import main
from ratelimitly.web import by_header
from ratelimitly.web.django import limit
from ratelimitly.web.rest_framework import ScopedRateThrottle, UserRateThrottle

from .helpers import ask_asgi, client_options
from .test_django import api, changed, ok

SHARED = Limit("everyone", "99/hour")


@pytest.fixture
def caller(monkeypatch):
    """Runs the command on an application, which it imports as `shop:app`."""

    def run(app, *arguments, exit_code=0):
        monkeypatch.setitem(sys.modules, "shop", SimpleNamespace(app=app, create=lambda: app))
        result = CliRunner().invoke(main, ["caller", *arguments], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return " ".join(result.output.split())

    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The command closes its process's client, which here must serve further requests.
    monkeypatch.setattr(ratelimitly.blocking.Client, "__exit__", lambda *_: None)
    return run


def flask_app(client):
    app = flask.Flask("shop")
    limiter = ratelimitly.web.flask.Limiter(
        app, client=client, on_unavailable="deny", prefix="shop:", default_limits="9/day"
    )

    @app.get("/orders/<id>")
    @limiter.limit(["5/hour", SHARED], override_defaults=False)
    @limiter.limit("7/hour", key=lambda: "other", override_defaults=False)
    @limiter.limit("1/hour", key=lambda: flask.request.args["user"], override_defaults=False)
    def orders(id):
        return "ok"

    @app.get("/plan")
    @limiter.limit(lambda: "3/hour", key=lambda: "ada")
    def plan():
        return "ok"

    return app


def test_flask(caller, redis_url):
    app = flask_app(ratelimitly.blocking.Client(redis_url))

    def ask(user):
        peer = {"REMOTE_ADDR": "2001:db8::1"}
        return app.test_client().get(f"/orders/1?user={user}", environ_base=peer).status_code

    assert [ask("ada"), ask("ada"), ask("bob")] == [200, 429, 200]
    shown = caller(app, "shop:app", "/orders/<id>", "ada")
    assert "orders key2 1/hour 1 of 1 the next token returns in 3," in shown
    by_address = caller(app, "shop:create()", "orders", "2001:db8::2")
    assert "9/day 2 of 9" in by_address and "5/hour 2 of 5" in by_address
    assert "0 of 1 reset from 1" in caller(app, "shop:app", "GET /orders/<id>", "ada", "--reset")
    assert [ask("ada"), ask("bob")] == [200, 429]


def test_what_all_callers_share_is_never_reset(caller, redis_url):
    app = flask_app(client := ratelimitly.blocking.Client(redis_url))
    app.test_client().get("/orders/1?user=ada")
    assert "address 5/hour 0 of 5 reset from 1" in caller(
        app, "shop:app", "orders", "127.0.0.1", "--reset"
    )
    assert client.peek(SHARED).limits[0].used == 1


@pytest.mark.parametrize("options", [[], ["--reset"]])
def test_memory_is_refused_as_the_workers_counts_are_out_of_reach(caller, options):
    app = flask_app(ratelimitly.blocking.Client("memory://"))
    assert "its own counts" in caller(app, "shop:app", "orders", "ada", *options, exit_code=2)


def test_a_rate_that_a_function_chooses_is_asked_for(caller, redis_url):
    app = flask_app(ratelimitly.blocking.Client(redis_url))
    app.test_client().get("/plan")
    assert "--rate" in caller(app, "shop:app", "/plan", "ada", exit_code=2)
    assert "1 of 3" in caller(app, "shop:app", "/plan", "ada", "--rate", "3 per hour")
    assert "can't be used" in caller(app, "shop:app", "/plan", "ada", "--rate", "x", exit_code=2)


def test_mistakes_and_failures(caller, cluster):
    app = flask_app(client := ratelimitly.blocking.Client(**client_options(cluster)))
    assert "/orders/<id> (orders)" in caller(app, "shop:app", "/orders/1", "ada", exit_code=2)
    assert "can't be imported" in caller(app, "shop:nothing", "/", "ada", exit_code=2)
    assert "has no limits" in caller(flask.Flask("a"), "shop:app", "/", "ada", exit_code=2)
    assert "not reset" in caller(app, "shop:app", "orders", "ada", "--reset", exit_code=3)
    client.close()
    assert "no decision" in caller(app, "shop:app", "orders", "ada", exit_code=3)


def test_a_trio_client_is_run_on_trio(caller, redis_url):
    app = fastapi.FastAPI()
    client = ratelimitly.trio.Client(redis_url)
    limiter = ratelimitly.web.fastapi.Limiter(app, client=client, on_unavailable="deny")
    app.get("/a", dependencies=[limiter.limit("1/hour")])(lambda: "ok")
    assert "GET /a address 1/hour 0 of 1" in caller(app, "shop:app", "GET /a", "192.0.2.1")


def test_fastapi(caller, redis_url):
    def new_app():
        (app := fastapi.FastAPI()).mount("/v1", inner := fastapi.FastAPI())
        client = ratelimitly.asyncio.Client(redis_url)
        limiter = ratelimitly.web.fastapi.Limiter(inner, client=client, on_unavailable="deny")
        limits = [limiter.limit("1/hour", key=by_header("X-Key"))]
        inner.get("/items/{id}", dependencies=limits)(lambda: "ok")
        return app

    def ask():
        return ask_asgi(new_app(), "/v1/items/1", headers=[("X-Key", "k1")]).status

    assert [ask(), ask()] == [200, 429]
    assert "0 of 1 reset from 1" in caller(new_app(), "shop:app", "/v1/items/{id}", "k1", "--reset")
    assert ask() == 200


@pytest.fixture
def django_on_redis(django_urls, redis_url):
    with changed(CLIENT=(client := ratelimitly.blocking.Client(redis_url))):
        yield
    client.close()


def test_django_and_rest_framework(caller, django_urls, django_on_redis):
    from rest_framework.decorators import api_view, authentication_classes

    @limit("9/h", key=lambda request: "other")
    class SignIn(View):
        @limit("8/h", key=lambda request: "ada")
        @limit("1/h", key="post:username")
        def post(self, request):
            return ok(request)

    function = api_view(["POST"])(authentication_classes([])(limit("1/h")(ok)))
    throttled = api(
        UserRateThrottle, ScopedRateThrottle, throttle_scope="up", post=lambda _, it: ok(it)
    )
    django_urls(login=SignIn.as_view(), function=function, throttled=throttled)
    for path, name, key in [
        ("/login", " ADA", "post:username"),
        ("/function", "127.0.0.1", "address"),
        ("/throttled", "7", "user.pk, scope up"),
    ]:

        def ask(path=path):
            return django.test.Client().post(path, {"username": "Ada"}, headers={"User": "7"})

        assert [ask().status_code, ask().status_code] == [200, 429]
        assert f"{key} 1/hour 0 of 1 reset from 1" in caller(
            None, "shop:app", path, name, "--reset"
        )
        assert ask().status_code == 200
    assert "8/hour 2 of 8" in caller(None, "shop:app", "/login", "ada")
