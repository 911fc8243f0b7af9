"""What the engine asks of its driver. Nobody changes an event, though for speed none is frozen."""

from dataclasses import dataclass, field
from typing import Literal

from .._values import RateLimitResult, ServerEndpoint
from ..errors import ERROR_FOR_STATUS, NoDecision, TimedOut

SendKind = Literal["request", "replay", "delivery", "report"]

_UNSENT = "This request was never sent: it was waiting for the DNS lookup, or in the queue"


@dataclass(slots=True)
class Send:
    """Send `data` to each endpoint's `address`, unless the clock has reached `not_after_ms`.

    Look at the clock just before each copy. If the socket refuses one, call `send_failed`, but
    not for a full buffer or an ICMP error, which are only loss.
    """

    data: bytes = field(repr=False)
    """One datagram. With a cookie key it holds the secret, so don't log it."""

    endpoints: tuple[ServerEndpoint, ...]
    """Where it goes. Each needs a socket of its own `family`."""

    not_after_ms: float
    """From this time on, a server could take the datagram for a new request and charge again."""

    handle: int
    """The call that it belongs to. It is negative for a batch of reports."""

    kind: SendKind
    """A first send, a later round, a completion delivery, or latency samples."""


@dataclass(slots=True)
class Complete:
    """A call has ended: wake its caller.

    `Decision(result, limits, guards)` reads a result. Without one, `error()` says why.
    """

    handle: int
    """What the engine returned when the call began."""

    status: int
    """`RCLIENT_OK`, which for a request means a grant or a denial, or else why there is neither."""

    result: RateLimitResult | None
    """The decision, when there is one."""

    may_have_charged: bool = False
    """Whether the request was sent, so that a server may have taken its tokens."""

    def error(self) -> NoDecision:
        """The exception that stands for this status, which must not be `RCLIENT_OK`."""
        kind = ERROR_FOR_STATUS[self.status]
        if kind is TimedOut and not self.may_have_charged:
            return TimedOut(f"{kind()}. {_UNSENT}")
        return kind(may_have_charged=self.may_have_charged)


@dataclass(slots=True)
class Resolve:
    """Look up the SRV records of `_ratelimitly._udp.<name>`, without blocking the loop.

    Always answer with `set_endpoints` or `resolve_failed`, as no other lookup starts until then.
    `ratelimitly.discovery.discover_server_endpoints(name)` does the lookup, for a worker thread.
    """

    name: str
    """The domain whose SRV records name them."""


@dataclass(slots=True)
class ChangePort:
    """Bind new sockets for sending, keep reading the old ones, and call `port_changed`.

    Each family's socket takes the first free port of `steering_ports(current_port)`. Only an
    engine made with `steering=True` asks for this.
    """


@dataclass(slots=True)
class CloseOldPort:
    """Close the sockets that the last `ChangePort` replaced."""


Event = Send | Complete | Resolve | ChangePort | CloseOldPort
