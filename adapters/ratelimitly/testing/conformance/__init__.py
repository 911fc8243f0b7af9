"""The scenarios that every runtime must pass, to run on your own.

Fill in an `AsyncHarness` or a `SyncHarness`, and call `run_scenario` for each of `SCENARIOS`.
"""

from ._harness import AsyncHarness, SyncHarness
from ._runner import SCENARIOS, run_scenario

__all__ = ["SCENARIOS", "AsyncHarness", "SyncHarness", "run_scenario"]
