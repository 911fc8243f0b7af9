"""The state of one resource request. `Engine` makes every transition.

QUEUED     -> IN_FLIGHT    the window has room: first send
QUEUED     -> (gone)       cancelled, shed, timed out, or no server is known
IN_FLIGHT  -> DELIVERING   decided, and some server has not replied
IN_FLIGHT  -> ENDED        decided, timed out, cancelled, or never left
DELIVERING -> ENDED        completion delivery has gone to those still missing
ENDED      -> (gone)       no reply is still due, or the horizon has passed
"""

from typing import Final

from .._values import RateLimitResult
from ..policy import RequestPolicy, timeline_ms
from ._membership import Membership, Server

QUEUED: Final = 0
IN_FLIGHT: Final = 1
DELIVERING: Final = 2
ENDED: Final = 3


class Plan:
    """A policy, checked against the key and worked out in milliseconds."""

    __slots__ = ("completion_delivery", "ends_ms", "horizon_ms", "replay_count")

    def __init__(self, policy: RequestPolicy, dedup_ttl_ms_max: int) -> None:
        if not isinstance(policy, RequestPolicy):
            raise TypeError(f"policy must be a RequestPolicy, not {type(policy).__name__}")
        self.ends_ms = timeline_ms(policy, dedup_ttl_ms_max)
        self.horizon_ms = self.ends_ms[-1]
        self.replay_count = policy.replay_count
        self.completion_delivery = policy.completion_delivery


class Request:
    __slots__ = (
        "give_up_ms",
        "guard_count",
        "handle",
        "held",
        "horizon_at_ms",
        "ids",
        "membership",
        "pdu",
        "plan",
        "replied",
        "replies_due",
        "reply_cost",
        "request_id",
        "round",
        "started_ms",
        "state",
        "submitted_ms",
        "unreachable",
        "wake_ms",
    )

    # Set by `Engine.submit`. There is no __init__, which would cost the hot path a call.
    handle: int
    state: int
    pdu: bytes
    ids: list[bytes]
    guard_count: int
    plan: Plan
    reply_cost: int
    submitted_ms: float
    give_up_ms: float
    wake_ms: float

    # Set at the first send.
    request_id: bytes
    membership: Membership
    started_ms: float
    horizon_at_ms: float
    round: int
    replied: tuple[int, ...]
    held: tuple[RateLimitResult, Server, float] | None  # round 0's best reply and its round trip
    replies_due: int
    unreachable: int
