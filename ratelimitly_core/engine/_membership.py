"""One answer to "which servers are there?", and what has been seen of each server."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import inf

from .._values import ServerEndpoint
from ..checks import U64_MAX, BadType, require_int, require_number

MAX_ENDPOINTS = 64


class Server:
    """What has been seen of one server. It passes from each membership to the next."""

    __slots__ = ("heard_ms", "lowest_rtt_ms", "silent")

    def __init__(self) -> None:
        self.heard_ms = -inf
        self.lowest_rtt_ms = inf
        self.silent = False


class Membership:
    """The endpoints of one lookup. A request keeps the membership that it started with."""

    __slots__ = ("endpoints", "oldest_id", "server_count", "servers", "unnamed")

    def __init__(
        self, endpoints: tuple[ServerEndpoint, ...], known: Mapping[int | None, Server]
    ) -> None:
        counts = Counter(endpoint.server_id for endpoint in endpoints)
        self.endpoints = endpoints
        self.servers = {server_id: known.get(server_id) or Server() for server_id in counts}
        # Stands for every id outside the snapshot, when some endpoint has no id.
        self.unnamed = self.servers.get(None)
        self.oldest_id = endpoints[0].server_id if endpoints else None
        # Each endpoint without an id is taken for a server of its own.
        self.server_count = len(counts) + max(0, counts[None] - 1)

    def missing(self, replied: tuple[int, ...]) -> tuple[ServerEndpoint, ...]:
        if len(replied) >= self.server_count:
            return ()
        return tuple([each for each in self.endpoints if each.server_id not in replied])

    def replies_from(self, endpoints: Iterable[ServerEndpoint]) -> int:
        """None is expected from a silent server, or a dead replica would slow the rest."""
        return sum([not self.servers[each.server_id].silent for each in endpoints])


NO_SERVERS = Membership((), {})


def keep_oldest(endpoints: Iterable[ServerEndpoint]) -> tuple[ServerEndpoint, ...]:
    """Check the endpoints, drop repeats, and keep at most 64, oldest server first."""
    distinct: dict[object, ServerEndpoint] = {}
    for endpoint in endpoints:
        if not isinstance(endpoint, ServerEndpoint):
            raise BadType(f"endpoints must be ServerEndpoint, not {type(endpoint).__name__}")
        if endpoint.server_id is not None:
            require_int("server_id", endpoint.server_id, 0, U64_MAX)
        require_number("ttl_ms", endpoint.ttl_ms, zero_allowed=True)
        distinct.setdefault((endpoint.family, endpoint.address, endpoint.server_id), endpoint)
    by_age = sorted(
        distinct.values(), key=lambda each: inf if each.server_id is None else each.server_id
    )
    return tuple(by_age[:MAX_ENDPOINTS])
