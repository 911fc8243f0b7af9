"""What the engine asks of its driver. Not frozen, as that would triple their cost: don't edit."""

from dataclasses import dataclass, field
from typing import Literal

from .._values import RateLimitResult, ServerEndpoint
from ..errors import ERROR_FOR_STATUS, NoDecision

SendKind = Literal["request", "replay", "delivery", "report"]


@dataclass(slots=True)
class Send:
    """Send `data` to each endpoint, unless the clock has reached `not_after_ms`."""

    data: bytes = field(repr=False)  # with a cookie key it holds the secret
    endpoints: tuple[ServerEndpoint, ...]
    not_after_ms: float
    handle: int
    kind: SendKind


@dataclass(slots=True)
class Complete:
    """A call has ended. `result` is the decision, when there is one."""

    handle: int
    status: int
    result: RateLimitResult | None
    may_have_charged: bool = False

    def error(self) -> NoDecision:
        """The exception that stands for this status, which must not be `RCLIENT_OK`."""
        return ERROR_FOR_STATUS[self.status](may_have_charged=self.may_have_charged)


@dataclass(slots=True)
class Resolve:
    """Look up the servers of the domain `name`, then call `set_endpoints` or `resolve_failed`."""

    name: str


@dataclass(slots=True)
class ChangePort:
    """Bind new sockets for sending, keep reading the old ones, and call `port_changed`."""


@dataclass(slots=True)
class CloseOldPort:
    """Close the sockets that the last `ChangePort` replaced."""


Event = Send | Complete | Resolve | ChangePort | CloseOldPort
