"""The servers of a simulation: their description, their life cycle and their books."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random

from .._values import ServerEndpoint
from ..checks import require_int
from ..credential import AuthKeyInfo
from ..server import Charge, Replica
from ._faults import require_probability, require_time, short_repr

START_UNIX_MS = 1_767_225_600_000  # 2026-01-01 UTC
_START_IN_SERVER_ID_S = 365 * 86_400
_AF_INET = 2
_FIRST_PORT = 29_000


@dataclass(frozen=True, repr=False)
class Cluster:
    """The servers and the network on a normal day. Replica 0 starts as the oldest.

    Attributes:
        replicas: How many there are, from 1 to 64.
        rtt_ms: One round trip for all replicas, or one for each. A datagram takes half of it.
        jitter_ms: The most that chance adds to each datagram's time.
        loss: The probability that a datagram is lost.
        dns_ms: How long a lookup takes.
        dns_ttl_ms: How long its answer is good for.
    """

    replicas: int = 3
    _: KW_ONLY
    rtt_ms: float | Sequence[float] = 2
    jitter_ms: float = 0
    loss: float = 0
    dns_ms: float = 0
    dns_ttl_ms: int = 30_000

    def __post_init__(self) -> None:
        require_int("replicas", self.replicas, 1, 64)
        if isinstance(self.rtt_ms, Sequence):
            self.__dict__["rtt_ms"] = tuple(self.rtt_ms)
            if len(self.rtt_ms) != self.replicas:
                raise ValueError(
                    f"rtt_ms must be one number, or one for each of {self.replicas} replicas"
                )
        for index in range(self.replicas):
            require_time("rtt_ms", self._rtt_ms_of(index))
        require_time("jitter_ms", self.jitter_ms)
        require_probability("loss", self.loss)
        require_time("dns_ms", self.dns_ms)
        require_int("dns_ttl_ms", self.dns_ttl_ms, 0)

    def _rtt_ms_of(self, index: int) -> float:
        return self.rtt_ms[index] if isinstance(self.rtt_ms, Sequence) else self.rtt_ms

    def __repr__(self) -> str:
        return short_repr(self)


class Node:
    """The machine of one replica. It keeps its address and its ledger through restarts."""

    def __init__(self, index: int, servers: "Servers") -> None:
        self.index = index
        self.name = f"replica {index}"
        self.address = ("127.0.0.1", _FIRST_PORT + index)
        self.one_way_ms = servers.cluster._rtt_ms_of(index) / 2
        self.charges: list[Charge] = []
        self.crashes = 0
        self._servers = servers
        self.start(0)

    def start(self, now_ms: float) -> None:
        servers = self._servers
        started = (_START_IN_SERVER_ID_S + int(now_ms / 1000)) << 23
        server_id = max([started, *servers.names]) + 1
        servers.names[server_id] = self.name
        self.replica = Replica(
            servers.auth_info,
            server_id,
            random_bytes=servers.random.randbytes,
            on_charge=self.charges.append,
        )
        self.endpoint = ServerEndpoint(
            _AF_INET, self.address, server_id, f"s-{server_id}.invalid", servers.cluster.dns_ttl_ms
        )


class Servers:
    def __init__(self, cluster: Cluster, auth_info: AuthKeyInfo, random: Random) -> None:
        self.cluster = cluster
        self.auth_info = auth_info
        self.random = random
        self.names: dict[int, str] = {}
        self.nodes = [Node(index, self) for index in range(cluster.replicas)]
        self.by_address = {node.address: node for node in self.nodes}
