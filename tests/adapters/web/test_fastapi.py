"""The FastAPI integration."""

import asyncio
import json

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Security, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse

from ratelimitly import Guard, Limit
from ratelimitly.asyncio import Client
from ratelimitly.web import Response, by_header
from ratelimitly.web.fastapi import Limiter

from .helpers import ask_asgi as ask
from .helpers import client_options, messages_from, scope_for, used
from .test_asgi import CONNECT, served

PLAN = Limit("plan", "2/hour")


@pytest.fixture
def client():
    client = Client("memory://")
    yield client
    client.close()


@pytest.fixture
def app():
    return FastAPI()


@pytest.fixture
def limiter(app, client):
    return Limiter(app, client=client, on_unavailable="deny", rate_headers=True)


def statuses(app, count, path, **options):
    return [ask(app, path, **options).status for _ in range(count)]


def route(target, path, *dependencies, **options):
    @target.api_route(path, dependencies=dependencies, **options)
    async def endpoint():
        return PlainTextResponse("ok")

    return endpoint


async def current_user(user: str | None = Header(None)):
    if user is None:
        raise HTTPException(401)
    return user


async def plan_limits(user: str = Depends(current_user)):
    return "exempt" if user == "root" else PLAN.per(user)


def user(name):
    return [("User", name)]


def test_limits_follow_the_signed_in_user_and_headers_reach_any_response(app, limiter):
    route(app, "/a", limiter.limit(plan_limits))
    answers = [ask(app, "/a", headers=user("ada")) for _ in range(3)]
    assert [(each.status, each.headers["x-ratelimit-remaining"]) for each in answers] == [
        (200, "1"),
        (200, "0"),
        (429, "0"),
    ]
    assert json.loads(answers[2].body) == {"detail": "Too Many Requests"}
    assert [value for name, value in answers[2].header_list if name == "retry-after"] == ["3600"]
    assert statuses(app, 3, "/a", headers=user("root")) == [200] * 3
    statistics = limiter.judge.statistics()
    assert (statistics.granted, statistics.refused, statistics.exempt) == (2, 1, 3)


def test_all_levels_apply_with_the_documented_buckets(client):
    limiter = Limiter(client=client, on_unavailable="deny")
    app = FastAPI(dependencies=[limiter.limit("9/hour")])
    limiter.init_app(app)
    router = APIRouter(dependencies=[limiter.limit("8/hour", name="orders")])
    route(router, "/orders/{id}", limiter.limit(plan_limits))
    app.include_router(router, prefix="/v1", dependencies=[limiter.limit("7/hour", methods="PUT")])
    app.include_router(router, prefix="/v2")
    for version in ("v1", "v2"):
        assert ask(app, f"/{version}/orders/5", headers=user("ada")).status == 200
    shared = Limit("orders", "8/hour").per("address", "192.0.2.1"), PLAN.per("ada")
    own = [Limit(f"GET /{each}/orders/{{id}}", "9/hour") for each in ("v1", "v2")]
    assert used(*[each.per("address", "192.0.2.1") for each in own], *shared) == [1, 1, 2, 2]


def test_neighbouring_limits_are_one_request_to_the_service(cluster):
    client = Client(**client_options(cluster))
    limiter = Limiter(client=client, on_unavailable="deny")
    limiter.init_app(app := FastAPI(dependencies=[limiter.limit("9/hour")]))
    route(app, "/a", limiter.limit("1/hour", key=by_header("User")), limiter.limit(PLAN))
    assert statuses(app, 2, "/a") == [200, 429]
    assert [len(each.resources) for each in cluster.replicas[0].charges] == [3]
    client.close()


def test_a_denial_by_one_limit_spends_nothing_of_another(app, limiter):
    route(app, "/a", limiter.limit("3/hour"), limiter.limit(plan_limits))
    assert statuses(app, 4, "/a", headers=user("ada")) == [200, 200, 429, 429]
    assert statuses(app, 2, "/a", headers=user("bob")) == [200, 429]


def test_failed_sign_ins_and_invalid_requests_still_count(app, limiter):
    async def sized(n: int):
        return PLAN.cost(n)

    route(app, "/a", limiter.limit("2/hour"), limiter.limit(plan_limits))
    route(app, "/b", limiter.limit("2/hour"), limiter.limit(sized))
    assert statuses(app, 3, "/a") == [401, 401, 429]
    assert statuses(app, 3, "/b", query="n=x") == [422, 422, 429]


def test_what_a_caller_sends_is_400_and_not_500(app, limiter):
    async def sized(n: int):
        return PLAN.cost(n)

    async def cost(request):
        return int(request.query_params["n"])

    route(app, "/a", limiter.limit(sized))
    route(app, "/b", limiter.limit("5/hour", key=by_header("User"), cost=cost))
    assert ask(app, "/a", query="n=70000").status == 400
    assert [ask(app, "/b", query=f"n={n}").status for n in ("x", -1, 5, 1)] == [400, 400, 200, 429]
    assert ask(app, "/b", query="n=1", headers=user("a") + user("b")).status == 400


@pytest.mark.parametrize("choose", [lambda: "5/mintue", lambda: Limit("a", "x"), lambda: None])
def test_a_dependencys_mistake_is_the_applications_error(app, limiter, choose):
    route(app, "/a", limiter.limit(choose))
    with pytest.raises((TypeError, ValueError)):
        ask(app, "/a")


def test_overriding_the_last_limit_leaves_the_others_in_force(app, limiter):
    route(app, "/a", limiter.limit("1/hour"), last := limiter.limit(plan_limits))
    app.dependency_overrides[last.dependency] = lambda: None
    assert statuses(app, 2, "/a") == [200, 429]


def test_an_exempt_route_keeps_its_own_limit(client):
    limiter = Limiter(client=client, on_unavailable="deny")
    limiter.init_app(app := FastAPI(dependencies=[limiter.limit("1/hour")]))
    router = APIRouter(dependencies=[limiter.limit("1/day")])
    for target in app, router:
        limiter.exempt(route(target, "/a", limiter.limit("2/hour")))
    app.include_router(router, prefix="/v1", dependencies=[limiter.limit("1/minute")])
    assert statuses(app, 3, "/a") == statuses(app, 3, "/v1/a") == [200, 200, 429]


def test_slowapis_key_func_is_refused_with_the_fix(limiter):
    for call in Limiter, limiter.limit:
        with pytest.raises(TypeError, match="key=function"):
            call(key_func=str)


def test_exempt_routes_and_the_openapi_document(app, limiter):
    router = APIRouter(dependencies=[limiter.limit("1/hour")])
    route(router, "/a", responses={503: {"description": "mine"}})
    route(router, "/b")
    limiter.exempt(route(router, "/health"))
    app.include_router(router, prefix="/v1")
    route(app, "/plain")
    assert statuses(app, 2, "/v1/health") + statuses(app, 2, "/v1/a") == [200, 200, 200, 429]
    paths = json.loads(ask(app, "/openapi.json").body)["paths"]
    responses = {path: each["get"]["responses"] for path, each in paths.items()}
    assert {path: sorted(each) for path, each in responses.items()} == {
        "/v1/a": ["200", "429", "503"],
        "/v1/b": ["200", "429", "503"],
        "/v1/health": ["200"],
        "/plain": ["200"],
    }
    assert responses["/v1/a"]["503"] == {"description": "mine"}
    assert "Retry-After" in responses["/v1/b"]["429"]["headers"]


def hidden(app):
    return lambda scope, receive, send: app(scope, receive, send)


@pytest.mark.parametrize("wrap", [lambda app: app, CORSMiddleware, hidden])
@pytest.mark.parametrize("has_own_limiter", [False, True])
def test_mounted_applications_have_their_own_buckets(app, limiter, client, wrap, has_own_limiter):
    for prefix in ("/v1", "/v2"):
        app.mount(prefix, wrap(inner := FastAPI()))
        own = Limiter(inner, client=client, on_unavailable="deny") if has_own_limiter else limiter
        route(inner, "/a", own.limit("1/hour"))
    assert statuses(app, 2, "/v1/a") + statuses(app, 2, "/v2/a") == [200, 429] * 2
    assert used(Limit("GET /v2/a", "1/hour").per("address", "192.0.2.1")) == [1]


def test_each_mount_of_one_application_has_buckets_that_no_caller_can_vary(app, limiter):
    route(inner := FastAPI(), "/a", limiter.limit("1/hour"))
    for prefix in ("/v1", "/v2", "/t/{tenant}"):
        app.mount(prefix, inner)
    paths = ["/v1/a", "/v2/a", "/t/x/a", "/t/y/a", "/v1/a"]
    assert [ask(app, path).status for path in paths] == [200, 200, 200, 429, 429]


def test_a_key_may_need_the_sign_in(app, limiter):
    async def sign_in(request: Request, user: str = Depends(current_user)):
        request.state.user = user

    async def user_key(request: Request, _=Depends(sign_in)):  # noqa: B008
        return request.state.user

    async def size(n: int = 1):
        return n

    route(app, "/a", limiter.limit("2/hour", key=Depends(user_key), cost=Depends(size)))
    assert statuses(app, 3, "/a", headers=user("ada")) == [200, 200, 429]
    assert statuses(app, 2, "/a", headers=user("bob"), query="n=2") == [200, 429]
    assert ask(app, "/a").status == 401
    assert used(Limit("GET /a", "2/hour").per("key", "ada")) == [2]


def test_a_flood_is_refused_before_the_sign_in_runs(app, limiter):
    def sign_in():
        attempts.append(1)
        raise HTTPException(401)

    attempts = []
    route(app, "/a", limiter.limit("2/hour"), limiter.limit("9/hour", key=Depends(sign_in)))
    assert (statuses(app, 4, "/a"), len(attempts)) == ([401, 401, 429, 429], 2)


def test_a_limit_under_two_security_scopes_is_charged_once(app, limiter):
    limited = limiter.limit(plan_limits)

    async def guarded(_=limited):
        pass

    route(app, "/a", Security(guarded, scopes=["read"]), Security(guarded, scopes=["write"]))
    assert statuses(app, 3, "/a", headers=user("ada")) == [200, 200, 429]


@pytest.mark.skipif(not hasattr(FastAPI, "frontend"), reason="this FastAPI has no frontend")
def test_a_frontend_is_served_under_the_applications_limit(client, tmp_path):
    (tmp_path / "index.html").write_text("hello")
    limiter = Limiter(client=client, on_unavailable="deny")
    limiter.init_app(app := FastAPI(dependencies=[limiter.limit("2/hour")]))
    app.frontend("/", directory=tmp_path)
    assert [ask(app, "/").body, *statuses(app, 2, "/index.html")] == [b"hello", 200, 429]


def test_override_defaults_replaces_only_what_is_above(client):
    def wide(rate, **options):
        return limiter.limit(rate, override_defaults=True, **options)

    limiter = Limiter(client=client, on_unavailable="deny")
    limiter.init_app(app := FastAPI(dependencies=[limiter.limit("1/hour")]))
    router, other = (
        APIRouter(dependencies=[limiter.limit("2/hour")]),
        APIRouter(dependencies=[wide("3/hour")]),
    )
    route(app, "/direct", wide("4/hour"))
    route(router, "/plain")
    route(router, "/wide", wide("4/hour"))
    route(router, "/siblings", limiter.limit("3/hour"), wide("4/hour"), wide("5/day"))
    route(router, "/post", wide("4/hour", methods="POST"))
    route(other, "/inherited")
    route(other, "/own", wide("4/hour"))
    app.include_router(router, dependencies=[limiter.limit("1/day")])
    app.include_router(other)
    paths = ["/direct", "/plain", "/wide", "/siblings", "/post", "/inherited", "/own"]
    assert [statuses(app, 5, path).count(200) for path in paths] == [4, 1, 4, 3, 1, 3, 4]


def test_a_plain_function_can_reset_by_name(app, limiter):
    @app.get("/a", dependencies=[limiter.limit("1/hour", name="own"), limiter.limit(PLAN)])
    def in_a_thread():
        return limiter.reset("own")

    assert [ask(app, "/a").body[:4] for _ in range(3)] == [b"true", b"true", b'{"de']


def test_a_websocket_handshake_is_limited(app, limiter):
    router = APIRouter(dependencies=[limiter.limit("1/hour")])

    @router.websocket("/chat")
    async def chat(socket: WebSocket):
        await socket.accept()

    app.include_router(router, prefix="/v1")
    extensions = {"extensions": {"websocket.http.response": {}}}
    scopes = [{**scope_for("/v1/chat", kind="websocket"), **extensions} for _ in range(2)]
    accept, refusal = (asyncio.run(messages_from(app, each, CONNECT))[0] for each in scopes)
    assert (b"x-ratelimit-remaining", b"0") in accept["headers"]
    assert refusal["status"] == 429


def test_refusals_reach_exception_handlers(app, limiter, client):
    route(app, "/a", limiter.limit("0/hour"))
    app.add_exception_handler(503, lambda request, error: PlainTextResponse("later", 503))
    client.close()
    answer = ask(app, "/a")
    assert (answer.body, answer.headers["retry-after"]) == (b"later", "1")


def test_respond_replaces_a_refusal(app, client):
    limiter = Limiter(
        app, client=client, on_unavailable="deny", respond=lambda *_: Response(420, "calm")
    )
    route(app, "/a", limiter.limit("0/hour"))
    answer = ask(app, "/a")
    assert (answer.status, answer.body) == (420, b"calm")


def test_a_slow_route_trips_its_guard(app, limiter):
    @app.get("/a", dependencies=[limiter.limit(Guard("db", 10, min_sample_threshold=1))])
    async def slow():
        await asyncio.sleep(0.02)

    assert statuses(app, 2, "/a") == [200, 503]


def test_the_servers_are_looked_up_at_start_up(app, cluster):
    Limiter(app, client=(client := Client(**client_options(cluster))), on_unavailable="deny")

    async def main():
        async with served(app):
            return client.statistics().endpoints

    assert asyncio.run(main()) == 1


def test_mistakes_fail_at_start_up(limiter, client):
    def annotated(request: Request):
        return "1/s"

    limiter.limit(annotated)
    with pytest.raises(TypeError, match="query string"):
        limiter.limit(lambda request: "1/s")
    with pytest.raises(TypeError, match="on_unavailable"):
        Limiter(FastAPI(), client=client)


def test_a_limiter_without_an_application_passes_nothing(app):
    route(app, "/a", Limiter().limit("1/s"))
    with pytest.raises(RuntimeError, match="init_app"):
        ask(app, "/a")


def test_slowapis_habits_name_the_fix(limiter):
    with pytest.raises(TypeError, match="not a decorator"):
        limiter.limit("1/s")(current_user)
    with pytest.raises(TypeError, match="lambda request: "):
        limiter.limit("1/s", key=lambda: "ada")
    with pytest.raises(TypeError, match=r"leave Depends\(\) out"):
        route(FastAPI(), "/a", Depends(limiter.limit("1/s")))


def test_a_refusal_before_a_sign_in_passes_handlers_and_other_middleware(app, client):
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    limiter = Limiter(app, client=client, on_unavailable="deny")
    app.add_exception_handler(429, lambda request, error: PlainTextResponse("later", 429))
    route(app, "/a", limiter.limit("1/hour"), Depends(current_user), limiter.limit("9/hour"))
    first, second = (ask(app, "/a", headers=[("Origin", "http://shop")]) for _ in range(2))
    assert (first.status, second.status, second.body) == (401, 429, b"later")
    assert second.headers["retry-after"] == "3600"
    assert second.headers["access-control-allow-origin"] == "*"


def test_a_dependency_that_crashes_still_counts(app, limiter):
    async def crash():
        raise KeyError

    route(app, "/a", limiter.limit("1/hour"), Depends(crash), limiter.limit("9/hour"))
    with pytest.raises(KeyError):
        ask(app, "/a")
    assert ask(app, "/a").status == 429
