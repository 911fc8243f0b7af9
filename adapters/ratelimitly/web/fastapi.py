"""Limits as FastAPI dependencies.

FastAPI runs a route's dependencies one after another. Each of ours adds its limits to the request's
question, and the last of them asks it. If some other dependency ends the request before that, as a
failed sign-in does, our middleware asks about the limits that were reached before it lets the
response out. A dependency with `yield` could do that too, but costs more than a decision does.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from inspect import isawaitable
from typing import Any, NamedTuple, NoReturn, TypeVar, Unpack

from ratelimitly_core.checks import BadCost
from ratelimitly_core.web.check import is_exempt
from ratelimitly_core.web.judging import OnUnavailable
from ratelimitly_core.web.request import Request
from ratelimitly_core.web.response import Response
from ratelimitly_core.web.verdict import Verdict

from .._client.asynchronous import AsyncClient
from .._client.runners import run_async
from .._extras import needs_extra
from ._arguments import require_known
from ._asgi import App, Lifespan, refuse, watched
from ._judge import AsyncJudge
from ._keys import ConflictingHeaders
from ._rules import Question, Rates, Rule, Site, SiteOptions

with needs_extra("fastapi"):
    from fastapi import Depends, FastAPI, HTTPException, params
    from fastapi.requests import HTTPConnection
    from fastapi.routing import iter_route_contexts
    from starlette.middleware.exceptions import ExceptionMiddleware
    from starlette.routing import Match

__all__ = ["Limiter"]

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])
_REFUSALS = {
    "429": "A rate limit was reached",
    "503": "The service is overloaded, or could not check its rate limits",
}


class _Settings(SiteOptions, total=False):
    client: AsyncClient
    on_unavailable: OnUnavailable


class _Dependency(params.Depends):
    def __call__(self, endpoint: object) -> NoReturn:
        raise TypeError(
            "limiter.limit(...) is a dependency, not a decorator: write "
            "@app.get(path, dependencies=[limiter.limit(...)])"
        )


class _Route(NamedTuple):
    route: Any  # as it is served: with the prefix and dependencies of the routers above it
    name: str
    rules: frozenset[Rule]
    is_exempt: bool


class _Application:
    """What a limiter keeps for each application that it serves."""

    def __init__(self, app: FastAPI, *, address: Any = None, prefix: str = "", **options: Any):
        self.app = app
        self.judge = AsyncJudge(**options)
        self.site = Site(address, prefix)
        # By the id of the route that the scope names. A router can be included more than once.
        self.routes: dict[int, list[_Route]] = {}


class _RequestState:
    """One request's state."""

    def __init__(self, application: _Application, scope: Any, send: Any) -> None:
        self.application = application
        self.scope = scope
        self.verdicts: list[Verdict] = []
        self.question: Question | None = None
        self.is_exempt = False
        self.awaited: set[Rule] = set()
        # A refusal that the middleware sends in place of the application's response.
        self.replacement: Response | HTTPException | None = None
        self._plain_send = self._send = send

    def follow(self, verdict: Verdict) -> None:
        self.verdicts.append(verdict)
        if verdict.refusal or verdict._decisions or verdict.is_timing:
            self._send = watched(self._plain_send, self.application.judge, self.verdicts)
        if (refusal := verdict.refusal) is not None:
            self.replacement = refusal if verdict._is_custom else None
            detail = "Refused" if verdict._is_custom else None
            raise HTTPException(refusal.status, detail, dict(refusal.headers))

    async def refuse_invalid(self, error: ValueError | OverflowError) -> None:
        judging = self.application.judge._judging
        self.follow(await run_async(judging.refuse_invalid(Request(self.scope), error)))

    async def ask_late(self) -> None:
        """The request is ending before its last limit was reached."""
        if self.question:
            limits = self.question.take()
            try:
                self.follow(await self.application.judge.decide(self.scope, lambda _: limits))
            except HTTPException as refusal:
                self.replacement = self.replacement or refusal

    async def send(self, message: Any) -> None:
        if self.awaited:
            await self.ask_late()
        if self.replacement is None:
            await self._send(message)

    async def send_replacement(self, receive: Any) -> None:
        replacement, scope = self.replacement, self.scope
        if isinstance(replacement, Response):
            await refuse(replacement, scope, receive, self._plain_send)
        elif replacement is not None:

            async def fail(*_: object) -> None:
                raise replacement

            handled = ExceptionMiddleware(fail, scope["app"].exception_handlers)
            await handled(scope, receive, self._send)


class Limiter:
    """Makes dependencies that hold requests to limits.

    Settings go here or to `init_app`, which overrides them. `client` and `on_unavailable` are
    required in one of the two.
    """

    def __init__(self, app: FastAPI | None = None, **settings: Unpack[_Settings]) -> None:
        require_known(settings, _Settings.__annotations__)
        self._settings = settings
        self._state_key = f"ratelimitly.fastapi.{id(self)}"
        self._application: _Application | None = None
        self._rules: dict[object, Rule] = {}
        self._exempt: set[object] = set()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: FastAPI, **settings: Unpack[_Settings]) -> None:
        """Add the middleware that writes the headers, and the refusals to the OpenAPI document."""
        if not isinstance(app, FastAPI):
            raise TypeError(f"app must be a FastAPI, not {type(app).__name__}")
        require_known(settings, _Settings.__annotations__)
        merged: dict[str, Any] = {**self._settings, **settings}
        application = _Application(app, **merged)
        for rule in self._rules.values():
            application.judge._require_sendable(rule.fixed)
        self._application = application
        app.add_middleware(_Layer, application, self._state_key)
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

    def limit(
        self,
        limits: Rates | Callable[..., Any],
        *,
        key: Callable[[Any], object] | None = None,
        cost: int | Callable[[Any], Any] | None = None,
        name: str | None = None,
        methods: str | Iterable[str] | None = None,
    ) -> Any:
        """A dependency for a route, a router or the application.

        `limits` is fixed, or is itself a dependency. `key` and `cost` are functions of the request.
        A rate has a bucket for each route and `key`, and routes with the same `name` share them.
        """
        rule = Rule(limits, key=key, cost=cost, name=name, methods=methods)
        rule.require_arguments("request", is_dependency=True)
        if self._application is not None:
            self.judge._require_sendable(rule.fixed)
        dependency = self._new_chooser(rule) if rule.choose else self._new_dependency(rule)
        self._rules[dependency] = rule
        return _Dependency(dependency)

    def exempt(self, endpoint: _Endpoint) -> _Endpoint:
        """A decorator that frees a route from this limiter's limits, wherever they were given."""
        if not inspect.isroutine(endpoint):
            raise TypeError(f"exempt takes a route's function, not {type(endpoint).__name__}")
        self._exempt.add(inspect.unwrap(endpoint))
        return endpoint

    # One request

    def _new_dependency(self, rule: Rule) -> Callable[..., Any]:
        async def rate_limit(connection: HTTPConnection) -> None:
            await self._add(self._state_of(connection.scope), connection, rule, None)

        return rate_limit

    async def _watch(self, connection: HTTPConnection) -> AsyncIterator[_RequestState]:
        """It comes before a function that chooses limits. FastAPI throws that one's errors in."""
        state = self._state_of(connection.scope)
        try:
            yield state
        except ValueError as error:
            if state.awaited and _is_bad_request(error):
                await state.refuse_invalid(error)
                raise HTTPException(400) from error  # shadow mode can't resume a dependency
            raise

    def _new_chooser(self, rule: Rule) -> Callable[..., Any]:
        assert rule.choose is not None
        for parameter in inspect.signature(rule.choose).parameters.values():
            if parameter.annotation is parameter.empty is parameter.default:
                raise TypeError(
                    f"FastAPI would take {parameter.name!r} from the query string: the limits "
                    "function is a dependency, so annotate it, as in `request: Request`"
                )
        watch, choose = Depends(self._watch), Depends(rule.choose)

        async def rate_limit(
            connection: HTTPConnection, state: Any = watch, chosen: Any = choose
        ) -> None:
            await self._add(state, connection, rule, chosen)

        return rate_limit

    def _state_of(self, scope: Any) -> _RequestState:
        state: _RequestState | None = scope.get(self._state_key)
        if state is None:
            raise RuntimeError("call limiter.init_app(app) before the application serves")
        if state.question is None:
            route = self._route_of(state.application, scope)
            state.scope = scope  # a middleware on the way may have made a copy
            state.question = Question(state.application.site, route.name, scope)
            state.is_exempt = route.is_exempt
            overrides = getattr(scope["app"], "dependency_overrides", None)
            state.awaited = set(
                self._rules_of(route.route, overrides) if overrides else route.rules
            )
        return state

    async def _add(
        self, state: _RequestState, connection: HTTPConnection, rule: Rule, chosen: object
    ) -> None:
        question, scope = state.question, connection.scope
        assert question is not None
        kind = question.kind_of(rule)
        if rule.covers(scope.get("method", "GET")) and not (state.is_exempt or is_exempt(chosen)):
            try:
                key = await _awaited(rule.key(connection)) if rule.key else None
                cost = await _awaited(rule.cost(connection)) if callable(rule.cost) else rule.cost
                question.add(rule, chosen, kind, key, cost)
            except (ValueError, OverflowError) as error:
                await state.refuse_invalid(error)
        state.awaited.discard(rule)
        if not state.awaited:
            limits = question.take()
            state.follow(await state.application.judge.decide(scope, lambda _: limits))

    # Routes

    def _route_of(self, application: _Application, scope: Any) -> _Route:
        declared = scope["route"]
        if id(declared) not in application.routes:
            for app in (application.app, scope["app"]):  # which differ behind an opaque mount
                found = [each for it, each in self._walk(app.routes, "") if it is declared]
                if found:
                    break
            # An included router's WebSocket routes are copies, and complete as they are.
            application.routes[id(declared)] = found or [self._read_route(declared, "")]
        *others, last = application.routes[id(declared)]
        for other in others:
            if other.route.matches(scope)[0] == Match.FULL:
                return other
        return last

    def _walk(self, routes: Sequence[Any], mount: str) -> Iterator[tuple[object, _Route]]:
        for route in iter_route_contexts(routes):
            if getattr(route, "dependant", None):
                yield route.original_route, self._read_route(route, mount)
            else:
                yield from self._walk(getattr(route, "routes", ()), mount + (route.path or ""))

    def _read_route(self, route: Any, mount: str) -> _Route:
        methods = ",".join(sorted(getattr(route, "methods", None) or ["WEBSOCKET"]))
        endpoint = getattr(route, "endpoint", None)
        return _Route(
            route,
            f"{methods} {mount}{getattr(route, 'path', '')}",
            frozenset(self._rules_of(route, {})),
            endpoint is not None and inspect.unwrap(endpoint) in self._exempt,
        )

    def _rules_of(self, route: Any, overrides: Mapping[object, object]) -> Iterator[Rule]:
        """The rules that are sure to run for a route: a test's override may replace some."""
        pending = list(route.dependant.dependencies) if hasattr(route, "dependant") else []
        while pending:
            dependant = pending.pop()
            if dependant.call not in overrides:
                pending += dependant.dependencies
                if dependant.call in self._rules:
                    yield self._rules[dependant.call]

    def _describe(self, app: FastAPI, document: dict[str, Any]) -> dict[str, Any]:
        for route in iter_route_contexts(app.routes):
            found = self._read_route(route, "") if getattr(route, "dependant", None) else None
            operations = document.get("paths", {}).get(route.path_format, {})
            for method in route.methods or ():
                operation = operations.get(method.lower())
                is_limited = found and any(rule.covers(method) for rule in found.rules)
                if operation and found and is_limited and not found.is_exempt:
                    for status, description in _REFUSALS.items():
                        operation["responses"].setdefault(status, _refusal_document(description))
        return document


class _Layer:
    """Readies the client, and sees every response, also one that a route builds itself."""

    def __init__(self, app: App, application: _Application, state_key: str) -> None:
        self.app = app
        self._application = application
        self._state_key = state_key

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        judge = self._application.judge
        if scope["type"] == "lifespan":
            await Lifespan(judge._client, receive, send).run(self.app, scope)
            return
        state = scope[self._state_key] = _RequestState(self._application, scope, send)
        try:
            await self.app(scope, receive, state.send)
        except Exception:
            if not state.question:
                raise
            await state.ask_late()
            if state.replacement is None:
                raise
        finally:
            for verdict in state.verdicts:
                if verdict.is_timing:
                    await judge.finish(verdict)
        if state.replacement is not None:
            await state.send_replacement(receive)


async def _awaited(returned: Any) -> Any:
    return await returned if isawaitable(returned) else returned


def _is_bad_request(error: ValueError) -> bool:
    """Any dependency may have raised it, so only errors of our own are put down to the caller."""
    return isinstance(error, ConflictingHeaders | BadCost)


def _refusal_document(description: str) -> dict[str, Any]:
    retry_after = {"description": "Seconds to wait before a retry", "schema": {"type": "integer"}}
    schema = {"type": "object", "properties": {"detail": {"type": "string"}}}
    return {
        "description": description,
        "headers": {"Retry-After": retry_after},
        "content": {"application/json": {"schema": schema}},
    }
