"""The Django integration, and the throttles for REST framework."""

import asyncio
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from django.test import AsyncClient, Client, override_settings
from django.utils.asyncio import async_unsafe
from django.utils.decorators import method_decorator
from django.views import View

from ratelimitly import Guard, Limit
from ratelimitly.local import new_auth_key
from ratelimitly.web import by_address, decision_of
from ratelimitly.web.django import get_judge, limit
from ratelimitly.web.rest_framework import AnonRateThrottle, ScopedRateThrottle, UserRateThrottle

from .helpers import buckets, questions

pytestmark = pytest.mark.usefixtures("django_urls")


def statuses(count, path, method="get", **options):
    browser = Client(raise_request_exception=False)
    return [getattr(browser, method)(path, **options).status_code for _ in range(count)]


def served(path, **options):
    return statuses(5, path, **options).count(200)


def changed(**values):
    return override_settings(RATELIMITLY={**settings.RATELIMITLY, **values})


def ok(request):
    return HttpResponse("ok")


def user_of(request):
    return SimpleNamespace(pk=(name := request.headers.get("User")), is_authenticated=bool(name))


def with_user(view):
    def signed_in(request):
        request.user = user_of(request)
        return view(request)

    return signed_in


def test_stacked_decorators_are_one_question_with_the_documented_buckets(django_urls, cluster):
    django_urls(a=with_user(limit("9/hour")(limit("1/h; 5/d", key="user")(ok))))
    granted, denied = (Client().get("/a", headers={"User": "7"}) for _ in range(2))
    assert (granted["X-RateLimit-Limit"], denied["Retry-After"]) == ("1", "3600")
    assert (denied.status_code, denied.content) == (429, b"Too Many Requests\n")
    by_user = [each.per("user", 7) for each in Limit.many(f"{__name__}.ok", "1/hour; 5/day")]
    by_ip = Limit(f"{__name__}.ok", "9/hour").per("address", "127.0.0.1")
    assert questions(cluster) == [buckets(by_ip, *by_user)]
    assert get_judge().statistics().refused == 1


def test_anonymous_callers_do_not_share_a_user_bucket(django_urls):
    django_urls(a=with_user(limit("1/hour", key="user")(ok)))
    assert served("/a", headers={"User": "10.0.0.1"}) == 1
    assert [served("/a", REMOTE_ADDR=peer) for peer in ("10.0.0.1", "10.0.0.2")] == [1, 1]


def test_keys_from_fields_and_headers(django_urls):
    django_urls(
        login=limit("2/hour", key="post:username", methods=["POST"])(ok),
        api=limit("1/hour", key="header:X-Key")(ok),
    )
    names = ["ada", " Ada ", "\uff41da", "bob"]
    assert [Client().post("/login", {"username": each}).status_code for each in names] == [
        *(200, 200, 429, 200)
    ]
    assert served("/login") == 5
    assert [served("/api", headers={"X-Key": each}) for each in "aab"] == [1, 0, 1]


def class_views(is_async):
    class Base(View):
        def get(self, request):
            return ok(request)

    class AsyncBase(View):
        async def get(self, request):
            return ok(request)

    base = AsyncBase if is_async else Base
    # It fails on an event loop, as a query for `request.user` does.
    twice = limit("2/hour", key=async_unsafe(lambda request: "ada"))

    def subclass(name, **members):
        return type(name, (base,), {"__module__": __name__, **members})

    dispatching = subclass("Dispatch")
    method_decorator(twice, name="dispatch")(dispatching)
    return {
        "a": twice(subclass("Whole")).as_view(),
        "b": twice(subclass("Other")).as_view(),
        "c": subclass("Method", get=twice(base.get)).as_view(),
        "d": twice(subclass("Routed").as_view()),
        "e": dispatching.as_view(),
    }


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_every_way_to_decorate_a_class_based_view(django_urls, is_async, server):
    django_urls(**(views := class_views(is_async)))

    def get(path):
        async def get_async():
            return await AsyncClient().get(path)

        return Client().get(path) if server == "wsgi" else asyncio.run(get_async())

    for name in views:
        answers = [get(f"/{name}") for _ in range(3)]
        assert [(each.status_code, each["X-RateLimit-Remaining"]) for each in answers] == [
            *((200, "1"), (200, "0"), (429, "0"))
        ]


def test_an_async_view_is_timed_for_its_guard_and_sees_the_decision(django_urls):
    @limit(["5/hour", Guard("db", 10, min_sample_threshold=1)])
    async def view(request):
        await asyncio.sleep(0.02)
        return HttpResponse(decision_of(request.META).limits[0].remaining)

    async def main():
        return [await AsyncClient().get("/a") for _ in range(2)]

    django_urls(a=view)
    granted, shed = asyncio.run(main())
    assert (granted.content, shed.status_code) == (b"4", 503)


def test_a_slow_crash_trips_the_guard(django_urls):
    guarded = limit(Guard("db", 10, min_sample_threshold=1))
    django_urls(a=guarded(lambda request: time.sleep(0.02) or 1 / 0))
    assert statuses(2, "/a") == [500, 503]


def test_whose_mistake_it_is(django_urls):
    django_urls(
        rate=limit(lambda request: "5/mintue")(ok),
        cost=limit("5/m", cost=lambda request: int(request.GET["n"]))(ok),
    )
    assert statuses(1, "/rate") + statuses(1, "/cost?n=x") == [500, 400]
    with pytest.raises(ValueError, match="'user'"):
        limit("5/m", key="usr")


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        (None, "what to do in an outage"),
        ({"RATE_HEADERS": True}, "what to do in an outage"),
        ({"ON_UNAVAILABLE": "local", "RATE_HEADER": True}, "use RATE_HEADERS"),
        ({"ON_UNAVAILABLE": "local", "CLIENT": "no.such"}, "No module named 'no'"),
        ({"ON_UNAVAILABLE": "local"}, "No API key"),
    ],
)
def test_bad_settings_fail_when_a_view_is_decorated(setting, text):
    with override_settings(RATELIMITLY=setting), pytest.raises(ImproperlyConfigured, match=text):
        limit("5/m")


def test_the_installed_app_stops_a_worker_with_a_bad_rate():
    program = """
import django, django.conf
django.conf.settings.configure(
    INSTALLED_APPS=["ratelimitly.web.django.RateLimitlyConfig", "rest_framework"],
    RATELIMITLY={"ON_UNAVAILABLE": "local"},
    REST_FRAMEWORK={"DEFAULT_THROTTLE_RATES": {"user": "100/month"}},
)
django.setup()
"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RATELIMITLY_AUTH_KEY", new_auth_key())
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImproperlyConfigured: the rate of 'user' is wrong" in done.stderr


def api(*throttles, **members):
    from rest_framework.response import Response
    from rest_framework.views import APIView

    class ByHeader:
        def authenticate(self, request):
            return user_of(request), None

    class Api(APIView):
        authentication_classes = (ByHeader,)
        throttle_classes = throttles

        def get(self, request):
            return Response({})

    return type("Api", (Api,), members).as_view()


ALL = AnonRateThrottle, UserRateThrottle, ScopedRateThrottle
ADA = {"headers": {"User": "ada"}}


def test_the_three_throttles_are_one_question(django_urls, cluster):
    django_urls(a=api(*ALL), up=api(*ALL, throttle_scope="up"), b=api(*ALL, throttle_scope="free"))
    assert [served("/up", **ADA), served("/a", **ADA), served("/b")] == [1, 2, 2]
    assert questions(cluster)[0] == buckets(
        Limit("throttle:user", "3/day").per("user:ada"), Limit("throttle:up", "1/h").per("user:ada")
    )
    assert len(questions(cluster)) == 5


def test_refusals_are_rest_frameworks_own(django_urls):
    django_urls(up=api(*ALL, throttle_scope="up"))
    granted, denied = Client().get("/up"), Client().get("/up")
    settings.RATELIMITLY["CLIENT"].close()
    outage = Client().get("/up")
    assert (granted["X-RateLimit-Limit"], granted["X-RateLimit-Remaining"]) == ("1", "0")
    assert (denied.status_code, denied["Retry-After"]) == (429, "3600")
    assert "available in 3600 seconds" in denied.json()["detail"]
    assert (outage.status_code, outage["Retry-After"]) == (503, "1")
    assert outage.json() == {"detail": "Service Unavailable"}
    with changed(ON_UNAVAILABLE="local"):
        assert served("/up") == 1


def test_subclasses_keep_rest_frameworks_habits(django_urls):
    class Burst(UserRateThrottle):
        scope, rate = "burst", "4/min"

        def get_cache_key(self, request, view):
            return self.cache_format % {"scope": self.scope, "ident": self.get_ident(request)}

    class UnlessAda(UserRateThrottle):
        def allow_request(self, request, view):
            return request.user.pk == "ada" or super().allow_request(request, view)

    django_urls(a=api(Burst, UnlessAda))
    assert [served("/a", **ADA), served("/a", REMOTE_ADDR="10.0.0.1")] == [4, 3]


def test_a_forwarded_address_counts_only_when_a_setting_trusts_it(django_urls):
    def forged(*callers):
        return [served("/a", headers={"X-Forwarded-For": each}) for each in callers]

    django_urls(a=api(AnonRateThrottle))
    assert forged("10.0.0.1", "10.0.0.2") == [2, 0]
    with override_settings(REST_FRAMEWORK={**settings.REST_FRAMEWORK, "NUM_PROXIES": 1}):
        assert forged("10.0.0.1", "10.0.0.2, 10.0.0.1") == [2, 0]
    with changed(ADDRESS=by_address(trusted_proxies=["127.0.0.1"])):
        assert forged("10.0.0.3", "10.0.0.4") == [2, 2]


def test_a_scope_without_a_rate_fails_the_system_check(django_urls):
    django_urls(a=api(*ALL, throttle_scope="up"), b=api(*ALL, throttle_scope="upp"))
    errors = [each.msg for each in checks.run_checks(tags=["urls"])]
    assert errors == ["DEFAULT_THROTTLE_RATES has no rate for 'upp'"]
    assert statuses(1, "/b") == [500]


def test_api_views_have_their_own_buckets(django_urls):
    from rest_framework.decorators import api_view, authentication_classes

    def named(name):
        def view(request):
            return ok(request)

        view.__name__ = name
        return limit("1/hour")(api_view()(authentication_classes([])(view)))

    django_urls(a=named("a"), b=named("b"))
    assert [served("/a"), served("/b")] == [1, 1]


@pytest.mark.parametrize(("methods", "gets"), [("ALL", 0), ("UNSAFE", 5)])
def test_django_ratelimits_names_for_methods(django_urls, methods, gets):
    django_urls(a=limit("1/h", methods=methods)(ok))
    assert (served("/a", method="delete"), served("/a")) == (1, gets)


def test_a_header_may_be_named_as_in_meta(django_urls):
    django_urls(a=limit("1/h", key="header:HTTP_X_API_KEY")(ok))
    assert [served("/a", headers={"X-Api-Key": each}) for each in "ab"] == [1, 1]


def test_mistakes_from_other_limiters_name_the_fix(django_urls):
    with pytest.raises(TypeError, match="lambda request: "):
        limit("1/h", key=lambda group, request: 1)
    with (
        override_settings(RATELIMITLY={"on_unavailable": "local"}),
        pytest.raises(ImproperlyConfigured, match="use ON_UNAVAILABLE"),
    ):
        get_judge()
    django_urls(a=limit("1/h", key="user")(ok))
    with pytest.raises(ImproperlyConfigured, match="AuthenticationMiddleware"):
        Client().get("/a")
