"""The client for trio."""

from typing import Self

from ._client.structured import StructuredClient
from ._extras import needs_extra
from .embedding import AsyncRuntime

with needs_extra("trio"):
    import trio

    from ._runtimes.trio import BackgroundRun, TrioRuntime

__all__ = ["Client"]


class Client(StructuredClient):
    """A client to start with `async with`, or with `await nursery.start(client.serve)`."""

    def new_runtime(self) -> AsyncRuntime:
        return TrioRuntime()

    async def serve(self, *, task_status: trio.TaskStatus[Self] = trio.TASK_STATUS_IGNORED) -> None:
        """Run the client in the caller's nursery until it is closed. Cancelling this closes it."""
        _, serve = self._start()
        await serve(lambda: task_status.started(self))

    async def aclose(self) -> None:
        await super().aclose()
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        _, serve = self._start()
        background = BackgroundRun(serve)
        await background.start(self.close)
        self._background = background
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            await super().__aexit__(error_type, error, traceback)
        finally:
            await self._background.join()
