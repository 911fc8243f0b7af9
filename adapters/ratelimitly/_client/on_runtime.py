"""The clients that are built on a runtime. `ratelimitly.embedding` publishes them."""

from abc import ABC, abstractmethod

from .._runtimes.base import AsyncRuntime, SyncRuntime
from .._runtimes.detection import new_async_runtime, new_sync_runtime
from .asynchronous import AsyncClient
from .base import OwnClient
from .sync import SyncClient


class BaseSyncClient(OwnClient, SyncClient, ABC):
    """A `SyncClient` with the usual arguments, for the callers of one loop."""

    @abstractmethod
    def new_runtime(self) -> SyncRuntime:
        """Called on the loop by the first call, and again after a fork or on another loop."""

    def _new_runtime(self) -> SyncRuntime:
        return new_sync_runtime(self.new_runtime)


class BaseAsyncClient(OwnClient, AsyncClient, ABC):
    """An `AsyncClient` with the usual arguments, for the callers of one loop."""

    @abstractmethod
    def new_runtime(self) -> AsyncRuntime:
        """Called on the loop by the first call, and again after a fork or on another loop."""

    def _new_runtime(self) -> AsyncRuntime:
        return new_async_runtime(self.new_runtime)
