"""An independent RateLimitly client. Each runtime's `Client` is in the module of that name."""

from importlib import import_module
from typing import TYPE_CHECKING

from ratelimitly_core import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    AuthKeyInfo,
    ClientClosed,
    CryptoFailed,
    Decision,
    Denied,
    ExponentialSchedule,
    FixedSchedule,
    Guard,
    GuardOutcome,
    GuardResult,
    HeldBack,
    InvalidKey,
    LatencyGuard,
    Limit,
    LimitOutcome,
    LinearSchedule,
    NoDecision,
    NoServers,
    RateLimitlyError,
    RateLimitResult,
    RequestPolicy,
    ResourceRequest,
    ResourceResult,
    Schedule,
    SendFailed,
    ServiceLatencyReport,
    Shed,
    TimedOut,
    default_request_policy,
    parse_auth_key,
    r_client_derive_bucket_id,
    r_client_derive_latency_tracker_id,
)

from . import _install  # noqa: F401 - warns if the official package is installed too
from ._version import __version__

if TYPE_CHECKING:
    from ratelimitly_core import Statistics

    from ._client.asynchronous import AsyncClient
    from ._client.sync import SyncClient
    from .client import AsyncRateLimitlyClient, RateLimitlyClient
else:
    # Loaded on first use, so that a program pays only for the runtime that it has.
    _LAZY_NAMES = {
        "Statistics": "ratelimitly_core",
        "AsyncClient": "._client.asynchronous",
        "SyncClient": "._client.sync",
        "AsyncRateLimitlyClient": ".client",
        "RateLimitlyClient": ".client",
    }
    # After `import ratelimitly`, programs for the official client find these as attributes.
    _LAZY_MODULES = {"auth", "client", "discovery", "policy", "protocol", "types"}

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return import_module(f".{name}", __name__)
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(_LAZY_NAMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_NAMES})


__all__ = [
    "RCLIENT_ERR_AUTH",
    "RCLIENT_ERR_CONFIG",
    "RCLIENT_ERR_DNS",
    "RCLIENT_ERR_IO",
    "RCLIENT_ERR_NOMEM",
    "RCLIENT_ERR_PROTOCOL",
    "RCLIENT_ERR_TIMEOUT",
    "RCLIENT_OK",
    "AsyncClient",
    "AsyncRateLimitlyClient",
    "AuthKeyInfo",
    "ClientClosed",
    "CryptoFailed",
    "Decision",
    "Denied",
    "ExponentialSchedule",
    "FixedSchedule",
    "Guard",
    "GuardOutcome",
    "GuardResult",
    "HeldBack",
    "InvalidKey",
    "LatencyGuard",
    "Limit",
    "LimitOutcome",
    "LinearSchedule",
    "NoDecision",
    "NoServers",
    "RateLimitResult",
    "RateLimitlyClient",
    "RateLimitlyError",
    "RequestPolicy",
    "ResourceRequest",
    "ResourceResult",
    "Schedule",
    "SendFailed",
    "ServiceLatencyReport",
    "Shed",
    "Statistics",
    "SyncClient",
    "TimedOut",
    "__version__",
    "default_request_policy",
    "parse_auth_key",
    "r_client_derive_bucket_id",
    "r_client_derive_latency_tracker_id",
]
