"""Each style of view, under each way to limit it.

In every cell the view answers as it does without a limit, each of two limits is charged once for a
request, and a denial by the tighter one spends nothing of the one before it.
"""

from functools import wraps
from inspect import iscoroutinefunction
from typing import Annotated

import django.views
import fastapi
import flask
import flask.views
import pytest
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import include, path
from django.utils.decorators import method_decorator

import ratelimitly.asyncio
import ratelimitly.blocking
import ratelimitly.web.django
import ratelimitly.web.fastapi
import ratelimitly.web.flask
from ratelimitly import Limit
from ratelimitly.web.rest_framework import AnonRateThrottle

from .helpers import ask_asgi, ask_wsgi, used

RATES = "5/hour", "2/hour"


def assert_limited_once(limited, plain, bucket=("cell", "address", "192.0.2.1")):
    """`limited` and `plain` each ask an application, and return its status, body and type."""
    expected = plain()
    assert expected[0] == 201
    answers = [limited() for _ in range(4)]
    assert answers[:2] == [expected] * 2
    assert [each[0] for each in answers[2:]] == [429, 429]
    name, *key = bucket
    assert used(*(Limit(name, rate).per(*key) for rate in RATES)) == [2, 2]


def asking(call, app, target):
    def ask():
        answer = call(app, target, headers=[("Host", "shop")])
        return answer.status, answer.body, answer.headers["content-type"]

    return ask


def unchanged(view):
    return view


def foreign(view):
    """Somebody else's decorator."""

    async def wrapper_async(*args, **kwargs):
        return await view(*args, **kwargs)

    def wrapper(*args, **kwargs):
        return view(*args, **kwargs)

    return wraps(view)(wrapper_async if iscoroutinefunction(view) else wrapper)


def stacked(*decorators):
    def apply(view):
        for decorator in reversed(decorators):
            view = decorator(view)
        return view

    return apply


@pytest.mark.parametrize(
    "way",
    ["adjacent", "apart", "outer and inner", "above route", "around route", "blueprint", "twice"],
)
@pytest.mark.parametrize("place", ["app", "nested blueprint"])
@pytest.mark.parametrize("style", ["function", "async", "class", "method", "async method"])
def test_flask(style, place, way):
    def build(limiter):
        app, outer, inner = flask.Flask("a"), flask.Blueprint("o", "o"), flask.Blueprint("i", "i")
        first = second = unchanged
        if limiter:
            limiter.init_app(app, client=ratelimitly.blocking.Client("memory://"))
            first, second = (
                limiter.limit(it, name="cell", override_defaults=False) for it in RATES
            )
        above, outside, inside = {
            "adjacent": (unchanged, unchanged, stacked(first, second)),
            "apart": (unchanged, unchanged, stacked(first, foreign, second)),
            "outer and inner": (unchanged, first, stacked(foreign, second)),
            "above route": (stacked(first, foreign, second), unchanged, unchanged),
            "around route": (first, unchanged, second),
            "blueprint": (unchanged, first if place == "app" else unchanged, second),
            "twice": (unchanged, stacked(first, second), stacked(foreign, first, second)),
        }[way]
        if way == "blueprint" and place != "app":
            first(outer)

        def answer(*_, number):
            return {"number": number}, 201

        async def answer_async(*_, number):
            return answer(number=number)

        view = inside(answer_async if "async" in style else answer)
        if style in ("function", "async"):
            view = outside(view)
        else:
            base, name = (
                (flask.views.View, "dispatch_request")
                if style == "class"
                else (flask.views.MethodView, "get")
            )
            view = type("Page", (base,), {name: view, "decorators": [outside]}).as_view("page")
        above((app if place == "app" else inner).route("/<int:number>", endpoint="page")(view))
        outer.register_blueprint(inner)
        app.register_blueprint(outer)
        return asking(ask_wsgi, app, "/7")

    assert_limited_once(build(ratelimitly.web.flask.Limiter(on_unavailable="deny")), build(None))


@pytest.mark.parametrize(
    "way", ["listed", "apart", "parameter", "nested", "chosen", "router", "application", "twice"]
)
@pytest.mark.parametrize("place", ["app", "nested router", "mount"])
@pytest.mark.parametrize("style", ["function", "async", "method"])
def test_fastapi(style, place, way):
    async def nothing():
        pass

    def build(limiter):
        other = fastapi.Depends(nothing)
        first = second = chosen = other
        if limiter:
            first, second = (limiter.limit(rate, name="cell") for rate in RATES)
            chosen = limiter.limit(lambda: RATES[1], name="cell")

        async def holder(_: Annotated[None, second]):
            pass

        on_app, on_router, on_route, parameter = {
            "listed": ([], [], [first, second], other),
            "apart": ([], [], [first, other, second], other),
            "parameter": ([], [], [first], second),
            "nested": ([], [], [first, other], fastapi.Depends(holder)),
            "chosen": ([], [], [first, chosen], other),
            "router": ([], [first], [second], other),
            "application": ([first], [other], [second], other),
            "twice": ([first], [second, other], [first], second),
        }[way]

        def answer(number: int, _=parameter):
            return {"number": number}

        async def answer_async(number: int, _=parameter):
            return {"number": number}

        class Page:
            async def get(self, number: int, _=parameter):
                return {"number": number}

        app = top = fastapi.FastAPI(dependencies=on_app)
        if limiter:
            limiter.init_app(app, client=ratelimitly.asyncio.Client("memory://"))
        view = {"function": answer, "async": answer_async, "method": Page().get}[style]
        if place == "nested router":
            outer, inner = fastapi.APIRouter(dependencies=on_router), fastapi.APIRouter()
            inner.get("/{number}", status_code=201, dependencies=on_route)(view)
            outer.include_router(inner)
            app.include_router(outer)
        else:
            app.get("/{number}", status_code=201, dependencies=on_router + on_route)(view)
        if place == "mount":
            (top := fastapi.FastAPI()).mount("/v1", app)
        return asking(ask_asgi, top, "/v1/7" if place == "mount" else "/7")

    assert_limited_once(build(ratelimitly.web.fastapi.Limiter(on_unavailable="deny")), build(None))


def django_asking(server, target):
    if server == "wsgi":
        return asking(ask_wsgi, WSGIHandler(), target)
    return asking(ask_asgi, ASGIHandler(), target)


def django_views(base, get, first, second):
    def page(parent=base, **members):
        return type("Page", (parent,), {"get": get, **members})

    def on(name, *decorators):
        return stacked(*(method_decorator(each, name=name) for each in decorators))

    return {
        "class": lambda: first(second(page())),
        "class and method": lambda: first(page(get=second(get))),
        "class and parent": lambda: first(page(second(page()))),
        "twice": lambda: first(second(page(first(page())))),
        "method": lambda: page(get=stacked(first, foreign, second)(get)),
        "dispatch": lambda: on("dispatch", first, second)(page()),
        "dispatch list": lambda: on("dispatch", [first, second])(page()),
        "handler": lambda: on("get", first, second)(page()),
    }


CLASS_WAYS = [*django_views(None, None, None, None), "as_view"]


def django_cell(django_urls, build, server="wsgi"):
    limits = [ratelimitly.web.django.limit(rate, name="cell") for rate in RATES]
    for prefix, view in ("limited/", build(*limits)), ("plain/", build(unchanged, unchanged)):
        django_urls(**{prefix: include([path("<int:number>", view)])})
    assert_limited_once(django_asking(server, "/limited/7"), django_asking(server, "/plain/7"))


@pytest.mark.parametrize("way", ["adjacent", "apart", *CLASS_WAYS])
@pytest.mark.parametrize("server", ["wsgi", "asgi"])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_django(django_urls, style, server, way):
    def answer(*_, number):
        return HttpResponse(number, status=201)

    async def answer_async(*_, number):
        return answer(number=number)

    def build(first, second):
        get = answer if style == "sync" else answer_async
        if way in ("adjacent", "apart"):
            return stacked(first, foreign if way == "apart" else unchanged, second)(get)
        if way == "as_view":
            return first(
                django_views(django.views.View, get, unchanged, second)["class"]().as_view()
            )
        return django_views(django.views.View, get, first, second)[way]().as_view()

    django_cell(django_urls, build, server)


@pytest.mark.parametrize("way", ["throttles", "throttles reversed", *CLASS_WAYS[:-1]])
@pytest.mark.parametrize("style", ["class", "viewset"])
def test_rest_framework(django_urls, style, way):
    from rest_framework.response import Response
    from rest_framework.views import APIView
    from rest_framework.viewsets import ViewSet

    def get(self, request, number):
        return Response({"number": number}, 201)

    def build(first, second, throttles=()):
        members = {"throttle_classes": throttles, "authentication_classes": ()}
        base = type("Base", (APIView if style == "class" else ViewSet,), members)
        page = django_views(base, get, first, second)["class" if "throttles" in way else way]()
        return page.as_view() if style == "class" else page.as_view({"get": "get"})

    if "throttles" not in way:
        django_cell(django_urls, build)
        return
    throttles = [type("Throttle", (AnonRateThrottle,), {"rate": rate}) for rate in RATES]
    if "reversed" in way:  # REST framework goes on to the next throttle after a denial
        throttles.reverse()
    views = build(unchanged, unchanged, throttles), build(unchanged, unchanged)
    django_urls(**{"limited/<int:number>": views[0], "plain/<int:number>": views[1]})
    asks = django_asking("wsgi", "/limited/7"), django_asking("wsgi", "/plain/7")
    assert_limited_once(*asks, bucket=("throttle:anon", "address:192.0.2.1"))


@pytest.mark.parametrize("way", ["below", "above", "around"])
def test_rest_frameworks_functions(django_urls, way):
    from rest_framework.decorators import api_view, authentication_classes
    from rest_framework.response import Response

    def build(first, second):
        as_api = stacked(api_view(), authentication_classes([]))
        order = {"below": (as_api, first, second), "above": (first, second, as_api)}
        return stacked(*order.get(way, (first, as_api, second)))(numbered)

    def numbered(request, number):
        return Response({"number": number}, 201)

    numbered.__qualname__ = "numbered"
    django_cell(django_urls, build)
