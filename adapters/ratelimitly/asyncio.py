"""The client for asyncio and uvloop."""

from ._async import AsyncBase
from ._asyncio_driver import AsyncioDriver
from ._session import Session

__all__ = ["Client"]


class Client(AsyncBase):
    """A client that binds to the running loop on first use, and anew once that loop stops."""

    def _make_driver(self, session: Session) -> AsyncioDriver:
        return AsyncioDriver(session)
