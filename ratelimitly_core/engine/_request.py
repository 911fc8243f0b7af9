"""The state of one resource request. `Engine` makes every transition.

QUEUED     -> IN_FLIGHT    the window has room: first send
QUEUED     -> (gone)       cancelled, shed, timed out, or no server is known
IN_FLIGHT  -> DELIVERING   decided, and some server has not replied
IN_FLIGHT  -> ENDED        decided, timed out, cancelled, or never left
DELIVERING -> ENDED        completion delivery has gone to those still missing
ENDED      -> (gone)       no reply is still due, or the horizon has passed
"""

from math import inf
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

    __slots__ = ("completion_delivery", "ends_ms", "first_round_ms", "horizon_ms", "replay_count")

    def __init__(self, policy: RequestPolicy, dedup_ttl_ms_max: int) -> None:
        if not isinstance(policy, RequestPolicy):
            raise TypeError(f"policy must be a RequestPolicy, not {type(policy).__name__}")
        self.ends_ms = timeline_ms(policy, dedup_ttl_ms_max)
        self.first_round_ms = self.ends_ms[0]
        self.horizon_ms = self.ends_ms[-1]
        self.replay_count = policy.replay_count
        self.completion_delivery = policy.completion_delivery


class Request:
    """There is no `__init__`, and rarely used fields have defaults: the hot path sets few."""

    # Set by `Engine.submit`.
    handle: int
    state: int
    pdu: bytes
    plan: Plan
    submitted_ms: float
    give_up_ms = inf

    # Set at the first send.
    request_id: bytes
    membership: Membership
    started_ms: float
    replied: tuple[int, ...]
    replies_due: int
    reply_cost: int

    wake_ms = inf
    send_delay_ms = 0.0
    round = 0
    unreachable = 0
    held: tuple[RateLimitResult, Server, float] | None = None  # round 0's best reply, with its RTT

    @property
    def horizon_at_ms(self) -> float:
        return self.started_ms + self.plan.horizon_ms
