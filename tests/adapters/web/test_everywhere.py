"""What every integration and both middlewares do alike."""

import logging
import os
from urllib.parse import parse_qs

import fastapi
import flask
import pytest
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import override_settings

import ratelimitly.asyncio
import ratelimitly.blocking
import ratelimitly.web.fastapi
import ratelimitly.web.flask
from ratelimitly import Limit, NoServers, asgi, wsgi
from ratelimitly.web import Check, by_address, django, reset
from ratelimitly.web.rest_framework import AnonRateThrottle

from .helpers import ask_asgi, ask_wsgi, client_options
from .test_django import api

PATH = "/reset/s3cret-token"
RATE = "2/hour"


def work(query, reset):
    """Every view: it resets if it is asked to, and answers with the status that it is asked for."""
    if "reset" in query:
        assert reset() == ("cannot" not in query)
    return int(parse_qs(query).get("status", [200])[0])


class Served:
    """One route with a limit by address. `switch` has the `enabled` attribute."""

    Client, call = ratelimitly.blocking.Client, staticmethod(ask_wsgi)

    def __init__(self, request):
        self.request = request

    def serve(self, url="memory://", charge_if=None, client=None, **settings):
        if url is not None:
            self.client = client or self.Client(url)
            self.request.addfinalizer(self.client.close)
            settings = {"client": self.client, "on_unavailable": "deny", **settings}
        self.build(charge_if, settings)

    def ask(self, query="", **options):
        return self.call(self.app, PATH, query=query, **options)

    def statuses(self, *queries, **options):
        return [self.ask(query, **options).status for query in queries]

    def peer_is(self, address):
        return lambda request: request.META["REMOTE_ADDR"] == address


class Flask(Served):
    route = "view"

    def build(self, charge_if, settings):
        self.app = flask.Flask("shop")
        self.switch = limiter = ratelimitly.web.flask.Limiter(self.app, **settings)

        @self.app.get("/reset/<token>")
        @limiter.limit(
            RATE, charge_if=charge_if, cost=lambda: int(flask.request.headers.get("N", 1))
        )
        def view(token):
            return "", work(flask.request.query_string.decode(), limiter.reset)

    def peer_is(self, address):
        return lambda: flask.request.remote_addr == address


class FastApi(Served):
    Client, call = ratelimitly.asyncio.Client, staticmethod(ask_asgi)
    route = "GET /reset/{token}"

    def build(self, charge_if, settings):
        self.app = fastapi.FastAPI()
        self.switch = limiter = ratelimitly.web.fastapi.Limiter(self.app, **settings)
        limit = limiter.limit(
            RATE, charge_if=charge_if, cost=lambda it: int(it.headers.get("N", 1))
        )

        @self.app.get("/reset/{token}", dependencies=[limit])
        async def view(request: fastapi.Request):
            return fastapi.Response(status_code=work(request.url.query, limiter.reset))

    def peer_is(self, address):
        return lambda request: request.client.host == address


def django_view(request):
    return HttpResponse(status=work(request.META["QUERY_STRING"], lambda: django.reset(request)))


class Django(Served):
    route = f"{__name__}.django_view"

    def build(self, charge_if, settings):
        serve = self.request.getfixturevalue("django_urls")
        changed = override_settings(RATELIMITLY={key.upper(): settings[key] for key in settings})
        changed.enable()
        self.request.addfinalizer(changed.disable)
        serve(**{"reset/s3cret-token": self.view(charge_if)})
        self.app, self.switch = WSGIHandler(), django.get_judge()

    def view(self, charge_if):
        limit = django.limit(RATE, charge_if=charge_if, cost=lambda it: int(it.headers.get("N", 1)))
        return limit(django_view)


class RestFramework(Django):
    route = ".Api"

    def view(self, charge_if):
        def get_cache_key(self, request, view):
            int(request.headers.get("N", 1))
            return self.get_ident(request)

        members = {"rate": RATE, "get_cache_key": get_cache_key}
        members["charge_if"] = charge_if and staticmethod(charge_if)
        throttle = type("Throttle", (AnonRateThrottle,), members)
        return api(throttle, get=lambda _, request: django_view(request))


class Wsgi(Served):
    Middleware, route = wsgi.RateLimitMiddleware, "api"

    def build(self, charge_if, settings):
        def limits(request):
            cost = int(request.header("N") or 1)
            return Check(Limit("api", RATE).per(by_address()(request)).cost(cost))

        self.switch = self.Middleware(self.inner, limits=limits, charge_if=charge_if, **settings)
        self.app = self.switch

    def inner(self, environ, start_response):
        start_response(f"{work(environ['QUERY_STRING'], lambda: reset(environ))} Any", [])
        yield b""

    def peer_is(self, address):
        return lambda request: request.peer == address


class Asgi(Wsgi):
    Client, call = ratelimitly.asyncio.Client, staticmethod(ask_asgi)
    Middleware = asgi.RateLimitMiddleware

    async def inner(self, scope, receive, send):
        status = work(scope["query_string"].decode(), lambda: reset(scope))
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body"})


@pytest.fixture(params=[Flask, FastApi, Django, RestFramework, Wsgi, Asgi])
def site(request):
    return request.param(request)


@pytest.fixture(params=["memory", "redis"])
def url(request):
    return "memory://" if request.param == "memory" else request.getfixturevalue("redis_url")


def our_lines(caplog, level):
    return [
        it.message for it in caplog.records if (it.name, it.levelname) == ("ratelimitly.web", level)
    ]


def failed(status):
    return status == 401


def test_switched_off_it_needs_no_client_and_runs_no_function(site):
    site.serve(None, failed, enabled=False)
    assert site.statuses("", "", "reset&cannot", headers=[("N", "junk")]) == [200] * 3
    with pytest.raises(ValueError, match="client and on_unavailable"):
        site.switch.enabled = True


def test_it_can_be_switched_while_it_runs(site):
    site.serve(enabled="false")
    assert (site.switch.enabled, site.statuses("", "", "")) == (False, [200] * 3)
    site.switch.enabled = True
    assert site.statuses("", "", "") == [200, 200, 429]
    site.switch.enabled = False
    assert site.statuses("") == [200]


def test_an_allow_list(site):
    site.serve(exempt_when=site.peer_is("10.0.0.9"))
    assert site.statuses("", "", "", peer="10.0.0.9") == [200] * 3
    assert site.statuses("", "", "") == [200, 200, 429]


def test_only_the_statuses_that_count_are_charged(site, url):
    site.serve(url, failed, rate_headers=True)
    queries = ["", "status=401", "status=500", "", "status=401", ""]
    answers = [site.ask(query) for query in queries]
    assert [each.status for each in answers] == [200, 401, 500, 200, 401, 429]
    assert [each.headers["x-ratelimit-remaining"] for each in answers] == list("211100")


def test_a_charge_if_that_raises_charges(site, caplog):
    site.serve(charge_if=lambda status: 1 / 0)
    assert site.statuses("", "", "") == [200, 200, 429]
    assert "ZeroDivisionError. Its argument is the response's status" in caplog.text


def test_a_view_resets_its_own_callers_bucket(site, url):
    site.serve(url)
    assert site.statuses("", "", peer="10.0.0.9") == [200, 200]
    assert site.statuses("", "reset", "", "", "") == [200, 200, 200, 200, 429]
    assert site.statuses("", peer="10.0.0.9") == [429]


def test_the_stand_in_follows_refunds_and_resets(site):
    site.serve(charge_if=failed, on_unavailable="local")
    assert site.statuses("status=401", "reset", "", "", "status=401") == [401, 200, 200, 200, 401]
    site.client.close()
    assert site.statuses("", "", "status=401", "") == [200, 200, 401, 429]


def test_the_service_refuses_charge_if_at_start_up_and_resets_nothing(site, cluster):
    with pytest.raises(ValueError, match="give tokens back"):
        site.serve(charge_if=failed, client=site.Client(**client_options(cluster)))
    site.serve(client=site.Client(**client_options(cluster)))
    assert site.statuses("", "reset&cannot", "") == [200, 200, 429]


@pytest.mark.parametrize("shadow", [False, True])
def test_a_refusal_is_logged_with_its_route_and_rate_and_no_secret(site, caplog, shadow):
    caplog.set_level(logging.INFO, "ratelimitly.web")
    site.serve(shadow=shadow)
    site.statuses("", "", "")
    (line,) = our_lines(caplog, "WARNING" if shadow else "INFO")
    assert all(text in line for text in (site.route, "429", RATE))
    assert site.statuses("", headers=[("N", "s3cret")]) == [200 if shadow else 400]
    lines = "\n".join(our_lines(caplog, "WARNING") + our_lines(caplog, "INFO"))
    assert "ValueError" in lines and "s3cret" not in lines and "192.0.2.1" not in lines


def test_an_outage_is_logged_once_at_each_end(site, caplog, monkeypatch):
    def no_servers(*_, **__):
        raise NoServers

    site.serve(on_unavailable="local")
    with monkeypatch.context() as patch:
        patch.setattr(site.client, "check", no_servers)
        assert site.statuses("", "", "") == [200, 200, 429]
    assert site.statuses("", "") == [200, 200]
    began, ended = our_lines(caplog, "WARNING")
    assert "each process keeps its own counts" in began and "decides again" in ended
    assert all(line.startswith(f"process {os.getpid()}: ") for line in (began, ended))


def test_on_verdict_can_tell_who_it_was(site):
    seen = []
    site.serve(on_verdict=seen.append)
    site.statuses("", "", "", peer="10.0.0.9")
    (verdict,) = [each for each in seen if each.refusal]
    assert (verdict.request.peer, verdict.request.path) == ("10.0.0.9", PATH)
    if not isinstance(site, Wsgi):
        assert site.route in verdict.route
        assert verdict.request.native.method == "GET"
