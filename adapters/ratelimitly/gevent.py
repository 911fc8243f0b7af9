"""The client for gevent, with or without monkey-patching."""

from ._extras import needs_extra
from .embedding import BaseSyncClient, SyncRuntime

with needs_extra("gevent"):
    import gevent  # noqa: F401 - named first, so that the error says what is missing

    from ._runtimes.gevent import GeventRuntime

__all__ = ["Client"]


class Client(BaseSyncClient):
    """A client for the greenlets of one thread. It binds to that thread's hub on first use."""

    def new_runtime(self) -> SyncRuntime:
        return GeventRuntime(on_fork=self._session.notice_fork)
