"""Throttles for Django REST framework, which read DEFAULT_THROTTLE_RATES as its own do.

They don't inherit from its classes, as those can't be imported until Django has its settings.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ratelimitly_core import Limit
from ratelimitly_core.web.response import Response

from .._extras import needs_extra
from ._django_settings import project, user_id
from ._keys import KeyFunction, by_address

with needs_extra("django"):
    from django.conf import settings
    from django.core import checks
    from django.core.exceptions import ImproperlyConfigured
    from django.urls import get_resolver

with needs_extra("rest-framework", "rest_framework"):
    from rest_framework.exceptions import APIException
    from rest_framework.settings import api_settings

__all__ = ["AnonRateThrottle", "ScopedRateThrottle", "UserRateThrottle"]


class _Refused(APIException):
    """A refusal other than a rate's."""

    def __init__(self, refusal: Response) -> None:
        body = refusal.body
        text = body if isinstance(body, str) else body.decode(errors="replace")
        super().__init__(text.strip(), "refused")
        self.status_code = refusal.status


class _Throttle:
    """The first of a view's throttles asks for all of them at once."""

    scope: str | None = None
    rate: str | None = None
    cache_format = "throttle_%(scope)s_%(ident)s"
    _wait: int | None = None

    def __init_subclass__(cls) -> None:
        if isinstance(cls.rate, str):
            _limits_of(cls.__name__, cls.rate)

    def get_scope(self, request: Any, view: Any) -> str | None:
        """The entry of DEFAULT_THROTTLE_RATES that applies, or `None` for no limit."""
        return self.scope

    def get_rate(self) -> str | None:
        """The rate of `self.scope`, or `None` for no limit."""
        rates = getattr(self, "THROTTLE_RATES", api_settings.DEFAULT_THROTTLE_RATES)
        if self.scope not in rates:
            raise ImproperlyConfigured(f"DEFAULT_THROTTLE_RATES has no rate for {self.scope!r}")
        rate: str | None = rates[self.scope]
        return rate

    def get_ident(self, request: Any) -> str:
        """The caller's address. X-Forwarded-For counts only by ADDRESS or NUM_PROXIES."""
        found, hops = project(), api_settings.NUM_PROXIES
        address = found.site.address if found.has_address or not hops else _behind(hops)
        return address(request.META)

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        """What tells callers apart, or `None` for no limit."""
        user = user_id(request)
        return f"address:{self.get_ident(request)}" if user is None else f"user:{user}"

    def allow_request(self, request: Any, view: Any) -> bool:
        asked = vars(request).setdefault("_ratelimitly_asked", set())
        if _is_plain(self) and type(self) in asked:
            return True
        throttles = [self]
        if _is_plain(self):
            others = [each for each in view.get_throttles() if _is_plain(each)]
            throttles += [each for each in others if type(each) not in {type(self), *asked}]
            asked.update(map(type, throttles))

        def choose(_: object) -> list[Limit] | str:
            limits = (limit for each in throttles for limit in each._limits(request, view))
            return list(dict.fromkeys(limits)) or "exempt"

        verdict = project().decide(request, choose)
        view.headers.update(verdict.headers())
        if (refusal := verdict.refusal) is None:
            return True
        if refusal.status != 429 or verdict._is_custom:
            raise _Refused(refusal)
        if "Retry-After" in refusal.headers:
            self._wait = int(refusal.headers["Retry-After"])
        return False

    def wait(self) -> int | None:
        return self._wait

    def _limits(self, request: Any, view: Any) -> list[Limit]:
        self.scope = self.get_scope(request, view)
        if not self.scope or (key := self.get_cache_key(request, view)) is None:
            return []
        rate = self.rate or self.get_rate()
        name = f"{project().site.prefix}throttle:{self.scope}"
        return [] if rate is None else [limit.per(key) for limit in _limits_of(name, rate)]


class AnonRateThrottle(_Throttle):
    """Limits callers who have not signed in, by address."""

    scope = "anon"

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        return super().get_cache_key(request, view) if user_id(request) is None else None


class UserRateThrottle(_Throttle):
    """Limits each user, and other callers by address."""

    scope = "user"


class ScopedRateThrottle(_Throttle):
    """The same, for the views that have a `throttle_scope`."""

    scope_attr = "throttle_scope"

    def get_scope(self, request: Any, view: Any) -> str | None:
        return getattr(view, self.scope_attr, None)


def _is_plain(throttle: object) -> bool:
    """A subclass with its own `allow_request` may skip its limit, so no other asks for it."""
    return getattr(type(throttle), "allow_request", None) is _Throttle.allow_request


@lru_cache(8)
def _behind(hops: int) -> KeyFunction:
    return by_address(trusted_hops=hops)


@lru_cache(1024)
def _limits_of(name: str, rate: str) -> tuple[Limit, ...]:
    try:
        return Limit.many(name, rate)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"the rate of {name!r} is wrong: {error}") from None


# Start-up


def _check_settings() -> None:
    judge = project().judge
    for scope, rate in api_settings.DEFAULT_THROTTLE_RATES.items():
        try:
            judge._require_sendable(() if rate is None else _limits_of(scope, rate))
            _behind(api_settings.NUM_PROXIES or 0)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"settings.REST_FRAMEWORK can't be used: {error}") from None


@checks.register(checks.Tags.urls)
def _check_scopes(**_: object) -> list[checks.CheckMessage]:
    """Find the views whose scope has no rate, which REST framework would meet only at a request."""
    patterns = get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else []
    errors: list[checks.CheckMessage] = []
    for view in _views_in(patterns):
        for kind in view.throttle_classes:
            if _is_plain_class(kind):
                throttle = kind()
                throttle.scope = throttle.get_scope(None, view)
                try:
                    if throttle.scope and not throttle.rate:
                        throttle.get_rate()
                except ImproperlyConfigured as error:
                    errors.append(checks.Error(str(error), obj=type(view), id="ratelimitly.E001"))
    return errors


def _is_plain_class(kind: Any) -> bool:
    """Whether a throttle's scope and rate are known without a request."""
    return (
        getattr(kind, "allow_request", None) is _Throttle.allow_request
        and kind.get_rate is _Throttle.get_rate
        and kind.get_scope in (_Throttle.get_scope, ScopedRateThrottle.get_scope)
    )


def _views_in(patterns: Any) -> Iterator[Any]:
    for pattern in patterns:
        yield from _views_in(getattr(pattern, "url_patterns", ()))
        view_class = getattr(getattr(pattern, "callback", None), "cls", None)
        is_fixed = not any(
            isinstance(getattr(view_class, name, None), property)
            for name in ("throttle_classes", "throttle_scope")
        )
        if view_class and is_fixed and hasattr(view_class, "throttle_classes"):
            yield view_class(**getattr(pattern.callback, "initkwargs", {}))


if settings.configured:
    _check_settings()
