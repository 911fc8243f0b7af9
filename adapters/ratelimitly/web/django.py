"""Limits for Django's views.

The `RATELIMITLY` setting is a dict of the arguments of `ratelimitly.web.Judge` apart from
`charge_if`, with their names in capitals, and two more. "ADDRESS" finds the caller's address, and
is `by_address()` by default. "PREFIX" separates the buckets of projects that share a store; it is
not added to a `Limit`. "CLIENT" is a client or a store's URL, and is `Client()` by default.
"EXEMPT_WHEN" is given Django's request. A client or a function may be a dotted path.
"""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from importlib import import_module
from typing import Any, TypeVar

from ratelimitly_core.web.check import ChargeIf
from ratelimitly_core.web.rules import FUNCTION, BucketKinds, Rates, Rule, Stack
from ratelimitly_core.web.verdict import Verdict

from .._extras import needs_extra
from ._decorated import View, decorate
from ._django_settings import (
    add_headers,
    as_request,
    dotted_name,
    http_response,
    project,
    show_decision,
)
from ._judge import Judge
from ._limiter import require_plain_functions

with needs_extra("django"):
    from asgiref.sync import iscoroutinefunction, sync_to_async
    from django import views
    from django.apps import AppConfig, apps
    from django.conf import settings
    from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
    from django.http import Http404

    from ._django_keys import read_key

__all__ = ["RateLimitlyConfig", "get_judge", "limit", "reset"]

_Target = TypeVar("_Target", bound=View)
_STACK_KEY = "ratelimitly.django"
_STATUSES = {Http404: 404, PermissionDenied: 403, BadRequest: 400, SuspiciousOperation: 400}


class RateLimitlyConfig(AppConfig):
    """In INSTALLED_APPS, this makes bad settings stop a worker before its first request."""

    name = "ratelimitly.web"
    label = "ratelimitly"

    def ready(self) -> None:
        project()
        if apps.is_installed("rest_framework"):
            import_module("ratelimitly.web.rest_framework")  # which checks its own settings


def get_judge() -> Judge:
    """The judge that the RATELIMITLY setting describes. It has the statistics, and `enabled`."""
    return project().judge


def reset(request: Any, name: str | None = None) -> bool:
    """In a view: empty the buckets that this request was charged to, or those with this name.

    That includes the buckets of throttles, whose name is "throttle:" and their scope. It waits
    for the store, so an async view calls it through `sync_to_async`. Returns whether there were
    any and the store has emptied them. The service can't.
    """
    found = project()
    return found.judge._reset(as_request(request).raw, name, found.naming.prefix)


def limit(
    limits: Rates | Callable[[Any], Rates],
    *,
    key: str | Callable[[Any], object] | None = None,
    cost: int | Callable[[Any], int] | None = None,
    name: str | None = None,
    methods: str | Iterable[str] | None = None,
    charge_if: ChargeIf | None = None,
) -> Callable[[_Target], _Target]:
    """A decorator for a view, sync or async, or for a class-based view or one of its methods.

    Functions for limits, keys and costs are given the request, and are never async. For an async
    view they run in a thread, and may use the database.

    Args:
        limits: A text with one or more rates, a `Limit`, a `Guard`, a list of those, or a `Check`.
            Or a function that returns one of them, or "exempt" to skip this limit. A text has a
            bucket for each view and caller. Without `key`, all share a `Limit`.
        key: What tells callers apart: "address" or "ip", "user" or "user_or_ip", "header:<name>",
            "get:<name>", "post:<name>", or a function. A posted field is read from a form or from
            JSON. Fields ignore case, surrounding spaces and Unicode variants. A request without
            the value is keyed by its address. In REST framework only a view's handlers, such as
            `get`, know the user.
        cost: The tokens to take from each limit: a number or a function.
        name: Replaces the view's name, so that views with the same name, rate and kind of key
            share buckets.
        methods: The HTTP methods to limit. GET includes HEAD, and "UNSAFE" stands for POST, PUT,
            PATCH and DELETE.
        charge_if: A function of the response's status. The tokens are taken before the work, and
            given back unless it returns true. The service can't do that.
    """
    kind, function = read_key(key) if isinstance(key, str) else (FUNCTION, key)
    rule = Rule(
        limits, key=function, cost=cost, name=name, methods=methods, charge_if=charge_if, kind=kind
    )
    require_plain_functions(rule, "request")
    if settings.configured:
        get_judge()._require_possible(rule.fixed, rule.charge_if)

    def apply(target: Any) -> Any:
        _refuse_user_before_authentication(getattr(target, "cls", target), (rule,))
        if isinstance(target, type) and issubclass(target, views.View):
            dispatch = vars(target).get("dispatch") or _inherited_dispatch(target)
            target.dispatch = decorate(limit, dispatch, rule, _wrap)  # type: ignore[method-assign]
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"limit(...) takes a view or a View class, not {target!r}")
        return decorate(limit, target, rule, _wrap)

    return apply


def _refuse_user_before_authentication(view: object, rules: Iterable[Rule]) -> None:
    if hasattr(view, "perform_authentication") and any(rule.kind == "user" for rule in rules):
        raise TypeError(
            'key="user" around a REST framework view runs before its authentication: decorate '
            "the handler, such as get or list, put limit below @api_view, or use "
            "ratelimitly.web.rest_framework.UserRateThrottle"
        )


def _inherited_dispatch(view_class: Any) -> View:
    """The next `dispatch` in a subclass's order is found at the call."""

    def dispatch(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return super(view_class, self).dispatch(request, *args, **kwargs)

    # `as_view` copies these to the view: the marks of `csrf_exempt` and `login_not_required`.
    vars(dispatch).update(vars(view_class.dispatch))
    return dispatch


class _LimitedCall:
    """One call of a limited view. The limits of one function or class form a stack."""

    def __init__(self, request: Any, owner: str, name: str) -> None:
        self._request, self._name = request, name
        found = project()
        self._judge = found.judge
        self._outer = request.META.get(_STACK_KEY)
        if self._outer is not None and self._outer[0] == owner:
            self._stack = self._outer[1]
        else:
            self._stack = Stack(BucketKinds(found.naming), as_request(request), ())
        self._owner = owner

    def ask(self, rules: tuple[Rule, ...]) -> Any:
        """The refusal, if there is one."""
        stack, request = self._stack, self._request
        # A method of REST framework's is given another request than its class, with the user.
        stack.request, stack.arguments = as_request(request), (request,)
        self.verdict: Verdict = show_decision(self._judge._ask(stack, self._name, rules))
        request.META[_STACK_KEY] = self._owner, stack
        return self.verdict.refusal and http_response(self.verdict.refusal)

    def leave(self) -> bool:
        """Returns whether `finish` has work to do."""
        if self._outer is None:
            self._request.META.pop(_STACK_KEY, None)
        else:
            self._request.META[_STACK_KEY] = self._outer
        return self.verdict._is_unfinished

    def finish(self, outcome: object) -> None:
        """`outcome` is the response, or the view's error."""
        view = getattr(self._request, "parser_context", {}).get("view")
        if not isinstance(outcome, BaseException):
            self._judge.finish(self.verdict, getattr(outcome, "status_code", None))
        elif view is None:
            statuses = (status for kind, status in _STATUSES.items() if isinstance(outcome, kind))
            self._judge.finish(self.verdict, next(statuses, None))
        else:  # REST framework's exception handler has yet to choose the status
            self._judge.finish(self.verdict)
            view.finalize_response = partial(self._finish_later, view.finalize_response)

    def _finish_later(self, finalize: View, *args: Any, **kwargs: Any) -> Any:
        self.finish(response := finalize(*args, **kwargs))
        return add_headers([self.verdict], response)


def _wrap(view: View, rules: tuple[Rule, ...]) -> View:
    # `method_decorator` hands over a method that is bound already.
    bound_to = getattr(view.func if isinstance(view, partial) else view, "__self__", None)
    method = getattr(view, "__name__", "")
    function_name = dotted_name(getattr(view, "view_class", view))

    def begin(args: tuple[Any, ...]) -> _LimitedCall:
        instance, request = (bound_to, args[0]) if hasattr(args[0], "META") else args[:2]
        if instance is None:
            return _LimitedCall(request, function_name, function_name)
        if method == "dispatch":  # its decorator could not see the class
            _refuse_user_before_authentication(instance, rules)
        owner = dotted_name(type(instance))
        return _LimitedCall(request, owner, owner if method == "dispatch" else f"{owner}.{method}")

    @wraps(view)
    async def limited_async(*args: Any, **kwargs: Any) -> Any:
        call = begin(args)
        # In a thread, where keys may use the database, as `request.user` does.
        outcome = await sync_to_async(call.ask)(rules)
        try:
            outcome = outcome or await view(*args, **kwargs)
        except BaseException as error:
            outcome = error
            raise
        finally:
            if call.leave():
                await sync_to_async(call.finish)(outcome)
        return add_headers([call.verdict], outcome)

    @wraps(view)
    def limited(*args: Any, **kwargs: Any) -> Any:
        # The `dispatch` of an async class is a plain function that returns a coroutine.
        if method == "dispatch" and getattr(bound_to or args[0], "view_is_async", False):
            return limited_async(*args, **kwargs)
        call = begin(args)
        outcome = call.ask(rules)
        try:
            outcome = outcome or view(*args, **kwargs)
        except BaseException as error:
            outcome = error
            raise
        finally:
            if call.leave():
                call.finish(outcome)
        return add_headers([call.verdict], outcome)

    return limited_async if iscoroutinefunction(view) else limited
