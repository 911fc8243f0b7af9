"""Buckets and latency trackers in bounded memory, and the rule for reporting work to them."""

from ._ledger import Ledger, samples_for_work
from ._own_grants import OwnGrants, tightness

__all__ = ["Ledger", "OwnGrants", "samples_for_work", "tightness"]
