"""A whole client for an event loop of your own, from a runtime of a few methods.

Subclass `AsyncRuntime` or `SyncRuntime`, and return one from your client's `new_runtime`.
"""

from ratelimitly_core.steps import Signal

from ._client.on_runtime import BaseAsyncClient, BaseSyncClient
from ._runtimes.base import AsyncRuntime, SyncRuntime

__all__ = ["AsyncRuntime", "BaseAsyncClient", "BaseSyncClient", "Signal", "SyncRuntime"]
