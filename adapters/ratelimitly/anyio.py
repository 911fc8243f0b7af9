"""The client for anyio, on its asyncio or its trio backend."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Self

from ._client.structured import StructuredClient
from ._extras import needs_extra
from .embedding import AsyncRuntime

with needs_extra("anyio"):
    import anyio
    import anyio.abc
    import anyio.lowlevel

    from ._runtimes.anyio import ScopedAsyncioRuntime

if TYPE_CHECKING:
    from ._runtimes.trio import BackgroundRun

__all__ = ["Client"]


class Client(StructuredClient):
    """A client to start with `async with`, or with `await task_group.start(client.serve)`."""

    _background: BackgroundRun | None = None

    def new_runtime(self) -> AsyncRuntime:
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            return ScopedAsyncioRuntime()
        from ._runtimes.trio import TrioRuntime

        return TrioRuntime()

    async def serve(
        self, *, task_status: anyio.abc.TaskStatus[Self] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        """Run the client in the caller's task group until it is closed. Cancelling closes it."""
        _, serve = self._start()
        await serve(lambda: task_status.started(self))

    async def aclose(self) -> None:
        await super().aclose()
        await anyio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        await anyio.lowlevel.checkpoint()
        runtime, serve = self._start()
        if not isinstance(runtime, ScopedAsyncioRuntime):  # which needs no task of its own
            from ._runtimes.trio import BackgroundRun

            self._background = BackgroundRun(serve)
            await self._background.start(self.close)
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            await super().__aexit__(error_type, error, traceback)
        finally:
            if self._background is not None:
                await self._background.join()
