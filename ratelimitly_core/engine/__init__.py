"""The client's state machine and the events that it emits."""

from ..wire._client import Guards, Label, Resources
from ._engine import Engine
from ._events import ChangePort, CloseOldPort, Complete, Event, Resolve, Send
from ._membership import MAX_ENDPOINTS, keep_oldest
from ._statistics import Statistics
from ._steering import steering_ports

__all__ = [
    "MAX_ENDPOINTS",
    "ChangePort",
    "CloseOldPort",
    "Complete",
    "Engine",
    "Event",
    "Guards",
    "Label",
    "Resolve",
    "Resources",
    "Send",
    "Statistics",
    "keep_oldest",
    "steering_ports",
]
