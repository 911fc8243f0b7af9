"""A whole client for an event loop of your own, from a runtime of a few methods.

Subclass `AsyncRuntime` or `SyncRuntime`, and return one from your client's `new_runtime`.
"""

from ._client.on_runtime import BaseAsyncClient, BaseSyncClient
from ._io.runtime import AsyncRuntime, Signal, SyncRuntime

__all__ = ["AsyncRuntime", "BaseAsyncClient", "BaseSyncClient", "Signal", "SyncRuntime"]
