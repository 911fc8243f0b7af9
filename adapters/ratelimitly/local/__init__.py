"""Stand-ins for the service: a cluster of model r-servers with its own DNS, and `memory`."""

from . import memory
from ._cluster import LocalCluster
from ._keys import new_auth_key
from ._replica import LocalReplica

__all__ = ["LocalCluster", "LocalReplica", "memory", "new_auth_key"]
