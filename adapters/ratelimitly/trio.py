"""The client for trio."""

from typing import Self

from ._extras import needs_extra
from ._session import Session
from ._structured import StructuredBase

with needs_extra("trio"):
    import trio

    from ._trio_driver import BackgroundRun, TrioDriver

__all__ = ["Client"]


class Client(StructuredBase[TrioDriver]):
    """A client to start with `async with`, or with `await nursery.start(client.serve)`."""

    def _new_driver(self, session: Session) -> TrioDriver:
        return TrioDriver(session)

    async def serve(self, *, task_status: trio.TaskStatus[Self] = trio.TASK_STATUS_IGNORED) -> None:
        """Run the client in the caller's nursery until it is closed. Cancelling this closes it."""
        await self._start().run(lambda: task_status.started(self))

    async def aclose(self) -> None:
        await super().aclose()
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        background = BackgroundRun(self._start())
        await background.start()
        self._background = background
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            await super().__aexit__(error_type, error, traceback)
        finally:
            await self._background.join()
