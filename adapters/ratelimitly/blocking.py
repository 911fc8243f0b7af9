"""The client for blocking I/O."""

from ratelimitly_core import SendFailed

from ._session import Session
from ._sync import SyncBase
from ._threads import ThreadDriver

__all__ = ["Client"]


class Client(SyncBase):
    """A client that threads can share, and that gives each forked process its own socket."""

    def _make_driver(self, session: Session) -> ThreadDriver:
        try:
            return ThreadDriver(session)
        except OSError as error:  # out of descriptors
            raise SendFailed from error
