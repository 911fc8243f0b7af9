"""A whole client for an event loop of your own, from a runtime of a few methods.

Subclass `CallbackRuntime`, `AsyncRuntime` or `SyncRuntime`, as your callers use callbacks, await
or block. Return one from `new_runtime` in a subclass of the matching client.
"""

from ratelimitly_core.steps import Signal

from ._client.callbacks import BaseCallbackClient
from ._client.on_runtime import BaseAsyncClient, BaseSyncClient
from ._runtimes.base import AsyncRuntime, SyncRuntime
from ._runtimes.callbacks import CallbackRuntime

__all__ = [
    "AsyncRuntime",
    "BaseAsyncClient",
    "BaseCallbackClient",
    "BaseSyncClient",
    "CallbackRuntime",
    "Signal",
    "SyncRuntime",
]
