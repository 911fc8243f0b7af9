"""A pure model of one r-server, for development and tests.

The real servers are closed. The model speaks their wire format, but its algorithms are our own.
"""

from ._replica import Charge, Replica, ReplicaStatistics

__all__ = ["Charge", "Replica", "ReplicaStatistics"]
