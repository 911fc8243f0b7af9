"""Buckets and latency trackers in bounded memory, and the rule for reporting work to them."""

from ._ledger import Ledger, samples_for_work

__all__ = ["Ledger", "samples_for_work"]
