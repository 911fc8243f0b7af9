"""The Flask integration."""

import gc
import time
import weakref
from functools import wraps

import pytest
from flask import Blueprint, Flask, abort, g, request
from flask.views import MethodView
from werkzeug.exceptions import HTTPException

from ratelimitly import Guard, Limit
from ratelimitly.blocking import Client
from ratelimitly.web import Response, by_address, decision_of
from ratelimitly.web.flask import Limiter

from .helpers import client_options, used


@pytest.fixture
def client():
    with Client("memory://") as client:
        yield client


@pytest.fixture
def app():
    return Flask("shop")


@pytest.fixture
def limiter(app, client):
    return Limiter(
        app, client=client, on_unavailable="deny", default_limits="3/hour", rate_headers=True
    )


def statuses(app, count, path, method="GET", **options):
    browser = app.test_client()
    return [browser.open(path, method=method, **options).status_code for _ in range(count)]


def served(app, path, **options):
    return statuses(app, 6, path, **options).count(200)


def route(target, path, *decorators, **options):
    def view():
        return "ok"

    for decorator in reversed(decorators):
        view = decorator(view)
    target.add_url_rule(path, path.strip("/"), view, **options)


def signed_in(view):
    @wraps(view)
    def checked():
        g.user = request.headers.get("User") or abort(401)
        return view()

    return checked


def test_defaults_hold_for_each_route_unless_replaced_or_exempt(app, limiter):
    route(app, "/a")
    route(app, "/b")
    route(app, "/own", limiter.limit("5/hour"))
    route(app, "/both", limiter.limit("5/hour", override_defaults=False))
    route(app, "/free", signed_in, limiter.exempt)
    route(app, "/post", limiter.limit("1/hour", methods="post"), methods=["GET", "POST"])
    paths = ["/a", "/b", "/own", "/both", "/free", "/post"]
    assert [served(app, path, headers={"User": "ada"}) for path in paths] == [3, 3, 5, 3, 6, 3]
    assert served(app, "/post", method="POST") == 1
    assert statuses(app, 4, "/static/none") + statuses(app, 4, "/none") == [404] * 8
    with app.app_context():
        assert limiter.judge.statistics().granted == 18


def test_added_limits_all_apply_with_the_documented_buckets(app, limiter):
    shop, api = Blueprint("shop", "shop"), Limit("api", "9/hour")
    limiter.limit("8/hour", override_defaults=False)(shop)
    by_user = limiter.limit("5/hour; 6/day", key=lambda: g.user, override_defaults=False)
    route(shop, "/a", signed_in, by_user, limiter.limit(api, override_defaults=False))
    app.register_blueprint(shop)
    answer = app.test_client().get("/a", headers={"User": "ada"})
    assert answer.headers["X-RateLimit-Remaining"] == "2"
    by_ip = [each.per("address", "127.0.0.1") for each in Limit.many("shop.a", "3/hour; 8/hour")]
    by_key = [each.per("key", "ada") for each in Limit.many("shop.a", "5/hour; 6/day")]
    assert used(*by_ip, *by_key, api) == [1] * 5


def test_neighbouring_limits_are_one_request_to_the_service(app, cluster):
    with Client(**client_options(cluster)) as client:
        limiter = Limiter(app, client=client, on_unavailable="deny", default_limits="9/hour")
        route(app, "/a", limiter.limit("1/hour", override_defaults=False))
        route(app, "/b", limiter.limit("5/hour"), limiter.limit("1/hour", key=lambda: "ada"))
        assert statuses(app, 2, "/a") + statuses(app, 2, "/b") == [200, 429] * 2
    assert [len(each.resources) for each in cluster.replicas[0].charges] == [2, 2]


def test_a_request_that_misses_the_decorator_is_refused_before_the_work_or_never(app, limiter):
    @app.after_request
    def allow_any_origin(response):
        response.headers["Access-Control-Allow-Origin"] = "*"
        return response

    route(app, "/replaced", signed_in, limiter.limit("5/hour", key=lambda: g.user))
    route(app, "/added", signed_in, limiter.limit("5/hour", override_defaults=False))
    assert statuses(app, 5, "/replaced") == [401] * 5
    assert statuses(app, 3, "/added") == [401] * 3
    refused = app.test_client().get("/added")
    assert (refused.status_code, refused.headers["Access-Control-Allow-Origin"]) == (429, "*")


def test_a_sign_in_that_fails_in_a_later_before_request_counts(app, limiter):
    app.before_request(lambda: abort(401))
    route(app, "/default")
    route(app, "/own", limiter.limit("1/hour"))
    assert statuses(app, 4, "/default") == [401, 401, 401, 429]
    assert statuses(app, 2, "/own") == [401, 429]


def test_only_an_automatic_options_is_free(app, limiter):
    route(app, "/a", limiter.limit("1000/hour"))
    route(app, "/b")
    route(app, "/own", methods=["OPTIONS"])
    assert [served(app, path, method="OPTIONS") for path in ("/a", "/b", "/own")] == [6, 6, 3]


@pytest.mark.parametrize("path", ["/nowhere", "/gone"])
@pytest.mark.parametrize("caught", [404, HTTPException])
def test_a_limit_on_an_error_handler(app, limiter, path, caught):
    @app.errorhandler(caught)
    @limiter.limit("2/hour")
    def handle(error):
        return "handled", error.code

    app.get("/gone")(lambda: abort(404))
    assert statuses(app, 3, path) == [404, 404, 429]


def test_a_handlers_refusal_gives_back_nothing_of_the_route(app, limiter):
    app.register_error_handler(401, limiter.limit("0/hour")(lambda error: "never"))
    route(app, "/a", limiter.limit("2/hour"), signed_in)
    assert statuses(app, 2, "/a") + statuses(app, 1, "/a", headers={"User": "ada"}) == [429] * 3


def test_limits_that_count_different_requests_have_their_own_buckets(app, limiter):
    class Orders(MethodView):
        @limiter.limit("1/hour")
        def get(self):
            return "ok"

        @limiter.limit("1/hour")
        def post(self):
            return "ok"

    both = {"methods": ["GET", "POST"]}
    route(app, "/a", *(limiter.limit("1/hour", methods=each) for each in ("GET", "POST")), **both)
    route(app, "/b", limiter.limit("3/hour", methods="POST"), **both)
    app.add_url_rule("/c", view_func=Orders.as_view("c"))
    found = [
        served(app, path, method=each) for path in ("/a", "/b", "/c") for each in both["methods"]
    ]
    assert found == [1, 1, 3, 3, 1, 1]
    assert used(Limit("a", "1/hour").per("address", "127.0.0.1")) == [1]


def test_a_limit_made_for_each_request_applies_and_keeps_no_memory(app, limiter):
    class Key:
        def __call__(self):
            return "ada"

    def helper():
        return "ok"

    @app.get("/a")
    def view():
        keys.add(key := Key())
        return limiter.limit("2/hour", key=key)(helper)()

    keys = weakref.WeakSet()
    assert statuses(app, 3, "/a") == [200, 200, 429]
    gc.collect()
    assert not keys


def test_flask_limiters_config_is_honoured_or_refused(client):
    def configured(settings=(), **config):
        app = Flask("shop")
        app.config.update(config)
        Limiter(app, **dict(settings))
        route(app, "/a")
        return app

    needed = {"client": client, "on_unavailable": "deny"}
    assert served(configured(needed, RATELIMIT_DEFAULT="2/hour"), "/a") == 2
    assert served(configured(RATELIMIT_DEFAULT="2/hour", RATELIMIT_ENABLED="False"), "/a") == 6
    with pytest.raises(ValueError, match=r"RATELIMIT_KEY_PREFIX .* use prefix="):
        configured(needed, RATELIMIT_KEY_PREFIX="shop")
    configured({**needed, "shadow": True}, RATELIMIT_STRATEGY="fixed-window")


def test_a_default_that_is_configured_after_the_limiter_applies(app, client):
    Limiter(app, client=client, on_unavailable="deny")
    app.config["RATELIMIT_DEFAULT"] = "2/hour"
    route(app, "/a")
    assert served(app, "/a") == 2


def test_a_block_is_limited_as_a_function_and_the_handler_can_name_the_limit(app, limiter):
    with pytest.raises(TypeError, match="decorate that"), limiter.limit("1/hour"):
        pass
    block = limiter.limit("1/hour", name="mail")(lambda: "sent")
    app.get("/a")(lambda: block())

    @app.errorhandler(429)
    def refused(error):
        (limit,) = decision_of(request.environ).denied_by
        return f"{limit.name} {limit.rate}", 429

    assert [app.test_client().get("/a").text for _ in range(2)] == ["sent", "mail 1/hour"]


def test_a_reset_with_an_unknown_name_logs_the_known_ones(app, limiter, caplog):
    app.get("/a")(limiter.limit("2/hour", name="account")(lambda: [limiter.reset("acount")]))
    assert app.test_client().get("/a").json == [False]
    assert "reset('acount') found no limit" in caplog.text and "has 'account'" in caplog.text


def test_limits_on_both_sides_of_a_sign_in(app, limiter):
    by_user = limiter.limit("1/hour", key=lambda: g.user)
    route(app, "/a", limiter.limit("4/hour"), signed_in, by_user)
    assert statuses(app, 2, "/a", headers={"User": "ada"}) == [200, 429]
    assert statuses(app, 4, "/a") == [401, 401, 401, 429]


def test_blueprints_nest(app, limiter):
    outer, inner, free = (Blueprint(name, name) for name in ("outer", "inner", "free"))
    limiter.limit("4/hour")(outer)
    limiter.exempt(free)
    route(inner, "/a")
    route(free, "/b")
    route(free, "/c", limiter.limit("1/hour"))
    outer.register_blueprint(inner)
    outer.register_blueprint(free)
    app.register_blueprint(outer)
    assert [served(app, path) for path in ("/a", "/b", "/c")] == [4, 6, 1]


def test_async_and_class_based_views(app, limiter):
    @app.get("/async")
    @limiter.limit("1/hour")
    async def view():
        return "ok"

    class Orders(MethodView):
        @limiter.limit("5/hour")
        def get(self):
            return "ok"

        def post(self):
            return "ok"

    class Users(Orders):
        decorators = (limiter.limit("2/hour"),)

    app.add_url_rule("/orders", view_func=Orders.as_view("orders"))
    app.add_url_rule("/users", view_func=Users.as_view("users"))
    assert [served(app, path) for path in ("/async", "/orders", "/users")] == [1, 5, 2]
    assert served(app, "/orders", method="POST") == 3


def test_one_limiter_serves_each_application_of_a_factory(client):
    limiter, shop = Limiter(on_unavailable="deny"), Blueprint("shop", "shop")
    route(shop, "/a", limiter.limit("2/hour"))

    def create_app(**settings):
        app = Flask("shop")
        limiter.init_app(app, client=client, **settings)
        app.register_blueprint(shop)
        return app

    apps = [create_app(), create_app(), create_app(prefix="other:"), create_app(shadow=True)]
    assert [served(app, "/a") for app in apps] == [2, 0, 2, 6]


def test_refusals_reach_the_error_handlers(app, limiter, client):
    route(app, "/a", limiter.limit("1/hour", cost=lambda: int(request.args.get("n", 1))))
    for status in (400, 429, 503):
        app.register_error_handler(status, lambda error: ({"error": error.name}, error.code))
    answers = [app.test_client().get(path) for path in ("/a", "/a", "/a?n=x", "/a?n=70000")]
    client.close()
    answers.append(app.test_client().get("/a"))
    assert [(each.json["error"], each.headers.get("Retry-After")) for each in answers[1:]] == [
        ("Too Many Requests", "3600"),
        ("Bad Request", None),
        ("Bad Request", None),
        ("Service Unavailable", "1"),
    ]


def test_the_applications_own_refusal_is_sent_as_it_is(app, client):
    client.close()
    Limiter(
        app, client=client, on_unavailable=lambda *_: Response(299, "soon"), default_limits="1/s"
    )
    route(app, "/a")
    answer = app.test_client().get("/a")
    assert (answer.status_code, answer.text) == (299, "soon")


def test_no_key_picks_another_callers_bucket(app, limiter):
    keys = [None, lambda: request.json["a"], lambda: request.json["b"]]
    route(app, "/a", *(limiter.limit("1/hour", key=key) for key in keys), methods=["POST"])
    for peer, a, b in [("10.0.0.1", "10.0.0.2", "x"), ("10.0.0.2", "x", [1]), ("::1", None, "")]:
        options = {"json": {"a": a, "b": b}, "environ_base": {"REMOTE_ADDR": peer}}
        assert statuses(app, 2, "/a", "POST", **options) == [200, 429]


def test_the_limiters_own_key_and_address(app, client):
    limiter = Limiter(
        app,
        client=client,
        on_unavailable="deny",
        key=lambda: request.headers.get("User"),
        address=by_address(trusted_hops=1),
    )
    route(app, "/a", limiter.limit("1/hour", name="shared"))
    route(app, "/b", limiter.limit("1/hour", name="shared"))
    for name, value in [("User", "a"), ("User", "b"), ("X-Forwarded-For", "10.0.0.1"), ("A", "")]:
        assert [served(app, path, headers={name: value}) for path in ("/a", "/b")] == [1, 0]


@pytest.mark.parametrize(("chosen", "status"), [("5/mintue", 500), (None, 500), ("exempt", 200)])
def test_a_callbacks_mistake_is_the_applications_error(app, limiter, chosen, status):
    route(app, "/a", limiter.limit(lambda: chosen))
    assert statuses(app, 1, "/a") == [status]


def test_a_slow_view_trips_its_guard(app, limiter):
    @app.get("/a")
    @limiter.limit(Guard("backend", threshold_ms=10, min_sample_threshold=1))
    def view():
        time.sleep(0.02)
        return "ok"

    assert statuses(app, 2, "/a") == [200, 503]


async def later():
    return "1/s"


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda limiter: limiter.limit("5/mintue"), "mintue"),
        (lambda limiter: limiter.limit([]), "empty"),
        (lambda limiter: limiter.limit(5), "10/minute"),
        (lambda limiter: limiter.limit([f"{n}/s" for n in range(1, 41)]), "39 limits"),
        (lambda limiter: limiter.limit("1/s", cost=70_000), "cost"),
        (lambda limiter: limiter.limit("1/s", key="user"), "key must be a function"),
        (lambda limiter: limiter.limit("1/s", methods=[]), "HTTP methods"),
        (lambda limiter: limiter.limit("1/s", methods="PSOT"), "HTTP methods.*PSOT"),
        (lambda limiter: limiter.limit("1/s", key_func=str), "key=function"),
        (lambda limiter: Limiter(str, app=Flask("a")), r"write Limiter\(app, client="),
        (lambda limiter: limiter.limit(later), "no event loop"),
        (lambda limiter: limiter.limit("1/s")(MethodView), "decorators ="),
        (lambda limiter: limiter.init_app(Flask("a"), default_limits="x"), "rate 'x'"),
        (lambda limiter: limiter.init_app(Flask("a"), storage_uri="x"), "storage_uri"),
        (lambda limiter: Limiter(lambda: "key"), "pass key= by name"),
        (lambda limiter: Limiter(Flask("a"), client=None), "on_unavailable"),
    ],
)
def test_mistakes_fail_at_start_up(limiter, mistake, text):
    with pytest.raises((TypeError, ValueError), match=text):
        mistake(limiter)


def test_a_limiter_without_an_application_passes_nothing(app):
    route(app, "/a", Limiter().limit("1/s"))
    assert statuses(app, 1, "/a") == [500]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"storage_uri": "redis://"}, "'storage_uri' is not a setting: use .*client"),
        ({"rate_header": True}, "is not a setting: use rate_headers$"),
        ({"client": Client}, r"not its class: pass Client\(\)"),
        ({"address": by_address}, r"what by_address\(\) returns"),
        ({"key": by_address()}, r"like `lambda: \.\.\.`, not key\(request\)"),
        ({"default_limits": lambda request: "1/s"}, "default_limits must be a function like"),
        ({"shadow": "maybe"}, "shadow must be True or False"),
    ],
)
def test_a_mistaken_setting_fails_at_start_up_and_names_the_fix(app, client, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Limiter(app, **{"client": client, "on_unavailable": "deny", **settings})


@pytest.mark.parametrize(("shadow", "second"), [("False", 429), ("0", 429), (" true", 200)])
def test_a_switch_may_be_text_from_the_environment(app, client, shadow, second):
    Limiter(app, client=client, on_unavailable="deny", default_limits="1/hour", shadow=shadow)
    app.get("/a")(lambda: "ok")
    assert statuses(app, 2, "/a") == [200, second]
