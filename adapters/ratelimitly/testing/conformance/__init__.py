"""The scenarios that every runtime must pass, to run on your own.

Fill in a `CallbackHarness`, an `AsyncHarness` or a `SyncHarness`, and call `run_scenario` for each
of `SCENARIOS`.
"""

from ._harness import AsyncHarness, CallbackHarness, SyncHarness
from ._runner import SCENARIOS, run_scenario

__all__ = ["SCENARIOS", "AsyncHarness", "CallbackHarness", "SyncHarness", "run_scenario"]
