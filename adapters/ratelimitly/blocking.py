"""The client for blocking I/O."""

from ratelimitly_core import Engine

from ._client.base import OwnClient
from ._client.sync import SyncMethods
from ._io.links import SyncLink
from ._io.settings import Settings
from ._runtimes.pool import Pool

__all__ = ["Client"]


class Client(OwnClient[SyncLink], SyncMethods):
    """A client that threads can share, and that gives each forked process its own sockets."""

    def _new_link(self, settings: Settings, engine: Engine) -> SyncLink:
        if settings.in_memory:
            from ._memory.links import ThreadsLink

            return ThreadsLink(settings, engine)
        return Pool(settings, engine)
