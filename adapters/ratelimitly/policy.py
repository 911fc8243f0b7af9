"""The request policy, where the official client has it."""

from ratelimitly_core import (
    ExponentialSchedule,
    FixedSchedule,
    LinearSchedule,
    RequestPolicy,
    Schedule,
    default_request_policy,
)

__all__ = [
    "ExponentialSchedule",
    "FixedSchedule",
    "LinearSchedule",
    "RequestPolicy",
    "Schedule",
    "default_request_policy",
]
