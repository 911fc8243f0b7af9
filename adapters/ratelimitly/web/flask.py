"""Limits for a Flask application's routes and blueprints."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from inspect import iscoroutinefunction, unwrap
from typing import Any, NamedTuple, NoReturn, TypeVar, Unpack
from weakref import WeakKeyDictionary

from ratelimitly_core.web.check import ChargeIf
from ratelimitly_core.web.request import Request
from ratelimitly_core.web.response import render
from ratelimitly_core.web.rules import BucketKinds, Rates, Rule, Stack
from ratelimitly_core.web.verdict import Verdict, headers_of

from .._client.sync import SyncClient
from .._extras import needs_extra
from ._arguments import require_arguments, with_porting_advice
from ._decorated import Mark, View, decorate, marks_on, wrapping_of
from ._flask_config import with_config
from ._judge import Judge
from ._limiter import BaseLimiter, IntegrationOptions, require_plain_functions, set_up

with needs_extra("flask"):
    import flask
    from werkzeug.exceptions import HTTPException, default_exceptions

__all__ = ["Limiter"]

_Target = TypeVar("_Target", bound=View | flask.Blueprint)


class _Settings(IntegrationOptions, total=False):
    client: SyncClient | None
    default_limits: Rates | Callable[[], Rates] | None
    key: Callable[[], object] | None


class _Decorator(partial[Any]):
    def __enter__(self, *_: object) -> NoReturn:
        raise TypeError(
            "limiter.limit(...) is a decorator, not a context manager: move the block into a "
            "function, decorate that, and call it in the view"
        )

    __exit__ = __enter__


class _FlaskRoute(NamedTuple):
    """The rules of one endpoint and method."""

    early: tuple[Rule, ...]  # asked about in `before_request`
    late: dict[Rule, str]  # asked about where their decorator stands, under these names
    kinds: BucketKinds


class _FlaskApplication:
    """What a limiter keeps for each application that it serves."""

    def __init__(self, config: Any, **settings: Any) -> None:
        if "default_limits" in settings:
            config = {"RATELIMIT_DEFAULT": settings.pop("default_limits")}
        self._config = config
        self.judge, self.naming = set_up(Judge, (), **settings)
        self.routes: dict[tuple[str, str], _FlaskRoute] = {}
        self.no_route = _FlaskRoute((), {}, BucketKinds(self.naming))
        self.defaults()  # so that a mistake shows at start-up

    def defaults(self) -> list[Rule]:
        """Read for each route, as `app.config` may be filled after `init_app`."""
        if not (limits := self._config.get("RATELIMIT_DEFAULT")):
            return []
        require_arguments("default_limits", limits)
        require_plain_functions(rule := Rule(limits))
        self.judge._require_possible(rule.fixed, rule.charge_if)
        return [rule]


class _FlaskRequest:
    """One request's state."""

    __slots__ = ("judge", "refusal", "route", "stack", "verdicts")

    def __init__(self, application: _FlaskApplication, route: _FlaskRoute, request: Any) -> None:
        self.judge = application.judge
        self.route = route
        self.stack = Stack(route.kinds, Request(request.environ, request), ())
        self.verdicts: list[Verdict] = []
        self.refusal: HTTPException | None = None

    def ask(self, stack: Stack, name: str, rules: Sequence[Rule]) -> HTTPException | None:
        verdict = self.judge._ask(stack, name, rules)
        self.verdicts.append(verdict)
        if (refusal := verdict.refusal) is None:
            return None
        if verdict._is_custom:
            headers, body = render(refusal, "GET")
            error = HTTPException(None, flask.Response(body, refusal.status, headers))
        else:
            error = default_exceptions[refusal.status]()
            if "Retry-After" in refusal.headers:
                error.retry_after = int(refusal.headers["Retry-After"])  # type: ignore[attr-defined]
        self.refusal = error
        return error


class Limiter(BaseLimiter[Judge]):
    """Holds a Flask application's requests to limits.

    Settings go here or to `init_app`, which overrides them. Functions among them, and those of
    `limit`, take no arguments, as they can use `flask.request`.

    Args:
        app: The application, unless `init_app` is called later.
        settings: The arguments of `ratelimitly.web.Judge` apart from `charge_if`, and these four.
            `default_limits` is for each route that has no limit of its own. `key` is the key
            function of every rate that is given none. `address` finds the caller's address, and
            is `by_address()` by default. `prefix` separates the buckets of applications that share
            a store; it is not added to a `Limit`. `RATELIMIT_ENABLED` and `RATELIMIT_DEFAULT` in
            `app.config` are the defaults of `enabled` and `default_limits`.
    """

    _setting_names = _Settings.__annotations__

    @with_porting_advice
    def __init__(self, app: flask.Flask | None = None, **settings: Unpack[_Settings]) -> None:
        super().__init__(settings)
        self._state_key = f"ratelimitly.flask.{id(self)}"
        self._applications: WeakKeyDictionary[flask.Flask, _FlaskApplication] = WeakKeyDictionary()
        self._blueprints: dict[object, list[Rule]] = {}
        self._exempt: set[object] = set()
        # By the innermost function. `limit` above `route` makes a wrapper that Flask never sees.
        self._marks: dict[View, list[Mark]] = {}
        if app is not None:
            self.init_app(app)

    def init_app(self, app: flask.Flask, **settings: Unpack[_Settings]) -> None:
        """Serve an application. Call this before you register a `before_request` that signs in."""
        if not isinstance(app, flask.Flask):
            raise TypeError(f"app must be a Flask, not {type(app).__name__}: pass key= by name")
        if app in self._applications:
            raise ValueError("this limiter serves that application already")
        application = _FlaskApplication(app.config, **with_config(self._merge(settings), app))
        self._add_judge(application.judge)
        self._applications[app] = application
        app.extensions.setdefault("ratelimitly", []).append(self)
        app.before_request(lambda: self._before_request(application))
        app.after_request(self._after_request)

    @property
    def judge(self) -> Judge:
        """The current application's judge, which has the statistics."""
        return self._application().judge

    @with_porting_advice
    def limit(
        self,
        limits: Rates | Callable[[], Rates],
        *,
        key: Callable[[], object] | None = None,
        cost: int | Callable[[], int] | None = None,
        name: str | None = None,
        methods: str | Iterable[str] | None = None,
        charge_if: ChargeIf | None = None,
        override_defaults: bool = True,
    ) -> Callable[[_Target], _Target]:
        """A decorator for a view, a view's method or an error handler, or to call on a blueprint.

        Args:
            limits: A text with one or more rates, a `Limit`, a `Guard`, a list of those, or a
                `Check`. Or a function that returns one of them, or "exempt" to skip this limit. A
                text has a bucket for each route and caller. Without `key`, all share a `Limit`.
            key: A function that tells callers apart. For `None` or "" the address is used.
            cost: The tokens to take from each limit: a number or a function.
            name: Replaces the route's name, so that routes with the same name, rate and kind of
                key share buckets.
            methods: The HTTP methods to limit. GET includes HEAD, and "UNSAFE" stands for POST,
                PUT, PATCH and DELETE.
            charge_if: A function of the response's status. The tokens are taken before the work,
                and given back unless it returns true. The service can't do that.
            override_defaults: Whether this replaces the defaults and outer blueprints' limits.
        """
        rule = Rule(
            limits,
            key=key,
            cost=cost,
            name=name,
            methods=methods,
            charge_if=charge_if,
            overrides=override_defaults,
        )
        require_plain_functions(rule)
        self._add_rule(rule)

        def apply(target: Any) -> Any:
            if isinstance(target, flask.Blueprint):
                self._blueprints.setdefault(target, []).append(rule)
                return target
            if isinstance(target, type):
                raise TypeError("for a class-based view, write decorators = [limiter.limit(...)]")
            if not callable(target) or isinstance(target, flask.Flask):
                raise TypeError(f"limit(...) takes a view or a blueprint, not {target!r}")
            wrapper = decorate(self, target, rule, self._wrap)
            if not flask.has_request_context():
                self._marks[unwrap(target)] = marks_on(wrapper, self)
            return wrapper

        return _Decorator(apply)

    def exempt(self, target: _Target) -> _Target:
        """Free a view or a blueprint from the defaults, and from its outer blueprints' limits."""
        if not callable(target) and not isinstance(target, flask.Blueprint):
            raise TypeError(f"exempt takes a view or a blueprint, not {type(target).__name__}")
        self._exempt.add(unwrap(target) if callable(target) else target)
        return target

    def reset(self, name: str | None = None) -> bool:
        """In a view: empty the buckets that this request was charged to, or those with this name.

        Returns whether there were any and the store has emptied them. The service can't.
        """
        if not flask.has_request_context():
            raise RuntimeError(
                "reset() empties the current request's buckets, so call it in a view. To empty "
                "memory:// between tests, call ratelimitly.local.memory.reset()"
            )
        application = self._application()
        return application.judge._reset(_request().environ, name, application.naming.prefix)

    # One request

    def _application(self) -> _FlaskApplication:
        app = flask.current_app._get_current_object()  # type: ignore[attr-defined]
        if app not in self._applications:
            raise RuntimeError("call limiter.init_app(app) before the application serves")
        return self._applications[app]

    def _wrap(self, view: View, rules: tuple[Rule, ...]) -> View:
        @wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            refusal = self._ask_at_decorator(view, rules, args)
            return view(*args, **kwargs) if refusal is None else refusal

        @wraps(view)
        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            # Flask gives each async view a loop of its own, so this holds up no other.
            refusal = self._ask_at_decorator(view, rules, args)
            return await view(*args, **kwargs) if refusal is None else refusal

        return limited_async if iscoroutinefunction(view) else limited

    def _ask_at_decorator(self, view: View, rules: tuple[Rule, ...], args: Sequence[Any]) -> Any:
        """Raises a refusal, or returns it in an error handler, where raising would lead to 500."""
        request = _request()
        if (state := request.environ.get(self._state_key)) is None:
            application = self._application()
            state = _FlaskRequest(application, application.no_route, request)
            request.environ[self._state_key] = state
        route, stack = state.route, state.stack
        is_handler = bool(args) and isinstance(args[-1], Exception)
        if is_handler and args[-1] is state.refusal:
            return None
        if route.early and not (rules := tuple([it for it in rules if it not in route.early])):
            return None
        if is_handler or (name := route.late.get(rules[0])) is None:
            # Not one of the view's own limits, so its refusal gives none of those back.
            name = request.endpoint if request.endpoint and not is_handler else _name_of(view)
            kinds = BucketKinds(route.kinds.naming, None if is_handler else route.kinds)
            stack = Stack(kinds, stack.request, ())
        if (refusal := state.ask(stack, name, rules)) is None:
            return None
        if is_handler:
            return flask.current_app.handle_http_exception(refusal)
        raise refusal

    def _before_request(self, application: _FlaskApplication) -> None:
        request = _request()
        url_rule, method = request.url_rule, request.method
        if url_rule is None:
            return
        if method == "OPTIONS" and getattr(url_rule, "provide_automatic_options", False):
            return  # Flask answers it, and no view runs
        endpoint = url_rule.endpoint
        if (route := application.routes.get((endpoint, method))) is None:
            route = self._route_of(flask.current_app, application, endpoint, method)
            if url_rule.methods:  # else callers can invent methods
                application.routes[endpoint, method] = route
        state = request.environ[self._state_key] = _FlaskRequest(application, route, request)
        if (route.early or not route.late) and (
            refusal := state.ask(state.stack, endpoint, route.early)
        ):
            raise refusal

    def _after_request(self, response: flask.Response) -> flask.Response:
        if (state := _request().environ.pop(self._state_key, None)) is not None:
            for verdict in state.verdicts:
                state.judge.finish(verdict, response.status_code)
            for name, value in headers_of(state.verdicts, response.headers.keys()).items():
                response.headers.add(name, value)
        return response

    # The rules of a route, which are worked out at its first request

    def _route_of(
        self, app: flask.Flask, application: _FlaskApplication, endpoint: str, method: str
    ) -> _FlaskRoute:
        view = app.view_functions.get(endpoint)
        view_class = getattr(view, "view_class", None)
        handlers = [
            view,
            getattr(view_class, "dispatch_request", None),
            _handler(view_class, method),
        ]
        missed = self._missed_rules(app, view)
        late = {mark.rule: endpoint for each in handlers for mark in marks_on(each, self)}
        if self._shares_rate_with_another_method(view_class, method):
            name = f"{endpoint}.{handlers[-1].__name__}"  # type: ignore[union-attr]
            late |= {mark.rule: name for mark in marks_on(handlers[-1], self)}
        levels = [[*missed, *late]]
        if self._exempt.isdisjoint(unwrap(it) for it in (view_class, *handlers) if it):
            levels += self._outer_levels(app, application, endpoint)

        kinds = BucketKinds(application.naming)
        for rule in _not_replaced(levels, None):
            kinds.of(late.get(rule, endpoint), rule)
        early = [rule for rule in _not_replaced(levels, method) if rule not in late]
        # Limits by address need nothing that a sign-in could give, and so they count failed ones.
        outermost = wrapping_of(view, self)
        if outermost and not application.naming.key and all(map(_is_by_address, outermost.rules)):
            early += outermost.rules
        return _FlaskRoute(tuple(early), {it: late[it] for it in late if it not in early}, kinds)

    def _outer_levels(
        self, app: flask.Flask, application: _FlaskApplication, endpoint: str
    ) -> list[list[Rule]]:
        levels, name = [], endpoint
        while name := name.rpartition(".")[0]:
            blueprint = app.blueprints.get(name)
            levels.append(self._blueprints.get(blueprint, []))
            if blueprint in self._exempt:
                return levels
        is_static = endpoint.rpartition(".")[2] == "static"
        return levels if is_static else [*levels, application.defaults()]

    def _missed_rules(self, app: flask.Flask, view: View | None) -> list[Rule]:
        if view is None or not (marks := self._marks.get(unwrap(view))):
            return []
        routed = {mark for each in app.view_functions.values() for mark in marks_on(each, self)}
        return [mark.rule for mark in marks if mark not in routed]

    def _shares_rate_with_another_method(self, view_class: Any, method: str) -> bool:
        """A class's methods have one endpoint. The first of those that clash keeps its name."""
        own = _handler(view_class, method)
        for other_method in sorted(getattr(view_class, "methods", None) or ()):
            if (other := _handler(view_class, other_method)) is own:
                break
            pairs = ((a.rule, b.rule) for a in marks_on(own, self) for b in marks_on(other, self))
            if any(a.may_share_rate_with(b) for a, b in pairs):
                return True
        return False


def _request() -> flask.Request:
    """The request itself, as each use of Flask's proxy for it is slow."""
    request: flask.Request = flask.request._get_current_object()  # type: ignore[attr-defined]
    return request


def _not_replaced(levels: list[list[Rule]], method: str | None) -> list[Rule]:
    """The outermost first, of levels that start at the view. `None` is for any method."""
    rules: list[Rule] = []
    for level in levels:
        rules[:0] = level
        if any(it.overrides and (it.covers(method) if method else not it.methods) for it in level):
            break
    return rules


def _is_by_address(rule: Rule) -> bool:
    return bool(rule.parts and not rule.parts.items and not rule.key and not callable(rule.cost))


def _handler(view_class: type | None, method: str) -> Any:
    name = "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()
    return getattr(view_class, name, None)


def _name_of(function: Any) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
