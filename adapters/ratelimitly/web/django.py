"""Limits for Django's views, set up by the RATELIMITLY setting."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import partial, wraps
from importlib import import_module
from typing import Any, TypeVar

from ratelimitly_core.web.response import render
from ratelimitly_core.web.verdict import Verdict

from .._extras import needs_extra
from ._decorated import View, decorate
from ._django_settings import project, user_id
from ._judge import Judge, refuse_async
from ._keys import by_header
from ._rules import ADDRESS, FUNCTION, Question, Rates, Rule

with needs_extra("django"):
    from asgiref.sync import iscoroutinefunction, sync_to_async
    from django import views
    from django.apps import AppConfig, apps
    from django.conf import settings
    from django.http import HttpResponse

__all__ = ["RateLimitlyConfig", "get_judge", "limit"]

_Target = TypeVar("_Target", bound=View)
_Key = Callable[[Any], object]
_LONGEST_FIELD = 256


class RateLimitlyConfig(AppConfig):
    """In INSTALLED_APPS, this makes bad settings stop a worker before its first request."""

    name = "ratelimitly.web"
    label = "ratelimitly"

    def ready(self) -> None:
        project()
        if apps.is_installed("rest_framework"):
            import_module("ratelimitly.web.rest_framework")  # which checks its own settings


def get_judge() -> Judge:
    """The judge that the RATELIMITLY setting describes, which has the statistics."""
    return project().judge


def limit(
    limits: Rates | Callable[[Any], Rates],
    *,
    key: str | _Key | None = None,
    cost: int | Callable[[Any], int] | None = None,
    name: str | None = None,
    methods: str | Iterable[str] | None = None,
) -> Callable[[_Target], _Target]:
    """A decorator for a view, sync or async, or for a class-based view or one of its methods.

    `key` is "address", "user", "header:<name>", "get:<name>", "post:<name>" or a function. Each
    function is given the request. A rate has a bucket for each view and key, and views with the
    same `name` share them.
    """
    kind, function = _read_key(key) if isinstance(key, str) else (FUNCTION, key)
    rule = Rule(limits, key=function, cost=cost, name=name, methods=methods, kind=kind)
    refuse_async(*rule.callbacks)
    rule.require_arguments("request")
    if settings.configured:
        get_judge()._require_sendable(rule.fixed)

    def apply(target: Any) -> Any:
        if isinstance(target, type) and issubclass(target, views.View):
            # Its own dispatch, if it has one. The next in a subclass's order is found at the call.
            dispatch = vars(target).get("dispatch") or _inherited_dispatch(target)
            target.dispatch = decorate(limit, dispatch, rule, _wrap)  # type: ignore[method-assign]
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"limit(...) takes a view or a View class, not {target!r}")
        return decorate(limit, target, rule, _wrap)

    return apply


def _inherited_dispatch(view_class: Any) -> View:
    def dispatch(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        return super(view_class, self).dispatch(request, *args, **kwargs)

    return dispatch


def _wrap(view: View, rules: tuple[Rule, ...]) -> View:
    # `method_decorator` hands over a method that is bound already.
    bound_to = getattr(view.func if isinstance(view, partial) else view, "__self__", None)
    method = getattr(view, "__name__", "")
    function_name = _dotted_name(getattr(view, "view_class", view))
    is_async = iscoroutinefunction(view)

    def ask(args: tuple[Any, ...]) -> Verdict:
        instance, request = (bound_to, args[0]) if hasattr(args[0], "META") else args[:2]
        name = function_name
        if instance is not None:
            name = _dotted_name(type(instance)) + ("" if method == "dispatch" else f".{method}")
        found = project()
        question = Question(found.site, name, request.META)
        return found.decide(
            request, lambda _: question.add_all(rules, request.method, request).take()
        )

    @wraps(view)
    async def limited_async(*args: Any, **kwargs: Any) -> Any:
        # In a thread, where keys may use the database, as `request.user` does.
        verdict = await sync_to_async(ask)(args)
        response = None
        try:
            response = _refusal_of(verdict) or await view(*args, **kwargs)
        finally:
            if verdict.is_timing:
                await sync_to_async(_finish)(verdict, response)
        return _with_headers(verdict, response)

    @wraps(view)
    def limited(*args: Any, **kwargs: Any) -> Any:
        # The `dispatch` of an async class is a plain function that returns a coroutine.
        if method == "dispatch" and getattr(bound_to or args[0], "view_is_async", False):
            return limited_async(*args, **kwargs)
        verdict = ask(args)
        response = None
        try:
            response = _refusal_of(verdict) or view(*args, **kwargs)
        finally:
            if verdict.is_timing:
                _finish(verdict, response)
        return _with_headers(verdict, response)

    return limited_async if is_async else limited


def _refusal_of(verdict: Verdict) -> HttpResponse | None:
    if verdict.refusal is None:
        return None
    headers, body = render(verdict.refusal, "GET")
    return HttpResponse(body, status=verdict.refusal.status, headers=dict(headers))


def _finish(verdict: Verdict, response: Any) -> None:
    get_judge().finish(verdict, getattr(response, "status_code", 500))


def _with_headers(verdict: Verdict, response: Any) -> Any:
    if hasattr(response, "headers"):  # or Django tells the developer what the view returned
        for name, value in verdict.headers(response.headers).items():
            response[name] = value
    return response


def _dotted_name(view: Any) -> str:
    while isinstance(view, partial) and not hasattr(view, "__qualname__"):
        view = view.func
    named = view if hasattr(view, "__qualname__") else type(view)
    # REST framework's `api_view` renames its class, and leaves the qualified name as it was.
    is_renamed = named.__qualname__.rpartition(".")[2] != named.__name__
    return f"{named.__module__}.{named.__name__ if is_renamed else named.__qualname__}"


def _read_key(key: str) -> tuple[str, _Key]:
    """The kind of a key, and its function. One that returns `None` stands for the address."""
    source, _, field = (part.strip() for part in key.partition(":"))
    source = source.lower()
    if source in ("address", "ip") and not field:
        return ADDRESS, lambda request: None
    if source in ("user", "user_or_ip") and not field:
        return "user", user_id
    if source == "header" and field:
        return "header", by_header(field)
    if source in ("get", "post") and field:
        return f"{source}:{field}", lambda request: _clean(getattr(request, source.upper()), field)
    raise ValueError(
        "key must be 'address', 'user', 'header:<name>', 'get:<name>', 'post:<name>' or a "
        f"function, not {key!r}"
    )


def _clean(fields: Any, name: str) -> str:
    """Forms strip and normalize a username, and many sites ignore its case."""
    return unicodedata.normalize("NFKC", fields.get(name, "").strip()[:_LONGEST_FIELD]).casefold()
