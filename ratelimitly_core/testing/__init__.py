"""A deterministic simulator and invariant checks. The `strategies` module needs hypothesis."""

from ._checked import CheckedEngine
from ._cluster import Cluster
from ._datagrams import Header, forge_reply, read_header
from ._faults import (
    ClockSkew,
    Corrupt,
    Crash,
    Delay,
    DnsChange,
    DnsFailure,
    Drop,
    Duplicate,
    FailSend,
    Fault,
    Partition,
    Reorder,
    Stall,
)
from ._host import Host
from ._scheduler import Follower
from ._scripted import Call, ScriptedClient
from ._simulation import Simulation
from ._timeline import InvariantViolation, StepLimitExceeded, Timeline

__all__ = [
    "Call",
    "CheckedEngine",
    "ClockSkew",
    "Cluster",
    "Corrupt",
    "Crash",
    "Delay",
    "DnsChange",
    "DnsFailure",
    "Drop",
    "Duplicate",
    "FailSend",
    "Fault",
    "Follower",
    "Header",
    "Host",
    "InvariantViolation",
    "Partition",
    "Reorder",
    "ScriptedClient",
    "Simulation",
    "Stall",
    "StepLimitExceeded",
    "Timeline",
    "forge_reply",
    "read_header",
]
