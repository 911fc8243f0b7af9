"""The error tree."""

from __future__ import annotations

from math import ceil
from typing import TYPE_CHECKING, ClassVar

from . import _values

if TYPE_CHECKING:
    from .decision import Decision

__all__ = [
    "ERROR_FOR_STATUS",
    "ClientClosed",
    "CryptoFailed",
    "Denied",
    "HeldBack",
    "InvalidKey",
    "NoDecision",
    "NoServers",
    "RateLimitlyError",
    "SendFailed",
    "Shed",
    "TimedOut",
]


class RateLimitlyError(Exception):
    """The base of this library's errors."""


class InvalidKey(RateLimitlyError, ValueError):
    """The API key or the URL is missing, or can't be read."""


class Denied(RateLimitlyError):
    """The store said no. `decision` tells why, and for how long."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        causes = ", ".join(repr(item) for item in self.decision.denied_by) or "the server"
        retry_after = self.decision.retry_after
        if retry_after is None:
            return f"denied by {causes}"
        return f"denied by {causes}; try again in about {format_wait(retry_after)} s"


def format_wait(seconds: float) -> str:
    """Rounded up, so that the wait is long enough."""
    if seconds >= 10:
        return f"{ceil(seconds):,}"
    return f"{ceil(round(seconds * 100, 6)) / 100:g}"


class NoDecision(RateLimitlyError):
    """Neither a grant nor a denial. What follows is the application's choice.

    `may_have_charged` is true when the request was sent, so a server may have taken its tokens.
    """

    status: ClassVar[int] = _values.RCLIENT_ERR_TIMEOUT
    _advice: ClassVar[str] = "no decision"

    def __init__(self, message: str | None = None, *, may_have_charged: bool = False) -> None:
        super().__init__(message or self._advice)
        self.may_have_charged = may_have_charged


class SendFailed(NoDecision):
    """The request could not be delivered to any server, or Redis refused it."""

    status = _values.RCLIENT_ERR_IO
    _advice = (
        "the request could not be sent to any server: check routes, firewall rules and the "
        "limit on open files"
    )


class TimedOut(NoDecision):
    """No valid reply came in time."""

    status = _values.RCLIENT_ERR_TIMEOUT
    _advice = (
        "no server replied in time: check the key (a wrong one is met with silence), this "
        "machine's clock, UDP reachability and the policy's unit_ms, or run `ratelimitly doctor`"
    )


class CryptoFailed(NoDecision):
    """Randomness or encryption failed on this machine."""

    status = _values.RCLIENT_ERR_AUTH
    _advice = (
        "randomness or encryption failed, so nothing was sent: check the operating system's "
        "random source and the cryptography package"
    )


class NoServers(NoDecision):
    """Discovery has found no server."""

    status = _values.RCLIENT_ERR_DNS
    _advice = (
        "no server is known: check dns_srv, the DNS server (RCLIENT_DNS_SERVER) and the key, "
        "or run `ratelimitly doctor`"
    )


class ClientClosed(NoDecision):
    """The client was closed before or during the call."""

    status = _values.RCLIENT_ERR_CONFIG
    _advice = "the client is closed: keep it open while it is in use, or make a new one"


class Shed(NoDecision):
    """The client gave the request up without sending it, or `memory://` is full."""

    status = _values.RCLIENT_ERR_NOMEM
    _advice = (
        "the client shed the request because its queue was full or too slow: lower the load, "
        "or raise max_queued or max_queue_ms"
    )


class HeldBack(Shed):
    """A gate, or a flow-control strategy in front of the client, held the call back."""

    _advice = (
        "the client's flow-control strategy held the request back, as a breaker does after "
        "failures: it recovers by itself once the servers answer"
    )


ERROR_FOR_STATUS: dict[int, type[NoDecision]] = {
    error.status: error
    for error in (SendFailed, TimedOut, CryptoFailed, NoServers, ClientClosed, Shed)
}
