"""The RateLimitly client as pure code: no socket, clock, thread or randomness of its own."""

from typing import TYPE_CHECKING

from ._values import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    GuardResult,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ResourceResult,
    ServerEndpoint,
    ServiceLatencyReport,
)
from .credential import AuthKeyInfo, encode_auth_key, parse_auth_key
from .decision import Decision, GuardOutcome, LimitOutcome
from .errors import (
    ClientClosed,
    CryptoFailed,
    Denied,
    HeldBack,
    InvalidKey,
    NoDecision,
    NoServers,
    RateLimitlyError,
    SendFailed,
    Shed,
    TimedOut,
)
from .identifiers import r_client_derive_bucket_id, r_client_derive_latency_tracker_id
from .limits import Guard, Limit
from .policy import (
    ExponentialSchedule,
    FixedSchedule,
    LinearSchedule,
    RequestPolicy,
    Schedule,
    default_request_policy,
)

if TYPE_CHECKING:
    from .engine import (
        ChangePort,
        CloseOldPort,
        Complete,
        Engine,
        Event,
        Resolve,
        Send,
        Statistics,
        steering_ports,
    )
else:

    def __getattr__(name: str) -> object:
        """The engine loads on first use: a module that only defines limits doesn't need it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import engine

        globals()[name] = getattr(engine, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "RCLIENT_ERR_AUTH",
    "RCLIENT_ERR_CONFIG",
    "RCLIENT_ERR_DNS",
    "RCLIENT_ERR_IO",
    "RCLIENT_ERR_NOMEM",
    "RCLIENT_ERR_PROTOCOL",
    "RCLIENT_ERR_TIMEOUT",
    "RCLIENT_OK",
    "AuthKeyInfo",
    "ChangePort",
    "ClientClosed",
    "CloseOldPort",
    "Complete",
    "CryptoFailed",
    "Decision",
    "Denied",
    "Engine",
    "Event",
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
    "RateLimitlyError",
    "RequestPolicy",
    "Resolve",
    "ResourceRequest",
    "ResourceResult",
    "Schedule",
    "Send",
    "SendFailed",
    "ServerEndpoint",
    "ServiceLatencyReport",
    "Shed",
    "Statistics",
    "TimedOut",
    "default_request_policy",
    "encode_auth_key",
    "parse_auth_key",
    "r_client_derive_bucket_id",
    "r_client_derive_latency_tracker_id",
    "steering_ports",
]
