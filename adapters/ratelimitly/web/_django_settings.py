"""The RATELIMITLY setting, and what Django's views and REST framework's throttles share."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ratelimitly_core import InvalidKey
from ratelimitly_core.web.request import DECISION_KEY, Request
from ratelimitly_core.web.response import Response, render
from ratelimitly_core.web.verdict import Verdict

from .._extras import needs_extra
from ..blocking import Client
from ._arguments import read_switch, require_known
from ._judge import Judge
from ._limiter import IntegrationOptions, set_up

with needs_extra("django"):
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured
    from django.core.signals import setting_changed
    from django.dispatch import receiver
    from django.http import HttpResponse
    from django.utils.module_loading import import_string

_NAMES = ["CLIENT", *(name.upper() for name in IntegrationOptions.__annotations__)]
_NO_USER: Any = object()
_IMPORTED = ("CLIENT", "ON_UNAVAILABLE", "EXEMPT_WHEN", "RESPOND", "ON_VERDICT", "ADDRESS")


class Project:
    def __init__(self, setting: object) -> None:
        setting = setting if isinstance(setting, Mapping) else {}
        require_known(setting, _NAMES)
        is_enabled = read_switch("ENABLED", setting.get("ENABLED", True))
        if is_enabled and "ON_UNAVAILABLE" not in setting:
            raise ValueError(
                'it must be a dict that says what to do in an outage, as {"ON_UNAVAILABLE": '
                '"local"}; the other choices are "allow" and "deny"'
            )
        options: dict[str, Any] = {"client": Client}
        for name, value in setting.items():
            is_path = name in _IMPORTED and isinstance(value, str) and "." in value
            options[name.lower()] = (
                import_string(value) if is_path and "://" not in value else value
            )
        if isinstance(client := options.pop("client"), type | str):
            with suppress(*() if is_enabled else (InvalidKey,)):
                options["client"] = Client(client) if isinstance(client, str) else client()
        else:
            options["client"] = client
        self.has_address = "address" in options
        self.judge, self.naming = set_up(Judge, ("request",), **options)


_project: Project | None = None
_lock = threading.RLock()


def project() -> Project:
    global _project
    if (found := _project) is None:
        try:
            made = Project(getattr(settings, "RATELIMITLY", None))
        except (ImportError, TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"settings.RATELIMITLY can't be used: {error}") from error
        with _lock:  # threads that start together must end up with the same one
            found = _project = _project or made
    return found


@receiver(setting_changed)
def _forget(*, setting: str, **_: object) -> None:
    global _project
    if setting == "RATELIMITLY":
        _project = None


def as_request(request: Any) -> Request:
    """Use the scope or environ that an outer middleware has seen, so that headers combine."""
    plain = getattr(request, "_request", request)  # REST framework's proxy is slow to miss
    return Request(getattr(plain, "scope", plain.META), request)


def show_decision(verdict: Verdict) -> Verdict:
    """Under ASGI, `request.META` is not what was judged."""
    if verdict.decision is not None and not verdict.request._is_wsgi:
        verdict.request.native.META[DECISION_KEY] = verdict.decision
    return verdict


def user_id(request: Any) -> str | None:
    if (user := getattr(request, "user", _NO_USER)) is _NO_USER:
        raise ImproperlyConfigured(
            'key="user" needs request.user: add AuthenticationMiddleware to MIDDLEWARE'
        )
    return str(user.pk) if user and user.is_authenticated else None


def http_response(refusal: Response) -> HttpResponse:
    headers, body = render(refusal, "GET")
    return HttpResponse(body, status=refusal.status, headers=dict(headers))


def add_headers(verdicts: Sequence[Verdict], response: Any, but: Sequence[str] = ()) -> Any:
    if hasattr(response, "headers"):  # or Django tells the developer what the view returned
        for verdict in verdicts:
            if verdict._styles or verdict.refusal:
                for name, value in verdict.headers((*response.headers, *but)).items():
                    response[name] = value
    return response


def dotted_name(view: Any) -> str:
    while isinstance(view, partial) and not hasattr(view, "__qualname__"):
        view = view.func
    named = view if hasattr(view, "__qualname__") else type(view)
    # REST framework's `api_view` renames its class, and leaves the qualified name as it was.
    is_renamed = named.__qualname__.rpartition(".")[2] != named.__name__
    return f"{named.__module__}.{named.__name__ if is_renamed else named.__qualname__}"


def views_in(patterns: Any, prefix: str = "/") -> Iterator[tuple[str, Any]]:
    """Each routed view, and its path as it is written."""
    for pattern in patterns:
        path = prefix + str(pattern.pattern).lstrip("^").rstrip("$")
        yield from views_in(getattr(pattern, "url_patterns", ()), path)
        if getattr(pattern, "callback", None):
            yield path, pattern.callback
