"""The client for blocking I/O."""

from ._client.base import OwnClient
from ._client.sync import SyncClient
from ._runtimes.threads import ThreadRuntime

__all__ = ["Client"]


class Client(OwnClient, SyncClient):
    """A client that threads can share, and that gives each forked process its own sockets."""

    def _new_runtime(self) -> ThreadRuntime:
        return ThreadRuntime()
