"""Limits as FastAPI dependencies."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, TypeVar, Unpack

from ratelimitly_core.checks import BadCost
from ratelimitly_core.web.check import ChargeIf
from ratelimitly_core.web.request import Request
from ratelimitly_core.web.response import Response
from ratelimitly_core.web.rules import BucketKinds, Rates, Rule, Stack
from ratelimitly_core.web.verdict import Verdict

from .._client.asynchronous import AsyncClient
from .._client.runners import run_async
from .._extras import needs_extra
from ._arguments import require_arguments, with_porting_advice
from ._asgi import App, Lifespan, ResponseWatch, refuse
from ._judge import AsyncJudge, note_in_stack
from ._keys import ConflictingHeaders
from ._limiter import BaseLimiter, IntegrationOptions, set_up

with needs_extra("fastapi"):
    from fastapi import Depends, FastAPI, HTTPException, params
    from fastapi.requests import HTTPConnection

    from ._fastapi_routes import Groups, ServedRoute, mount_path_of, routes_for, served_routes

__all__ = ["Limiter"]

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_REFUSALS = {
    "429": "A rate limit was reached",
    "503": "The service is overloaded, or could not check its rate limits",
}


class _Settings(IntegrationOptions, total=False):
    client: AsyncClient | None


class _Dependency(params.Depends):
    def __call__(self, endpoint: object) -> NoReturn:
        raise TypeError(
            "limiter.limit(...) is a dependency, not a decorator: write "
            "@app.get(path, dependencies=[limiter.limit(...)])"
        )

    @property
    def __signature__(self) -> NoReturn:
        """FastAPI reads this only if the dependency is taken for a function."""
        raise TypeError(
            "limiter.limit(...) is a dependency already, so leave Depends() out: write "
            "dependencies=[limiter.limit(...)]"
        )


class _Plan(NamedTuple):
    """For one route and method."""

    name: str
    kinds: BucketKinds
    groups: Groups


class _FastApiApplication:
    """What a limiter keeps for each application that it serves."""

    def __init__(self, **settings: Any) -> None:
        self.judge, self.naming = set_up(AsyncJudge, ("request",), **settings)
        self.routes: dict[int, list[ServedRoute]] = {}  # by the id of the route in the scope
        # By that id too, or by a `ServedRoute`'s if there are several, and by the method.
        self.plans: dict[tuple[int, str], _Plan] = {}


class _FastApiRequest(ResponseWatch):
    """One request's state."""

    __slots__ = ("application", "done", "plan", "replacement", "stack")

    plan: _Plan

    def __init__(self, application: _FastApiApplication, send: Any) -> None:
        super().__init__(application.judge, send, [])
        self.application = application
        self.stack: Stack | None = None
        self.done: tuple[Rule, ...] = ()
        # The application's own refusal, which is sent in place of its exception handler's.
        self.replacement: Response | None = None

    def follow(self, verdict: Verdict) -> None:
        note_in_stack(verdict, self.verdicts)
        if (refusal := verdict.refusal) is not None:
            if verdict._is_custom:
                self.replacement, self._plain_send = refusal, _discard
            detail = "Refused" if verdict._is_custom else None
            raise HTTPException(refusal.status, detail, dict(refusal.headers))


class Limiter(BaseLimiter[AsyncJudge]):
    """Makes dependencies that hold a FastAPI application's requests to limits.

    Settings go here or to `init_app`, which overrides them.

    Args:
        app: The application, unless `init_app` is called later.
        settings: The arguments of `ratelimitly.web.AsyncJudge` apart from `charge_if`, and two
            more. `address` finds the caller's address, and is `by_address()` by default. `prefix`
            separates the buckets of applications that share a store; it is not added to a `Limit`.
            `exempt_when` is given FastAPI's request.
    """

    _setting_names = _Settings.__annotations__

    @with_porting_advice
    def __init__(self, app: FastAPI | None = None, **settings: Unpack[_Settings]) -> None:
        super().__init__(settings)
        self._current: ContextVar[_FastApiRequest | None] = ContextVar("request", default=None)
        self._application: _FastApiApplication | None = None
        self._exempt: set[object] = set()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: FastAPI, **settings: Unpack[_Settings]) -> None:
        """Add the middleware that writes the headers, and the refusals to the OpenAPI document.

        If you replace `app.openapi`, do so first.
        """
        if not isinstance(app, FastAPI):
            raise TypeError(f"app must be a FastAPI, not {type(app).__name__}")
        application = _FastApiApplication(**self._merge(settings))
        self._add_judge(application.judge)
        self._application = application
        app.add_middleware(_Layer, self, application)
        # Innermost, so that a refusal which it sends gets the others' headers, such as CORS's.
        app.user_middleware.append(app.user_middleware.pop(0))
        plain_openapi = app.openapi
        app.openapi = lambda: self._describe(app, plain_openapi())  # type: ignore[method-assign]

    @property
    def judge(self) -> AsyncJudge:
        """The judge of the application last given, which has the statistics."""
        if self._application is None:
            raise RuntimeError("call limiter.init_app(app) first")
        return self._application.judge

    @with_porting_advice
    def limit(
        self,
        limits: Rates | Callable[..., Any],
        *,
        key: Callable[[Any], object] | Any = None,
        cost: int | Callable[[Any], Any] | Any = None,
        name: str | None = None,
        methods: str | Iterable[str] | None = None,
        charge_if: ChargeIf | None = None,
        override_defaults: bool = False,
    ) -> Any:
        """A dependency for a route, a WebSocket, a router or the application.

        Args:
            limits: A text with one or more rates, a `Limit`, a `Guard`, a list of those, or a
                `Check`. Or a dependency that returns one of them, or "exempt" to skip this limit.
                A text has a bucket for each route and caller. Without `key`, all share a `Limit`.
            key: What tells callers apart: a plain or async function of the request, or
                `Depends(...)` for one that needs the sign-in. For `None` or "" the address is used.
            cost: The tokens to take from each limit: a number, or a function or dependency.
            name: Replaces the route's name, so that routes with the same name, rate and kind of
                key share buckets.
            methods: The HTTP methods to limit. GET includes HEAD, and "UNSAFE" stands for POST,
                PUT, PATCH and DELETE.
            charge_if: A function of the response's status. The tokens are taken before the work,
                and given back unless it returns true. The service can't do that.
            override_defaults: Whether this replaces the limits of the routers and the application
                above it.
        """
        arguments: dict[str, Any] = {"limits": limits, "key": key, "cost": cost}
        if callable(limits):
            arguments["limits"] = Depends(limits)
        needs = {slot: it for slot, it in arguments.items() if isinstance(it, params.Depends)}
        for slot, argument in arguments.items():
            if slot in needs:
                arguments[slot] = _require_dependency(slot, argument.dependency)
            else:
                require_arguments(slot, argument, "request")
        require_arguments("charge_if", charge_if, "status")
        rule = Rule(
            **arguments,
            name=name,
            methods=methods,
            charge_if=charge_if,
            overrides=override_defaults,
        )
        self._add_rule(rule)
        return _Dependency(self._new_dependency(rule, needs), use_cache=False)

    def exempt(self, endpoint: _Endpoint) -> _Endpoint:
        """A decorator that frees a route from the limits of its routers and the application.

        Their dependencies, such as a sign-in, still run. The route's own limits still apply.
        """
        if not inspect.isroutine(endpoint):
            raise TypeError(f"exempt takes a route's function, not {type(endpoint).__name__}")
        self._exempt.add(inspect.unwrap(endpoint))
        return endpoint

    def reset(self, name: str | None = None) -> bool:
        """In a route: empty the buckets that this request was charged to, or those with this name.

        It is never awaited, and takes effect before the response is sent. Returns whether there
        were any and the store can empty them. The service can't.
        """
        if (state := self._current.get()) is None:
            raise RuntimeError(
                "reset() empties the current request's buckets, so call it in a route. To empty "
                "memory:// between tests, call ratelimitly.local.memory.reset()"
            )
        raw = state.stack.request.raw if state.stack else {}
        return state.judge._reset(raw, name, state.application.naming.prefix)

    # One request

    def _new_dependency(self, rule: Rule, needs: Mapping[str, params.Depends]) -> Any:
        async def rate_limit(connection: HTTPConnection, **values: object) -> None:
            state, stack = self._state_of(connection)
            # FastAPI's own cache would run it again for each set of security scopes.
            if rule in state.done or not (rules := state.plan.groups.get(rule, (rule,))):
                return
            state.done += rules
            results = {it.dependency: values[slot] for slot, it in needs.items()} if needs else None
            verdict = Verdict(stack.request, state.plan.name)
            choosing = stack.collect(state.plan.name, rules, results)
            await run_async(state.judge._judging.ask(verdict, choosing, state.verdicts))
            state.follow(verdict)

        keyword = inspect.Parameter.KEYWORD_ONLY
        defaults = {"watch": Depends(self._watch), **needs} if needs else {}
        signature = inspect.Signature(
            [
                inspect.Parameter("connection", keyword, annotation=HTTPConnection),
                *(inspect.Parameter(name, keyword, default=it) for name, it in defaults.items()),
            ]
        )
        vars(rate_limit).update(__signature__=signature, _ratelimitly_rule=(self, rule))
        return rate_limit

    async def _watch(self, connection: HTTPConnection) -> AsyncIterator[None]:
        """It comes before a limit's own dependencies. FastAPI throws their errors in."""
        state, stack = self._state_of(connection)
        try:
            yield
        except (ConflictingHeaders, BadCost) as error:  # only our own are put down to the caller
            if all(rule in state.done or not rules for rule, rules in state.plan.groups.items()):
                raise  # it is the route's
            verdict = Verdict(stack.request, state.plan.name)
            state.follow(await run_async(state.judge._judging.refuse_invalid(verdict, error)))
            raise HTTPException(400) from error  # shadow mode can't resume a dependency

    def _state_of(self, connection: HTTPConnection) -> tuple[_FastApiRequest, Stack]:
        if (state := self._current.get()) is None:
            raise RuntimeError("call limiter.init_app(app) before the application serves")
        if state.stack is None:
            plan = state.plan = self._plan_for(state.application, connection.scope)
            state.stack = Stack(plan.kinds, Request(connection.scope, connection), (connection,))
        return state, state.stack

    # Routes

    def _plan_for(self, application: _FastApiApplication, scope: Any) -> _Plan:
        declared, method = scope.get("route"), scope.get("method", "GET")
        overrides = getattr(scope["app"], "dependency_overrides", None)
        if not hasattr(declared, "dependant"):  # the files of `app.frontend` have no route
            mount = "" if scope.get("path_params") else mount_path_of(scope)
            return _Plan(f"GET {mount}/{{path}}", BucketKinds(application.naming), {})
        if (routes := application.routes.get(id(declared))) is None:
            routes = application.routes[id(declared)] = routes_for(scope)
        route, name = routes[0], id(declared)
        if len(routes) > 1:
            route = next((each for each in routes if each.is_hit_by(scope)), routes[-1])
            name = id(route)
        if overrides or (plan := application.plans.get((name, method))) is None:
            groups = self._groups_of(route, method, overrides or {})
            plan = _Plan(route.name, route.kinds(self, application.naming), groups)
            if not overrides:
                application.plans[name, method] = plan
        return plan

    def _groups_of(self, route: ServedRoute, method: str, overrides: Any) -> Groups:
        is_exempt = inspect.unwrap(route.context.endpoint) in self._exempt
        return route.groups(self, method, overrides, is_exempt)

    def _describe(self, app: FastAPI, document: dict[str, Any]) -> dict[str, Any]:
        for route in served_routes(app):
            paths = {} if route.mount else document.get("paths", {})
            for method in getattr(route.context, "methods", None) or ():
                operation = paths.get(route.context.path_format, {}).get(method.lower())
                groups = self._groups_of(route, method, {})
                if operation and any(groups[rule] and rule.covers(method) for rule in groups):
                    for status, description in _REFUSALS.items():
                        operation["responses"].setdefault(status, _refusal_document(description))
        return document


class _Layer:
    """Readies the client, and sees every response, also one that a route builds itself."""

    def __init__(self, app: App, limiter: Limiter, application: _FastApiApplication) -> None:
        self.app = app
        self._current = limiter._current
        self._application = application

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await Lifespan(self._application.judge._client, receive, send).run(self.app, scope)
            return
        state = _FastApiRequest(self._application, send)
        token = self._current.set(state)
        try:
            await state.run(self.app, scope, receive)
        finally:
            self._current.reset(token)
            # FastAPI's request leads back to `state.send`. Collecting that cycle, with all that
            # hangs on it, would cost more than the rest of our work.
            state.stack, state.verdicts = None, []
        if state.replacement is not None:
            await refuse(state.replacement, scope, receive, send)


async def _discard(message: object) -> None:
    pass


def _require_dependency(slot: str, function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"{slot}=Depends() needs its function")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation is parameter.empty is parameter.default:
            raise TypeError(
                f"FastAPI would take {parameter.name!r} from the query string: the {slot} "
                "function is a dependency, so annotate it, as in `request: Request`"
            )
    return function


def _refusal_document(description: str) -> dict[str, Any]:
    retry_after = {"description": "Seconds to wait before a retry", "schema": {"type": "integer"}}
    schema = {"type": "object", "properties": {"detail": {"type": "string"}}}
    return {
        "description": description,
        "headers": {"Retry-After": retry_after},
        "content": {"application/json": {"schema": schema}},
    }
