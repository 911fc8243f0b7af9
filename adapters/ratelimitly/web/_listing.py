"""An application's limits by route, so that the command line can find a caller's buckets."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ratelimitly_core import Limit
from ratelimitly_core.web.rules import ADDRESS, BucketKinds, Naming, Parts, Rule

from ._addresses import read_address
from ._decorated import marks_on

_MOST_WRAPPERS = 64
_USER = "user.pk"

Candidates = tuple[tuple[Limit, str], ...]
"""Buckets, each with the kind of its key as it is shown."""


class NeedsRate(Exception):
    """A function chooses the rate, and so it is not known without a request."""


class ListedLimit(NamedTuple):
    route: str  # as the log names it
    path: str
    client: Any
    # From a caller and perhaps a rate: for each rate, the buckets that the caller may be in.
    buckets: Callable[[str, str | None], list[Candidates]]


def limits_in(app: Any) -> list[ListedLimit]:
    """Only a framework that the application has imported can be the one that it uses."""
    flask, fastapi, django = map(sys.modules.get, ("flask", "fastapi", "django.conf"))
    for _ in range(_MOST_WRAPPERS):
        if flask and isinstance(app, flask.Flask):
            return list(_of_flask(app))
        if fastapi and isinstance(app, fastapi.FastAPI):
            return list(_of_fastapi(app))
        app = getattr(app, "app", None)
    return list(_of_django()) if django and django.settings.configured else []


def _of_flask(app: Any) -> Iterator[ListedLimit]:
    for limiter in app.extensions.get("ratelimitly", ()):
        application = limiter._applications[app]
        for url_rule in app.url_map.iter_rules():
            for method in sorted(url_rule.methods or ["GET"]):
                if method == "OPTIONS" and getattr(url_rule, "provide_automatic_options", False):
                    continue
                route = limiter._route_of(app, application, url_rule.endpoint, method)
                names = dict.fromkeys(route.early, url_rule.endpoint) | route.late
                for rule, name in names.items():
                    if rule.covers(method):
                        yield _listed(application, route.kinds, name, url_rule.rule, rule)


def _of_fastapi(app: Any) -> Iterator[ListedLimit]:
    from ._fastapi_routes import served_routes

    for route in served_routes(app):
        for limiter in route.owners():
            application = limiter._application
            kinds = route.kinds(limiter, application.naming)
            for method in sorted(getattr(route.context, "methods", None) or ["GET"]):
                for rule, group in limiter._groups_of(route, method, {}).items():
                    if group and rule.covers(method):
                        yield _listed(application, kinds, route.name, route.name.split()[-1], rule)


def _of_django() -> Iterator[ListedLimit]:
    from django.urls import get_resolver

    from ._django_settings import dotted_name, project, views_in
    from .django import limit

    for path, view in views_in(get_resolver().url_patterns):
        view_class = getattr(view, "view_class", getattr(view, "cls", None))
        owner = dotted_name(view_class or view)
        outer = [
            (owner, it)
            for each in (view, *_defined(view_class, "dispatch"))
            for it in marks_on(each, limit)
        ]
        for inner in ([], *_marks_of_methods(view, view_class, owner)):
            kinds = BucketKinds(project().naming)
            for name, mark in (*outer, *inner):
                kinds.of(name, mark.rule)
                yield _listed(project(), kinds, name, path, mark.rule)
        if hasattr(view, "cls"):
            from .rest_framework import throttles_of

            for throttle in throttles_of(view):
                yield ListedLimit(
                    owner, path, project().judge._client, partial(_throttled, throttle)
                )


def _marks_of_methods(view: Any, view_class: Any, owner: str) -> Iterator[list[tuple[str, Any]]]:
    from ._django_settings import dotted_name
    from .django import limit

    actions = getattr(view, "actions", None) or {}
    for method in actions.values() or getattr(view_class, "http_method_names", ()):
        found = []
        for handler in _defined(view_class, method):
            found += [(f"{owner}.{handler.__name__}", it) for it in marks_on(handler, limit)]
            # REST framework's `api_view` hides the function in the closure of a method.
            for cell in () if found else getattr(handler, "__closure__", None) or ():
                function = cell.cell_contents
                found += [(dotted_name(function), it) for it in marks_on(function, limit)]
        yield found


def _defined(view_class: Any, method: str) -> list[Any]:
    return [
        vars(each)[method] for each in getattr(view_class, "__mro__", ()) if method in vars(each)
    ]


def _listed(setup: Any, kinds: BucketKinds, route: str, path: str, rule: Rule) -> ListedLimit:
    naming: Naming = setup.naming

    def buckets(caller: str, rate: str | None) -> list[Candidates]:
        if (parts := rule.parts) is None:
            if rate is None:
                raise NeedsRate
            parts = Parts((rate,))
        if not rule.key:  # a `Limit` is then shared by all callers
            parts = Parts(parts.rates)
        kind, address_kind = kinds.of(route, rule)
        keys = []
        if (function := rule.key or naming.key) and rule.kind != ADDRESS:
            keys.append((kind, _spelled(function, caller)))
        if read_address(caller) or caller == "unknown":
            keys.insert(0, (address_kind, _spelled(naming.address, caller)))
        name = naming.prefix + (rule.name or route)
        found = zip(*(rule.buckets(name, parts, *key) for key in keys), strict=True)
        shown = [_USER if each.startswith("user") else each for each, _ in keys]
        rows: Any = (zip(each, shown, strict=True) for each in found if isinstance(each[0], Limit))
        return list(map(tuple, rows))

    return ListedLimit(route, path, setup.judge._client, buckets)


def _throttled(throttle: Any, caller: str, rate: str | None) -> list[Candidates]:
    from rest_framework.settings import api_settings

    from ._django_settings import project
    from .rest_framework import SimpleRateThrottle

    rates: dict[Any, Any] = {
        throttle.scope: rate or throttle.rate
    }  # a subclass may set it for each caller
    if throttle.rate is None and type(throttle).get_scope is not SimpleRateThrottle.get_scope:
        rates = api_settings.DEFAULT_THROTTLE_RATES  # the request picks one of the scopes
    elif (
        rates[throttle.scope] is None and type(throttle).get_rate is not SimpleRateThrottle.get_rate
    ):
        raise NeedsRate
    ident, found = _spelled(project().naming.address, caller), []
    for scope, its_rate in rates.items():
        if its_rate is not None:
            if (scope, its_rate) != (throttle.scope, throttle.rate):
                throttle.scope, throttle.rate = scope, its_rate
                throttle.num_requests, throttle.duration = throttle.parse_rate(its_rate)
            own_format = throttle.cache_format % {"scope": scope, "ident": ident}
            kind, shown = (ADDRESS, ADDRESS) if read_address(caller) else ("user", _USER)
            keys = {f"{kind}:{ident}": shown, own_format: "key", caller: "key"}
            found += [
                tuple((limit.per(key), f"{keys[key]}, scope {scope}") for key in keys)
                for limit in throttle._limits()
            ]
    return found


def _spelled(key_function: object, caller: str) -> str:
    """Our own key functions can say what they make of a value."""
    return str(getattr(key_function, "key_of_value", str)(caller))
