"""Status codes and values, where the official client has them."""

from ratelimitly_core import (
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
    ServiceLatencyReport,
)

__all__ = [
    "RCLIENT_ERR_AUTH",
    "RCLIENT_ERR_CONFIG",
    "RCLIENT_ERR_DNS",
    "RCLIENT_ERR_IO",
    "RCLIENT_ERR_NOMEM",
    "RCLIENT_ERR_PROTOCOL",
    "RCLIENT_ERR_TIMEOUT",
    "RCLIENT_OK",
    "GuardResult",
    "LatencyGuard",
    "RateLimitResult",
    "ResourceRequest",
    "ResourceResult",
    "ServiceLatencyReport",
]
