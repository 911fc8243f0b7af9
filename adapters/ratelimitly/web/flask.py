"""Limits for a Flask application's routes and blueprints."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from inspect import iscoroutinefunction, unwrap
from typing import Any, NamedTuple, TypeVar, Unpack

from ratelimitly_core.web.judging import OnUnavailable
from ratelimitly_core.web.response import render
from ratelimitly_core.web.verdict import Verdict

from .._client.sync import SyncClient
from .._extras import needs_extra
from ._arguments import require_arguments, require_known
from ._decorated import Note, View, decorate, note_on
from ._judge import Judge, refuse_async
from ._rules import Question, Rates, Rule, Site, SiteOptions

with needs_extra("flask"):
    import flask
    from werkzeug.exceptions import HTTPException, default_exceptions

__all__ = ["Limiter"]

_Target = TypeVar("_Target", bound=View | flask.Blueprint)


class _Settings(SiteOptions, total=False):
    client: SyncClient
    on_unavailable: OnUnavailable
    default_limits: Rates | Callable[[], Rates] | None
    key: Callable[[], object] | None


class _Rule(Rule):
    overrides = False


class _Route(NamedTuple):
    """The rules of one endpoint and method."""

    # Those that apply without the view's decorators, and those that apply beside them.
    alone: tuple[Rule, ...]
    beside: tuple[Rule, ...] | None


class _RequestState:
    """One request's state."""

    __slots__ = ("application", "route", "verdicts")

    def __init__(self, application: "_Application", route: _Route) -> None:
        self.application = application
        self.route = route
        self.verdicts: list[Verdict] = []


class _Application:
    """What a limiter keeps for each application that it serves."""

    def __init__(
        self,
        *,
        default_limits: Rates | Callable[[], Rates] | None = None,
        key: Callable[[], object] | None = None,
        address: Any = None,
        prefix: str = "",
        **options: Any,
    ) -> None:
        refuse_async(key, default_limits)
        require_arguments("default_limits", default_limits)
        self.judge = Judge(**options)
        self.site = Site(address, prefix, key)
        self.defaults = (_Rule(default_limits),) if default_limits else ()
        self.routes: dict[tuple[str, str], _Route] = {}


class Limiter:
    """Holds requests to `default_limits`, and to those that `limit` gives.

    Settings go here or to `init_app`, which overrides them. `client` and `on_unavailable` are
    required in one of the two. `key` is the key function of every rate that is given none.
    """

    def __init__(self, app: flask.Flask | None = None, **settings: Unpack[_Settings]) -> None:
        require_known(settings, _Settings.__annotations__)
        self._settings = settings
        self._state_key = f"ratelimitly.flask.{id(self)}"
        self._applications: weakref.WeakKeyDictionary[flask.Flask, _Application]
        self._applications = weakref.WeakKeyDictionary()
        self._rules: list[Rule] = []
        self._blueprints: dict[object, list[_Rule]] = {}
        self._exempt: set[object] = set()
        self._wrapped: dict[View, Note] = {}
        if app is not None:
            self.init_app(app)

    def init_app(self, app: flask.Flask, **settings: Unpack[_Settings]) -> None:
        """Call this after registering any `before_request` function that the keys depend on."""
        if not isinstance(app, flask.Flask):
            raise TypeError(f"app must be a Flask, not {type(app).__name__}: pass key= by name")
        if app in self._applications:
            raise ValueError("this limiter serves that application already")
        require_known(settings, _Settings.__annotations__)
        merged: dict[str, Any] = {**self._settings, **settings}
        application = _Application(**merged)
        for rule in (*application.defaults, *self._rules):
            application.judge._require_sendable(rule.fixed)
        self._applications[app] = application
        app.before_request(lambda: self._before_request(application))
        app.after_request(self._after_request)

    @property
    def judge(self) -> Judge:
        """The current application's judge, which has the statistics."""
        return self._applications[flask.current_app._get_current_object()].judge  # type: ignore[attr-defined]

    def limit(
        self,
        limits: Rates | Callable[[], Rates],
        *,
        key: Callable[[], object] | None = None,
        cost: int | Callable[[], int] | None = None,
        name: str | None = None,
        methods: str | Iterable[str] | None = None,
        override_defaults: bool = True,
    ) -> Callable[[_Target], _Target]:
        """A decorator for a view or a view's method. Call it on a blueprint for all its routes.

        A rate has a bucket for each route and `key`, and routes with the same `name` share them.
        These limits replace the defaults and outer blueprints' unless `override_defaults` is off.
        """
        rule = _Rule(limits, key=key, cost=cost, name=name, methods=methods)
        rule.overrides = override_defaults
        refuse_async(*rule.callbacks)
        rule.require_arguments()
        for application in self._applications.values():
            application.judge._require_sendable(rule.fixed)
        self._rules.append(rule)

        def apply(target: Any) -> Any:
            if isinstance(target, flask.Blueprint):
                self._blueprints.setdefault(target, []).append(rule)
                return target
            if isinstance(target, type):
                raise TypeError("for a class-based view, write decorators = [limiter.limit(...)]")
            if not callable(target) or isinstance(target, flask.Flask):
                raise TypeError(f"limit(...) takes a view or a blueprint, not {target!r}")
            wrapper = decorate(self, target, rule, self._wrap)
            self._wrapped[wrapper._ratelimitly.view] = wrapper._ratelimitly
            return wrapper

        return apply

    def exempt(self, target: _Target) -> _Target:
        """Free a view or a blueprint from the defaults, and from its outer blueprints' limits."""
        if not callable(target) and not isinstance(target, flask.Blueprint):
            raise TypeError(f"exempt takes a view or a blueprint, not {type(target).__name__}")
        self._exempt.add(unwrap(target) if callable(target) else target)
        return target

    # One request

    def _wrap(self, view: View, rules: tuple[Rule, ...]) -> View:
        """Asks where the decorator stands, so that a key can use an outer decorator's sign-in."""

        def ask() -> None:
            request = _request()
            state = request.environ.get(self._state_key)
            if state is None:
                raise RuntimeError("call limiter.init_app(app) before the application serves")
            inherited = () if state.verdicts else state.route.beside or ()
            self._ask(state, request, (*inherited, *rules))

        @wraps(view)
        def limited(*args: Any, **kwargs: Any) -> Any:
            ask()
            return view(*args, **kwargs)

        @wraps(view)
        async def limited_async(*args: Any, **kwargs: Any) -> Any:
            ask()  # Flask gives each async view a loop of its own, so this holds up no other
            return await view(*args, **kwargs)

        return limited_async if iscoroutinefunction(view) else limited

    def _before_request(self, application: _Application) -> None:
        request = _request()
        if (endpoint := request.endpoint) is None:
            return
        route = application.routes.get((endpoint, request.method))
        if route is None:
            route = self._route_of(application, request, endpoint)
            if request.url_rule and request.url_rule.methods:  # else callers can invent methods
                application.routes[endpoint, request.method] = route
        state = request.environ[self._state_key] = _RequestState(application, route)
        if route.beside is None:
            self._ask(state, request, route.alone)

    def _after_request(self, response: flask.Response) -> flask.Response:
        request = _request()
        state = request.environ.get(self._state_key)
        if state is None:
            return response
        if not state.verdicts and state.route.beside is not None:
            # Something answered before the view's decorator was reached, as a failed sign-in does.
            state.route = state.route._replace(beside=None)
            try:
                self._ask(state, request, state.route.alone)
            except HTTPException as refusal:
                response.close()
                app = flask.current_app
                response = app.make_response(app.handle_user_exception(refusal))
        for verdict in reversed(state.verdicts):
            if verdict.is_timing:
                state.application.judge.finish(verdict, response.status_code)
            response.headers.extend(verdict.headers(name for name, _ in response.headers))
        return response

    def _ask(self, state: _RequestState, request: flask.Request, rules: Iterable[Rule]) -> None:
        question = Question(state.application.site, request.endpoint or "", request.environ)
        verdict = state.application.judge.decide(
            request.environ, lambda _: question.add_all(rules, request.method).take()
        )
        state.verdicts.append(verdict)
        if (refusal := verdict.refusal) is None:
            return
        if verdict._is_custom:
            headers, body = render(refusal, "GET")
            flask.abort(flask.current_app.response_class(body, refusal.status, headers))
        error: Any = default_exceptions[refusal.status]()
        if "Retry-After" in refusal.headers:
            error.retry_after = int(refusal.headers["Retry-After"])
        raise error

    # The rules of a route, which are worked out at its first request

    def _route_of(self, application: _Application, request: flask.Request, endpoint: str) -> _Route:
        app, method = flask.current_app, request.method
        view = app.view_functions.get(endpoint)
        view_class = getattr(view, "view_class", None)
        handlers = [view, *_handlers_of(view_class, method)]
        inherited: list[Rule] = []
        if self._exempt.isdisjoint(unwrap(it) for it in (view_class, *handlers) if it):
            for blueprint in (app.blueprints.get(name) for name in request.blueprints):
                rules = self._blueprints.get(blueprint, [])
                inherited[:0] = rules
                if blueprint in self._exempt or _override(rules, method):
                    break
            else:
                if endpoint.rpartition(".")[2] != "static":
                    inherited[:0] = application.defaults

        own = [rule for each in handlers for note in self._notes(each) for rule in note.rules]
        if not own and (missed := self._missed_decorator(view)):
            beside = () if _override(missed.rules, method) else inherited
            return _Route((*beside, *missed.rules), None)
        if not own:
            return _Route(tuple(inherited), None)
        return _Route(tuple(inherited), () if _override(own, method) else tuple(inherited))

    def _notes(self, view: object) -> Iterator[Note]:
        note = note_on(view)
        while note is not None:
            if note.owner is self:
                yield note
            note = note.inner

    def _missed_decorator(self, view: View | None) -> Note | None:
        """`limit` above `route` makes a wrapper that Flask never sees. Its limits still hold."""
        missed = self._wrapped.get(view) if view else None
        if missed is None:
            return None
        views = flask.current_app.view_functions.values()
        is_routed = any(note is missed for each in views for note in self._notes(each))
        return None if is_routed else missed


def _request() -> flask.Request:
    """The request itself, as each use of Flask's proxy for it is slow."""
    request: flask.Request = flask.request._get_current_object()  # type: ignore[attr-defined]
    return request


def _override(rules: Iterable[Any], method: str) -> bool:
    return any(rule.overrides and rule.covers(method) for rule in rules)


def _handlers_of(view_class: type | None, method: str) -> list[Any]:
    name = "get" if method == "HEAD" and not hasattr(view_class, "head") else method.lower()
    return [getattr(view_class, each, None) for each in ("dispatch_request", name)]
