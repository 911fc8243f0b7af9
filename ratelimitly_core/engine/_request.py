"""One resource request. `Engine` moves it through its states, and only ever forwards."""

from enum import IntEnum, auto
from math import inf
from typing import Final

from .._values import RateLimitResult
from ..checks import BadType
from ..policy import RequestPolicy, timeline_ms
from ._membership import NO_SERVERS, Server


class RequestState(IntEnum):
    QUEUED = auto()
    """It waits for servers, or for room in the window."""

    IN_FLIGHT = auto()
    """It has been sent, and waits for a decision."""

    DELIVERING = auto()
    """It is decided, and goes once more to the servers that have not replied."""

    ENDED = auto()
    """Its call is over. It only keeps buffer space for the replies that it may still draw."""

    GONE = auto()
    """The engine has forgotten it."""


QUEUED: Final = RequestState.QUEUED
IN_FLIGHT: Final = RequestState.IN_FLIGHT
DELIVERING: Final = RequestState.DELIVERING
ENDED: Final = RequestState.ENDED
GONE: Final = RequestState.GONE


class PolicyPlan:
    """A policy, checked against the key and worked out in milliseconds."""

    __slots__ = ("completion_delivery", "ends_ms", "first_round_ms", "horizon_ms", "replay_count")

    def __init__(self, policy: RequestPolicy, dedup_ttl_ms_max: int) -> None:
        if not isinstance(policy, RequestPolicy):
            raise BadType(f"policy must be a RequestPolicy, not {type(policy).__name__}")
        self.ends_ms = timeline_ms(policy, dedup_ttl_ms_max)
        self.first_round_ms = self.ends_ms[0]
        self.horizon_ms = self.ends_ms[-1]
        self.replay_count = policy.replay_count
        self.completion_delivery = policy.completion_delivery


class EngineRequest:
    __slots__ = (
        *("handle", "pdu", "plan", "submitted_ms", "give_up_ms", "state", "request_id"),
        *("membership", "started_ms", "send_delay_ms", "round", "replied", "unreachable", "held"),
        *("replies_due", "reply_cost", "wake_ms"),
    )

    def __init__(
        self, handle: int, pdu: bytes, plan: PolicyPlan, submitted_ms: float, give_up_ms: float
    ) -> None:
        self.handle = handle
        self.pdu = pdu
        self.plan = plan
        self.submitted_ms = submitted_ms
        self.give_up_ms = give_up_ms
        self.state = QUEUED

        self.request_id = b""
        self.membership = NO_SERVERS
        self.started_ms = inf
        self.send_delay_ms = 0.0
        self.round = 0
        self.replied: tuple[int, ...] = ()
        self.unreachable = 0
        # The first round's best reply so far, with its server and round trip.
        self.held: tuple[RateLimitResult, Server, float] | None = None

        # These belong to the window and the timers.
        self.replies_due = 0
        self.reply_cost = 0
        self.wake_ms = inf

    @property
    def is_open(self) -> bool:
        """Whether its caller still waits for it."""
        return self.state <= IN_FLIGHT

    @property
    def horizon_at_ms(self) -> float:
        return self.started_ms + self.plan.horizon_ms

    @property
    def next_turn_ms(self) -> float:
        """While it is in flight: when its round ends or its caller gives up."""
        return min(self.started_ms + self.plan.ends_ms[self.round], self.give_up_ms)
