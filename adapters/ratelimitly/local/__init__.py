"""A cluster of model r-servers on real sockets, with its own DNS, for development and tests."""

from ._cluster import LocalCluster
from ._keys import new_auth_key
from ._replica import LocalReplica

__all__ = ["LocalCluster", "LocalReplica", "new_auth_key"]
