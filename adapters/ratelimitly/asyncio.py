"""The client for asyncio and uvloop."""

from ._runtimes.asyncio import AsyncioRuntime
from .embedding import AsyncRuntime, BaseAsyncClient

__all__ = ["Client"]


class Client(BaseAsyncClient):
    """A client that binds to the running loop on first use, and anew once that loop stops."""

    def new_runtime(self) -> AsyncRuntime:
        return AsyncioRuntime()
