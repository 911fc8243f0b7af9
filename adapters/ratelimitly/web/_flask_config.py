"""Flask-Limiter's settings in `app.config`, which are honoured or refused, and never ignored."""

from collections.abc import Mapping
from typing import Any

from ._arguments import read_switch
from ._log import logger

# The argument that takes a setting's place, and how to write it.
_REPLACED = {
    "STORAGE_URI": ("client", "client=Client(url)"),
    "STORAGE_OPTIONS": ("", "the options of the client's URL"),
    "KEY_FUNC": ("key", "key="),
    "KEY_PREFIX": ("prefix", "prefix="),
    "HEADERS_ENABLED": ("reset_headers", 'reset_headers="x-ratelimit"'),
    "SWALLOW_ERRORS": ("on_unavailable", 'on_unavailable="allow"'),
    "IN_MEMORY_FALLBACK": ("", 'on_unavailable="local"'),
    "IN_MEMORY_FALLBACK_ENABLED": ("on_unavailable", 'on_unavailable="local"'),
    "ON_BREACH_CALLBACK": ("respond", "respond="),
    "APPLICATION": ("", "ratelimitly.wsgi.RateLimitMiddleware"),
    "DEFAULTS_EXEMPT_WHEN": ("", "a function as default_limits, which returns 'exempt'"),
    "DEFAULTS_DEDUCT_WHEN": ("", "charge_if= on a blueprint's limit"),
    "DEFAULTS_COST": ("", "cost= on a blueprint's limit"),
    "DEFAULTS_PER_METHOD": ("", "a limit with methods= for each method"),
    "REQUEST_IDENTIFIER": ("", "name= on each limit"),
    "STRATEGY": ("", "nothing, as every window slides"),
    "META": ("", "on_verdict= to count refusals"),
    **dict.fromkeys(
        ("HEADER_LIMIT", "HEADER_REMAINING", "HEADER_RESET", "HEADER_RETRY_AFTER"),
        ("", "an after_request function to rename headers"),
    ),
}


def with_config(settings: dict[str, Any], app: Any) -> dict[str, Any]:
    """Arguments win over `app.config`."""
    config: Mapping[str, Any] = app.config
    found: dict[str, Any] = {}
    if "enabled" not in settings and "RATELIMIT_ENABLED" in config:
        found["enabled"] = read_switch("RATELIMIT_ENABLED", config["RATELIMIT_ENABLED"])
        if not found["enabled"]:
            logger.warning("RATELIMIT_ENABLED is false in app.config, so no limit applies")
    if "limiter" in app.extensions:  # Flask-Limiter runs beside us, and the rest is its own
        return {"default_limits": None} | found | settings
    is_on_trial = read_switch("shadow", settings.get("shadow", False))
    for name, (argument, advice) in _REPLACED.items():
        if config.get(f"RATELIMIT_{name}") and argument not in settings and not is_on_trial:
            raise ValueError(
                f"RATELIMIT_{name} in app.config is not read: remove it, and use {advice}"
            )
    return found | settings
