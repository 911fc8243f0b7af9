"""The client for anyio, on its asyncio or its trio backend."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ratelimitly_core import Complete

from ._asyncio_driver import AsyncioDriver
from ._driver import Start
from ._extras import needs_extra
from ._session import Session
from ._structured import StructuredBase

with needs_extra("anyio"):
    import anyio
    import anyio.abc
    import anyio.lowlevel

if TYPE_CHECKING:
    from ._trio_driver import BackgroundRun, TrioDriver

__all__ = ["Client"]


class _ScopedAsyncioDriver(AsyncioDriver):
    """The asyncio binding, made to send nothing from inside a cancelled scope."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._checkpoint_if_cancelled = (
            anyio.lowlevel.current_token().backend_class.checkpoint_if_cancelled
        )
        self._released_event = asyncio.Event()

    async def call(self, start: Start) -> Complete:
        await self._checkpoint_if_cancelled()
        return await super().call(start)

    async def run(self, started: Callable[[], object]) -> None:
        try:
            started()
            await self._released_event.wait()
        finally:
            self.abort()

    def release(self) -> None:
        super().release()
        self._released_event.set()


class Client(StructuredBase["_ScopedAsyncioDriver | TrioDriver"]):
    """A client to start with `async with`, or with `await task_group.start(client.serve)`."""

    _background: BackgroundRun | None = None

    def _new_driver(self, session: Session) -> _ScopedAsyncioDriver | TrioDriver:
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            return _ScopedAsyncioDriver(session)
        from ._trio_driver import TrioDriver

        return TrioDriver(session)

    async def serve(
        self, *, task_status: anyio.abc.TaskStatus[Self] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        """Run the client in the caller's task group until it is closed. Cancelling closes it."""
        await self._start().run(lambda: task_status.started(self))

    async def aclose(self) -> None:
        await super().aclose()
        await anyio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        await anyio.lowlevel.checkpoint()
        driver = self._start()
        if not isinstance(driver, _ScopedAsyncioDriver):  # which needs no task of its own
            from ._trio_driver import BackgroundRun

            self._background = BackgroundRun(driver)
            await self._background.start()
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            await super().__aexit__(error_type, error, traceback)
        finally:
            if self._background is not None:
                await self._background.join()
