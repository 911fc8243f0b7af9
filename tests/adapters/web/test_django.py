"""The Django integration, and the throttles for REST framework."""

import asyncio
import gc
import time
import weakref
from types import SimpleNamespace

import pytest
from django.conf import settings
from django.core import checks
from django.core.cache import cache
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.http import Http404, HttpResponse
from django.test import AsyncClient, Client, RequestFactory, override_settings
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.csrf import csrf_exempt

from ratelimitly import Guard, Limit
from ratelimitly.local import new_auth_key
from ratelimitly.web import MiddlewareStatistics, Response, by_address, decision_of
from ratelimitly.web.django import get_judge, limit
from ratelimitly.web.rest_framework import AnonRateThrottle, ScopedRateThrottle, UserRateThrottle
from tests.support.programs import run_source

from .helpers import used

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


def test_stacked_decorators_are_one_question_with_the_documented_buckets(django_urls):
    django_urls(a=with_user(limit("9/hour")(limit("1/h; 5/d", key="user")(ok))))
    granted, denied = (Client().get("/a", headers={"User": "7"}) for _ in range(2))
    assert (granted["X-RateLimit-Limit"], denied["Retry-After"]) == ("1", "3600")
    assert (denied.status_code, denied.content) == (429, b"Too Many Requests\n")
    by_user = [each.per("user", 7) for each in Limit.many(f"{__name__}.ok", "1/hour; 5/day")]
    by_ip = Limit(f"{__name__}.ok", "9/hour").per("address", "127.0.0.1")
    assert used(by_ip, *by_user) == [1, 1, 1]
    assert get_judge().statistics() == MiddlewareStatistics(granted=1, denied=1, refused=1)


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


JSON, FORM = "application/json", "application/x-www-form-urlencoded"


@pytest.mark.parametrize("place", ["function", "api class", "api method"])
def test_a_posted_field_is_found_however_it_is_sent(django_urls, place):
    def post(self, request):
        return ok(request)

    limited = limit("4/hour", key="post:username")
    views = {
        "function": lambda: limited(ok),
        "api class": lambda: limited(api(post=post)),
        "api method": lambda: api(post=limited(post)),
    }
    django_urls(a=views[place]())
    bodies = [
        ('{"username": " ADA"}', JSON),
        ('{"username": "\\u0061da"}', JSON),
        ("username=ada", FORM),
        ('{"username": "ada"}', f"{JSON}; charset=utf-16"),
        ('{"username": "ada"}', JSON),
    ]
    answers = [
        Client().post("/a", *each, REMOTE_ADDR=f"10.0.0.{n}") for n, each in enumerate(bodies)
    ]
    assert [each.status_code for each in answers] == [200] * 4 + [429]


def test_a_body_cannot_show_the_view_one_name_and_the_limit_another(django_urls):
    django_urls(a=limit("1/hour", key="post:username")(ok))
    bodies = [
        ('{"username": "ada"}', "text/plain"),
        ('{"username": "ada"}', FORM),
        ('{"username": "ada", "x": "&username=bob&"}', FORM),
        ("[" * 100_000, JSON),
    ]
    assert [Client().post("/a", *each).status_code for each in bodies] == [200, 429, 400, 200]


def test_a_view_keeps_the_marks_that_it_inherits(django_urls):
    from django.contrib.auth.views import LoginView

    @limit("2/hour")
    class SignIn(LoginView):
        def get(self, request):
            return ok(request)

    @method_decorator(csrf_exempt, name="dispatch")
    class Hook(View):
        def post(self, request):
            return ok(request)

    django_urls(login=SignIn.as_view())
    django_urls(hook=limit("2/hour")(type("Limited", (Hook,), {})).as_view())
    with override_settings(MIDDLEWARE=["django.middleware.csrf.CsrfViewMiddleware"]):
        browser = Client(enforce_csrf_checks=True)
        assert [browser.post("/hook").status_code for _ in range(3)] == [200, 200, 429]
    required = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    with override_settings(MIDDLEWARE=[f"{__name__}.with_user", required]):
        assert statuses(3, "/login") == [200, 200, 429]
        assert statuses(1, "/hook", "post") == [302]


def test_get_and_post_have_their_own_buckets(django_urls):
    django_urls(a=limit("1/h", methods="GET")(limit("1/h", methods="POST")(ok)))
    assert [served("/a", method="post"), served("/a")] == [1, 1]


def test_a_request_that_a_test_uses_again_is_charged_again():
    view, request = limit("2/h", key=lambda request: "ada")(ok), RequestFactory().get("/")
    assert [view(request).status_code for _ in range(3)] == [200, 200, 429]


def test_a_limit_made_for_each_request_applies_and_keeps_no_memory(django_urls):
    def view(request):
        keys.add(key := lambda request: "ada")
        return limit("2/hour", key=key)(ok)(request)

    keys = weakref.WeakSet()
    django_urls(a=view)
    assert statuses(3, "/a") == [200, 200, 429]
    gc.collect()
    assert not keys


@pytest.mark.parametrize(
    ("error", "second"), [(PermissionDenied, 429), (Http404, 404), (KeyError, 429)]
)
def test_charge_if_sees_an_errors_status_or_else_charges(django_urls, error, second):
    @limit("1/h", charge_if=lambda status: status == 403)
    def view(request):
        raise error

    django_urls(a=view)
    assert statuses(2, "/a")[1] == second


@pytest.mark.parametrize(("counted", "second"), [(403, 429), (401, 403)])
def test_charge_if_sees_the_status_that_rest_framework_chooses(django_urls, counted, second):
    from rest_framework.exceptions import AuthenticationFailed

    @limit("1/h", charge_if=lambda status: status == counted)
    def get(self, request):
        raise AuthenticationFailed  # a 401, which becomes 403 without a challenge to send

    django_urls(a=api(get=get))
    assert statuses(2, "/a") == [403, second]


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
        done = run_source(program, kind="web")
    assert "ImproperlyConfigured: the rate of 'user' is wrong" in done.stderr


def api(*throttles, **members):
    from rest_framework.response import Response
    from rest_framework.views import APIView

    class ByHeader:
        def authenticate(self, request):
            return user_of(request), None

        def authenticate_header(self, request):
            return None

    class Api(APIView):
        authentication_classes = (ByHeader,)
        throttle_classes = throttles

        def get(self, request):
            return Response({})

    return type("Api", (Api,), members).as_view()


ALL = AnonRateThrottle, UserRateThrottle, ScopedRateThrottle
ADA = {"headers": {"User": "ada"}}


def test_the_user_is_a_key_only_after_rest_frameworks_authentication(django_urls):
    from rest_framework.decorators import api_view

    by_user = limit("2/h", key="user")
    for view in api(), api().cls, api_view()(ok):
        with pytest.raises(TypeError, match="UserRateThrottle"):
            by_user(view)
    django_urls(a=api(get=by_user(lambda self, request: ok(request))))
    assert [served("/a", headers={"User": each}) for each in ("ada", "bob")] == [2, 2]
    django_urls(b=method_decorator(by_user, name="dispatch")(api().cls).as_view())
    with pytest.raises(TypeError, match="UserRateThrottle"):
        Client().get("/b", **ADA)


def test_a_denial_by_one_throttle_spends_nothing_of_the_others(django_urls):
    django_urls(a=api(*ALL), up=api(*ALL, throttle_scope="up"), b=api(*ALL, throttle_scope="free"))
    assert [served("/up", **ADA), served("/a", **ADA), served("/b")] == [1, 2, 2]
    assert used(
        Limit("throttle:user", "3/day").per("user:ada"),
        Limit("throttle:up", "1/h").per("user:ada"),
        Limit("throttle:user", "3/day").per("address:127.0.0.1"),
    ) == [3, 1, 2]


def habits(base):
    """What applications do with `UserRateThrottle`, as the members of a view."""

    class Tuned(base):
        def __init__(self, scope, rate):
            self.scope, self.rate = scope, rate
            super().__init__()

    class OwnSyntax(base):
        rate = "two"

        def parse_rate(self, rate):
            return 2, 600

    class PerUser(base):
        def allow_request(self, request, view):
            self.num_requests = 1
            return super().allow_request(request, view)

    class Replanned(base):
        def allow_request(self, request, view):
            self.scope = "up"
            self.rate = self.get_rate()
            self.num_requests, self.duration = self.parse_rate(self.rate)
            return super().allow_request(request, view)

    class Lenient(base):
        def throttle_failure(self):
            return True

    class Raising(base):
        def throttle_failure(self):
            raise PermissionDenied

    class Patient(base):
        def wait(self):
            return 77

    class Vague(base):
        def wait(self):
            return None

    class Testing(base):
        def allow_request(self, request, view):
            return True if self.rate is None else super().allow_request(request, view)

    def by_hand(view, request):
        allowed = [base().allow_request(request, view) for _ in range(2)]
        return HttpResponse(status=200 if all(allowed) else 202)

    def subclass(**members):
        return {"throttle_classes": [type("Throttle", (base,), members)]}

    classes = OwnSyntax, PerUser, Replanned, Lenient, Raising, Patient, Vague, Testing
    return {
        **{each.__name__: {"throttle_classes": [each]} for each in classes},
        "two of a class": {"get_throttles": lambda _: [Tuned("a", "4/h"), Tuned("b", "2/h")]},
        "by hand": {"get": by_hand},
        "by hand as well": {"get": by_hand, "throttle_classes": [base]},
        "no scope": subclass(scope=None, rate="2/h"),
        "no scope and no rate": subclass(scope=None),
        "no limit": subclass(scope="free"),
        "daily": subclass(rate="2/daily"),
        "hourly": subclass(rate="1/hourly"),
    }


@pytest.mark.parametrize("habit", list(habits(UserRateThrottle)))
def test_a_subclass_does_what_it_does_with_rest_frameworks_throttle(django_urls, habit):
    from rest_framework import throttling

    def answers(path):
        found = [Client(raise_request_exception=False).get(path, **ADA) for _ in range(5)]
        waits = [round(int(each.get("Retry-After", 0)), -1) for each in found]
        return [each.status_code for each in found], waits

    cache.clear()
    django_urls(ours=api(**habits(UserRateThrottle)[habit]))
    django_urls(theirs=api(**habits(throttling.UserRateThrottle)[habit]))
    assert answers("/ours") == answers("/theirs")


@pytest.mark.parametrize(
    ("members", "advice"),
    [
        ({"cache": None}, "CLIENT"),
        ({"timer": time.time}, "memory.advance"),
        ({"throttle_success": lambda self: True}, "charge_if"),
        ({"wait": lambda self: self.history[-1]}, "self.decision"),
        ({"charge_if": lambda status: True}, "as a method"),
    ],
)
def test_what_a_throttle_cannot_honour_is_refused_when_it_is_defined(members, advice):
    with pytest.raises((ImproperlyConfigured, TypeError), match=advice):
        type("Throttle", (UserRateThrottle,), members)


@pytest.mark.parametrize("status", [429, 420])
def test_a_throttle_sends_the_response_of_respond(django_urls, status):
    django_urls(a=api(*ALL, throttle_scope="up"))
    with changed(RESPOND=lambda *_: Response(status, "<p>", content_type="text/html")):
        answer = [Client().get("/a") for _ in range(2)][1]
    assert (answer.status_code, answer.content, answer["Content-Type"]) == (
        status,
        b"<p>",
        "text/html",
    )
    assert used(Limit("throttle:anon", "2/m").per("address:127.0.0.1")) == [1]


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
    with pytest.raises(ValueError, match="HTTP methods"):
        limit("1/h", methods=["GET", "PSOT"])
    with (
        override_settings(RATELIMITLY={"on_unavailable": "local"}),
        pytest.raises(ImproperlyConfigured, match="use ON_UNAVAILABLE"),
    ):
        get_judge()
    django_urls(a=limit("1/h", key="user")(ok))
    with pytest.raises(ImproperlyConfigured, match="AuthenticationMiddleware"):
        Client().get("/a")
