"""The client for blocking I/O."""

from ._session import Session
from ._sync import SyncBase
from ._threads import ThreadDriver

__all__ = ["Client"]


class Client(SyncBase):
    """A client that threads can share, and that gives each forked process its own socket."""

    def _make_driver(self, session: Session) -> ThreadDriver:
        return ThreadDriver(session)
