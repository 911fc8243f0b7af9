"""The order and pace of `acquire`: who asks now, who sleeps until when, and who is denied."""

from ._line import KnownGrants as KnownGrants
from ._room import WaitingRoom
from ._steps import Ask, GiveUp, Sleep, Step

__all__ = ["Ask", "GiveUp", "Sleep", "Step", "WaitingRoom"]
