"""Buckets and latency trackers in bounded memory, and the rule for reporting work to them."""

from ._ledger import Ledger
from ._ledger import samples_for_work as samples_for_work
from ._own_grants import OwnGrants

__all__ = ["Ledger", "OwnGrants"]
