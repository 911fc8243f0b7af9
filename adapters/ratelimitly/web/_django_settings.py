"""The RATELIMITLY setting, and the judge that Django's views and throttles share."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from ratelimitly_core.web.judging import Raw
from ratelimitly_core.web.request import DECISION_KEY
from ratelimitly_core.web.verdict import Verdict

from .._extras import needs_extra
from ..blocking import Client
from ._arguments import require_known
from ._judge import Judge
from ._rules import Site, SiteOptions

with needs_extra("django"):
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured
    from django.core.signals import setting_changed
    from django.dispatch import receiver
    from django.utils.module_loading import import_string

_NAMES = ["CLIENT", "ON_UNAVAILABLE", *(name.upper() for name in SiteOptions.__annotations__)]
_NO_USER: Any = object()
_IMPORTED = ("CLIENT", "ON_UNAVAILABLE", "RESPOND", "ON_VERDICT", "ADDRESS")


class Project:
    def __init__(self, setting: object) -> None:
        require_known(setting if isinstance(setting, Mapping) else (), _NAMES)
        if not isinstance(setting, Mapping) or "ON_UNAVAILABLE" not in setting:
            raise ValueError(
                'it must be a dict that says what to do in an outage, as {"ON_UNAVAILABLE": '
                '"local"}; the other choices are "allow" and "deny"'
            )
        options = {}
        for name, value in setting.items():
            is_path = name in _IMPORTED and isinstance(value, str) and "." in value
            options[name.lower()] = import_string(value) if is_path else value
        self.has_address = "address" in options
        self.site = Site(options.pop("address", None), options.pop("prefix", ""))
        client = options.pop("client", Client)
        self.judge = Judge(client=client() if isinstance(client, type) else client, **options)

    def decide(self, request: Any, choose: Callable[[Any], Any]) -> Verdict:
        """Use the scope or environ that an outer middleware has seen, so that headers combine."""
        raw: Raw = getattr(request, "scope", request.META)
        verdict = self.judge.decide(raw, choose)
        if verdict.decision is not None:
            request.META[DECISION_KEY] = verdict.decision
        return verdict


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


def user_id(request: Any) -> str | None:
    if (user := getattr(request, "user", _NO_USER)) is _NO_USER:
        raise ImproperlyConfigured(
            'key="user" needs request.user: add AuthenticationMiddleware to MIDDLEWARE'
        )
    return str(user.pk) if user and user.is_authenticated else None


@receiver(setting_changed)
def _forget(*, setting: str, **_: object) -> None:
    global _project
    if setting == "RATELIMITLY":
        _project = None
