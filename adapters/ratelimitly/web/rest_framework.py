"""Throttles for Django REST framework, which read DEFAULT_THROTTLE_RATES as its own do.

They don't inherit from its classes, as those can't be imported until Django has its settings.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from ratelimitly_core import Limit
from ratelimitly_core.steps import Steps
from ratelimitly_core.web.judging import for_each, give_back
from ratelimitly_core.web.request import Request
from ratelimitly_core.web.response import Response
from ratelimitly_core.web.rules import Question
from ratelimitly_core.web.verdict import Verdict

from .._client.runners import run
from .._extras import needs_extra
from ._arguments import require_arguments
from ._django_settings import (
    add_headers,
    as_request,
    dotted_name,
    http_response,
    project,
    show_decision,
    user_id,
    views_in,
)
from ._keys import KeyFunction, by_address

with needs_extra("django"):
    from django.conf import settings
    from django.core import checks
    from django.core.exceptions import ImproperlyConfigured
    from django.urls import get_resolver

with needs_extra("rest-framework", "rest_framework"):
    from rest_framework.exceptions import APIException
    from rest_framework.settings import api_settings

__all__ = ["AnonRateThrottle", "ScopedRateThrottle", "SimpleRateThrottle", "UserRateThrottle"]

# REST framework reads only a period's first letter.
_ADVERBS = {"daily": "day", "hourly": "hour", "minutely": "minute", "secondly": "second"}
_NOT_HONOURED = {
    "cache": 'counts are kept by RATELIMITLY["CLIENT"], so remove it',
    "timer": "time is the store's, so in tests use memory:// and memory.advance()",
    "throttle_success": "to count only some requests, define charge_if(self, status)",
    "history": "the store keeps it, so read self.decision instead",
}


class _Refused(APIException):
    """A refusal other than REST framework's own `Throttled`."""

    def __init__(self, refusal: Response) -> None:
        body = refusal.body
        text = body if isinstance(body, str) else body.decode(errors="replace")
        super().__init__(text.strip(), "refused")
        self.status_code = refusal.status


def _names_used_by(member: object) -> tuple[str, ...]:
    code = getattr(member, "__code__", None)
    return code.co_names if code and "self" in code.co_varnames else ()


class SimpleRateThrottle:
    """The base of the throttles. A subclass defines `get_cache_key`.

    As in REST framework, a subclass may set `scope`, `rate`, `num_requests` and `duration`, and
    override `get_rate`, `parse_rate`, `get_ident`, `allow_request`, `throttle_failure` and `wait`.
    One that has `cache`, `timer` or `throttle_success`, or uses `history`, is refused when it is
    defined. A rate may hold several, as in "10/s; 1000/day".

    Attributes:
        decision: The `Decision` of the last `allow_request`, or `None`.
        charge_if: Define it as a method of the response's status. The token is taken before the
            work, and given back unless it returns true. The service can't do that.
    """

    scope: str | None = None
    rate: str | None = None
    num_requests: int | None = None
    duration: float | None = None
    cache_format = "throttle_%(scope)s_%(ident)s"
    charge_if: Callable[[int], object] | None = None
    decision: Any = None

    _wait: int | None = None
    # The scope, the rate and its two numbers, as they were when each last followed from the others.
    _read: tuple[object, object, object] = (None, None, (None, None))

    def __init_subclass__(cls) -> None:
        members = {name: getattr(cls, name) for name in dir(cls)}
        uses = {name for it in members.values() for name in _names_used_by(it)} & {"history"}
        for name in _NOT_HONOURED.keys() & {*members, *uses}:
            raise ImproperlyConfigured(f"{cls.__name__} can't have {name}: {_NOT_HONOURED[name]}")
        if isinstance(cls.rate, str) and cls.parse_rate is SimpleRateThrottle.parse_rate:
            _limits_of(cls.__name__, cls.rate)
        if cls.charge_if is not None:
            require_arguments("charge_if, as a method,", object.__new__(cls).charge_if, "status")
            if settings.configured:
                project().judge._require_possible((), cls.charge_if)

    def __init__(self) -> None:
        if type(self).get_scope is SimpleRateThrottle.get_scope:
            self.rate = self.rate or self.get_rate()
            self._read = self.scope, None, (None, None)
            self._follow_changes()

    def get_scope(self, request: Any, view: Any) -> str | None:
        """Override this to pick the entry of DEFAULT_THROTTLE_RATES, or `None` for no limit."""
        return self.scope

    def get_rate(self) -> str | None:
        """The rate of `self.scope`, or `None` for no limit."""
        if not self.scope:
            raise ImproperlyConfigured(f"{type(self).__name__} must have a scope or a rate")
        rates = getattr(self, "THROTTLE_RATES", api_settings.DEFAULT_THROTTLE_RATES)
        if self.scope not in rates:
            raise ImproperlyConfigured(f"DEFAULT_THROTTLE_RATES has no rate for {self.scope!r}")
        rate: str | None = rates[self.scope]
        return rate

    def parse_rate(self, rate: str | None) -> tuple[int | None, float | None]:
        """The number of requests, and the window in seconds. Of several rates, the first's."""
        return (None, None) if rate is None else _numbers_of(_limits_of(str(self.scope), rate)[0])

    def get_ident(self, request: Any) -> str:
        """The caller's address. X-Forwarded-For counts only by ADDRESS or NUM_PROXIES."""
        found, hops = project(), api_settings.NUM_PROXIES
        address = found.naming.address if found.has_address or not hops else _behind(hops)
        return address(Request(getattr(request, "_request", request).META))

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        """What tells callers apart, or `None` for no limit."""
        raise NotImplementedError(f"{type(self).__name__} must define get_cache_key")

    def allow_request(self, request: Any, view: Any) -> bool:
        """Take a token. If the view is then refused by another throttle, it is given back."""
        if type(self).get_scope is not SimpleRateThrottle.get_scope:
            self.scope = self.get_scope(request, view)
            if not self.scope:
                return True
        self._follow_changes()
        if self.rate is None:
            return True

        answer = _ThrottledResponse.of(view)
        verdict = Verdict(as_request(request), _name_of_class(type(view)))
        choosing = self._choose(request, view)
        show_decision(run(project().judge._judging.ask(verdict, choosing, answer.verdicts)))
        answer.add(verdict, view)
        self.decision = verdict.decision
        if (refusal := verdict.refusal) is None:
            return True
        if refusal.status != 429 and not (verdict._is_custom and verdict.decision is not None):
            raise _Refused(refusal)
        seconds = refusal.headers.get("Retry-After", "")
        self._wait = int(seconds) if seconds.isdecimal() else None
        return self.throttle_failure()

    def throttle_failure(self) -> bool:
        """What `allow_request` returns for a denial."""
        return False

    def wait(self) -> float | None:
        """The seconds until the denied request would fit."""
        return self._wait

    def _follow_changes(self) -> None:
        """The rate follows the scope and the numbers follow the rate, unless they were set too."""
        scope, rate, numbers = self._read
        if self.scope != scope and self.rate == rate and not type(self).rate:
            # A scope that only splits the buckets of a rate need not have one of its own.
            is_split = rate is not None and type(self).get_scope is SimpleRateThrottle.get_scope
            with suppress(*(ImproperlyConfigured,) if is_split else ()):
                self.rate = self.get_rate()
        if self.rate != rate and (self.num_requests, self.duration) == numbers:
            self.num_requests, self.duration = self.parse_rate(self.rate)
        self._read = self.scope, self.rate, (self.num_requests, self.duration)

    def _choose(self, request: Any, view: Any) -> Steps[Question | None]:
        self.key = key = yield partial(self.get_cache_key, request, view)
        if key is None:
            return None
        limits = [each.per(key) for each in self._limits()]
        return limits, None, for_each(limits, self.charge_if)

    def _limits(self) -> tuple[Limit, ...]:
        name = f"{project().naming.prefix}throttle:{self.scope}"
        return _limits_for(name, self.rate, self.num_requests, self.duration)


class UserRateThrottle(SimpleRateThrottle):
    """Limits each user, and other callers by address. Its scope is "user"."""

    scope: str | None = "user"

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        user = user_id(request)
        return f"address:{self.get_ident(request)}" if user is None else f"user:{user}"


class AnonRateThrottle(SimpleRateThrottle):
    """Limits callers who have not signed in, by address. Its scope is "anon"."""

    scope: str | None = "anon"

    def get_cache_key(self, request: Any, view: Any) -> str | None:
        return f"address:{self.get_ident(request)}" if user_id(request) is None else None


class ScopedRateThrottle(SimpleRateThrottle):
    """As `UserRateThrottle`, for the views that have a `throttle_scope`."""

    scope_attr = "throttle_scope"
    get_cache_key = UserRateThrottle.get_cache_key

    def get_scope(self, request: Any, view: Any) -> str | None:
        return getattr(view, self.scope_attr, None)


class _ThrottledResponse:
    """The verdicts of one request's throttles. A throttle sees no response, so this stands in for
    the `finalize_response` of the view, of which each request has its own instance.
    """

    def __init__(self) -> None:
        self.verdicts: list[Verdict] = []
        self._finalize: Callable[..., Any] | None = None

    @classmethod
    def of(cls, view: Any) -> "_ThrottledResponse":
        attributes = vars(view) if hasattr(view, "finalize_response") else {}
        if (found := attributes.get("_ratelimitly_throttled")) is None:
            found = attributes["_ratelimitly_throttled"] = cls()
        return found

    def add(self, verdict: Verdict, view: Any) -> None:
        self.verdicts.append(verdict)
        if (
            verdict._needs_response
            and self._finalize is None
            and hasattr(view, "finalize_response")
        ):
            self._finalize, view.finalize_response = view.finalize_response, self._finish

    def _finish(self, request: Any, response: Any, *args: Any, **kwargs: Any) -> Any:
        assert self._finalize is not None
        verdicts, self.verdicts = self.verdicts, []
        # Code that calls `allow_request` itself may serve the request in spite of a denial.
        refusals = [each for each in verdicts if each.refusal and _is_sent(each, response)]
        if refusals:
            give_back(verdicts)
            if (refusal := refusals[-1].refusal) and refusals[-1]._is_custom:
                response = http_response(refusal)
        response = self._finalize(request, response, *args, **kwargs)
        for verdict in verdicts:
            project().judge.finish(verdict, response.status_code)
        add_headers([each for each in refusals if each.decision is None], response)
        # After a denial, Retry-After is REST framework's, which has it from `wait`.
        return add_headers(verdicts, response, but=["Retry-After"])


def _is_sent(verdict: Verdict, response: Any) -> bool:
    statuses = 429, verdict.refusal and verdict.refusal.status
    return getattr(response, "exception", False) and response.status_code in statuses


_name_of_class: Callable[[Any], str] = lru_cache(1024)(dotted_name)


@lru_cache(8)
def _behind(hops: int) -> KeyFunction:
    return by_address(trusted_hops=hops)


@lru_cache(1024)
def _limits_of(name: str, rate: str) -> tuple[Limit, ...]:
    try:
        return Limit.many(name, re.sub("[a-z]+ly", lambda it: _ADVERBS.get(it[0], it[0]), rate))
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"the rate of {name!r} is wrong: {error}") from None


@lru_cache(1024)
def _limits_for(name: str, rate: str, count: int, seconds: float) -> tuple[Limit, ...]:
    """Those that the rate names, unless a subclass has made other numbers of it."""
    with suppress(ImproperlyConfigured):
        if _numbers_of((limits := _limits_of(name, rate))[0]) == (count, seconds):
            return limits
    return _limits_of(name, f"{count}/{round(seconds * 1000)}ms")


def _numbers_of(limit: Limit) -> tuple[int, float]:
    seconds, fraction = divmod(limit.window_size_ms, 1000)
    return limit.capacity, limit.window_size_ms / 1000 if fraction else seconds


# Start-up


def _check_settings() -> None:
    judge = project().judge
    for scope, rate in api_settings.DEFAULT_THROTTLE_RATES.items():
        try:
            judge._require_possible(() if rate is None else _limits_of(scope, rate), None)
            _behind(api_settings.NUM_PROXIES or 0)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"settings.REST_FRAMEWORK can't be used: {error}") from None


@checks.register(checks.Tags.urls)
def _check_scopes(**_: object) -> list[checks.CheckMessage]:
    """Find the views whose scope has no rate, which REST framework would meet only at a request."""
    patterns = get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else []
    errors: list[checks.CheckMessage] = []
    for _path, view in views_in(patterns):
        try:
            list(throttles_of(view))
        except ImproperlyConfigured as error:
            errors.append(checks.Error(str(error), obj=view.cls, id="ratelimitly.E001"))
    return errors


def throttles_of(view: Any) -> Iterator[SimpleRateThrottle]:
    """A routed view's throttles. One whose scope or rate needs a request comes without a rate."""
    view_class = getattr(view, "cls", None)
    if view_class is None or isinstance(getattr(view_class, "throttle_classes", None), property):
        return
    instance = view_class(**getattr(view, "initkwargs", {}))
    for kind in getattr(instance, "throttle_classes", ()):
        if isinstance(kind, type) and issubclass(kind, SimpleRateThrottle):
            throttle: Any = (
                kind() if kind.get_rate is SimpleRateThrottle.get_rate else object.__new__(kind)
            )
            scope = getattr(view_class, getattr(kind, "scope_attr", ""), None)
            if kind.get_scope is ScopedRateThrottle.get_scope and not isinstance(scope, property):
                throttle.scope = throttle.get_scope(None, instance)
                if not throttle.scope:
                    continue
                if kind.get_rate is SimpleRateThrottle.get_rate:
                    throttle._follow_changes()
            yield throttle


if settings.configured:
    _check_settings()
