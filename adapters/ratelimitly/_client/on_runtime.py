"""The clients that are built on a runtime. `ratelimitly.embedding` publishes them."""

from abc import abstractmethod

from ratelimitly_core import Engine

from .._io.links import AsyncLink, SyncLink, SyncLoopLink
from .._io.runtime import AsyncRuntime, SyncRuntime
from .._io.settings import Settings
from .asynchronous import AsyncMethods
from .base import OwnClient
from .sync import SyncMethods


class BaseSyncClient(OwnClient[SyncLink], SyncMethods):
    """A `SyncClient` with the usual arguments, for the callers of one loop."""

    @abstractmethod
    def new_runtime(self) -> SyncRuntime:
        """Called on the loop by the first call, and again after a fork or on another loop."""

    def _new_link(self, settings: Settings, engine: Engine) -> SyncLink:
        runtime = self.new_runtime()
        if not isinstance(runtime, SyncRuntime):
            raise TypeError(f"new_runtime must return a SyncRuntime, not {type(runtime).__name__}")
        if settings.in_memory:
            from .._memory.links import SyncStoreLink

            return SyncStoreLink(settings, engine, runtime)
        return SyncLoopLink(settings, engine, runtime)


class BaseAsyncClient(OwnClient[AsyncLink], AsyncMethods):
    """An `AsyncClient` with the usual arguments, for the callers of one loop."""

    @abstractmethod
    def new_runtime(self) -> AsyncRuntime:
        """Called on the loop by the first call, and again after a fork or on another loop."""

    def _new_link(self, settings: Settings, engine: Engine) -> AsyncLink:
        runtime = self.new_runtime()
        if not isinstance(runtime, AsyncRuntime):
            raise TypeError(
                f"new_runtime must return an AsyncRuntime, not {type(runtime).__name__}"
            )
        if settings.in_memory:
            from .._memory.links import AsyncStoreLink

            return AsyncStoreLink(settings, engine, runtime)
        return AsyncLink(settings, engine, runtime)
