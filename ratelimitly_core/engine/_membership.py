"""Which servers there are, and when to look them up again."""

from collections.abc import Iterable
from math import inf

from .._checks import U64_MAX, require_int, require_number
from .._values import ServerEndpoint

MAX_ENDPOINTS = 64
_FIRST_BACKOFF_MS = 100
_MAX_BACKOFF_MS = 5000
_MIN_EARLY_REFRESH_INTERVAL_MS = 1000


class Server:
    """What has been seen of one server."""

    __slots__ = ("endpoint_count", "heard_ms", "lowest_rtt_ms", "silent")

    def __init__(self) -> None:
        self.endpoint_count = 0
        self.heard_ms = -inf
        self.lowest_rtt_ms = inf
        self.silent = False


class Membership:
    """One answer to "which servers are there?". A request keeps the one that it started with."""

    __slots__ = ("endpoints", "oldest_id", "replies_per_send", "server_count", "servers", "unnamed")

    def __init__(self, endpoints: Iterable[ServerEndpoint]) -> None:
        self.endpoints = keep_oldest(endpoints)
        by_id: dict[int | None, Server] = {}
        for endpoint in self.endpoints:
            by_id.setdefault(endpoint.server_id, Server()).endpoint_count += 1
        self.servers = by_id
        # Stands for every id outside the snapshot, when some endpoint has no id.
        self.unnamed = by_id.get(None)
        self.oldest_id = self.endpoints[0].server_id if self.endpoints else None
        self.server_count = len(by_id) + (self.unnamed.endpoint_count - 1 if self.unnamed else 0)
        self.replies_per_send = len(self.endpoints)

    def set_silent(self, server: Server, silent: bool) -> None:
        """No buffer space is kept for a silent server, or a dead replica would slow the rest."""
        server.silent = silent
        self.replies_per_send = sum(
            each.endpoint_count for each in self.servers.values() if not each.silent
        )

    def missing(self, replied: tuple[int, ...]) -> tuple[ServerEndpoint, ...]:
        if len(replied) >= self.server_count:
            return ()
        return tuple([each for each in self.endpoints if each.server_id not in replied])


def keep_oldest(endpoints: Iterable[ServerEndpoint]) -> tuple[ServerEndpoint, ...]:
    """Check the endpoints, drop repeats, and keep at most 64, oldest server first."""
    distinct: dict[object, ServerEndpoint] = {}
    for endpoint in endpoints:
        if not isinstance(endpoint, ServerEndpoint):
            raise TypeError(f"endpoints must be ServerEndpoint, not {type(endpoint).__name__}")
        if endpoint.server_id is not None:
            require_int("server_id", endpoint.server_id, 0, U64_MAX)
        require_number("ttl_ms", endpoint.ttl_ms, zero_allowed=True)
        distinct.setdefault((endpoint.family, endpoint.address, endpoint.server_id), endpoint)
    by_age = sorted(
        distinct.values(), key=lambda each: inf if each.server_id is None else each.server_id
    )
    return tuple(by_age[:MAX_ENDPOINTS])


class LookupPacer:
    """One lookup at a time: at the TTL, sooner after a timeout, with back-off after a failure."""

    def __init__(self, refresh_interval_ms: float) -> None:
        self.due_ms = -inf
        self.running = False
        self._refresh_interval_ms = refresh_interval_ms
        self._started_ms: float | None = None
        self._backoff_ms = 0

    def start(self, now_ms: float) -> None:
        self.running = True
        self.due_ms = inf
        self._started_ms = now_ms

    def succeeded(self, membership: Membership, now_ms: float) -> None:
        self.running = False
        self._backoff_ms = 0
        if self._started_ms is None:
            self.due_ms = inf  # nobody asked for these endpoints, so they are static
        else:
            ttls_ms = [each.ttl_ms for each in membership.endpoints if each.ttl_ms]
            self.due_ms = now_ms + min([self._refresh_interval_ms, *ttls_ms])

    def failed(self, jitter: float, now_ms: float) -> None:
        """`jitter`, from 0 to 1, takes up to a fifth off the wait."""
        self.running = False
        self._backoff_ms = min(2 * self._backoff_ms or _FIRST_BACKOFF_MS, _MAX_BACKOFF_MS)
        self.due_ms = now_ms + self._backoff_ms * (1 - jitter / 5)

    def bring_forward(self) -> None:
        """A restarted server has a new id, and looks like silence until it is looked up."""
        if self._started_ms is not None and not self.running and not self._backoff_ms:
            self.due_ms = min(self.due_ms, self._started_ms + _MIN_EARLY_REFRESH_INTERVAL_MS)
