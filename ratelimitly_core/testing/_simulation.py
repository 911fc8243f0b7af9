"""Real engines against model servers, in virtual time."""

from collections.abc import Callable, Iterable
from math import inf
from random import Random
from typing import Any, Self

from .._values import ResourceRequest
from ..checks import U32_MAX, U64_MAX, require_int
from ..credential import AuthKeyInfo
from ..limits import Limit
from ..policy import RequestPolicy
from ..server import Charge, Replica
from ._checked import CheckedEngine
from ._cluster import Cluster, Servers
from ._faults import DnsChange, Fault, require_time
from ._host import Host, IcmpError
from ._network import Network
from ._scheduler import Follower, Scheduler
from ._scripted import ScriptedClient
from ._timeline import Timeline

_DEFAULT_CLUSTER = Cluster()
# The largest quotas that a key can hold.
_DEFAULT_KEY = AuthKeyInfo("aes", 1, 1, bytes(range(32)), 2**24, 2**24, 2**31, 2**15, 2000, U32_MAX)


class Simulation:
    """A cluster, a network and any number of clients. The same seed and script give the same run.

    As a context manager it puts the timeline under any exception, and on a clean exit it runs to
    the end and checks that the scripted clients are idle.

    Args:
        cluster: The servers, and the network on a normal day.
        faults: What to `inject` at the start.
        seed: The source of all chance in the run.
        auth_info: The clients' key. The default has the largest quotas.
        max_steps: After this many it raises `StepLimitExceeded`, so that an endless loop fails.
            A request takes about ten.
        checked: Whether to check the rules of `CheckedEngine` and keep a timeline. Without them
            it runs about twice as fast.
    """

    cluster: Cluster
    auth_info: AuthKeyInfo
    seed: int
    timeline: Timeline
    """What has happened so far. Print it."""

    def __init__(
        self,
        cluster: Cluster = _DEFAULT_CLUSTER,
        faults: Iterable[Fault] = (),
        *,
        seed: int = 0,
        auth_info: AuthKeyInfo = _DEFAULT_KEY,
        max_steps: int = 1_000_000,
        checked: bool = True,
    ) -> None:
        if not isinstance(cluster, Cluster):
            raise TypeError("cluster must be a Cluster, such as Cluster(replicas=3)")
        self.cluster = cluster
        self.auth_info = auth_info
        self.seed = require_int("seed", seed, 0, U64_MAX)
        self._seeds = Random(seed)
        self.timeline = Timeline()
        self._scheduler = Scheduler(require_int("max_steps", max_steps, 1, U64_MAX), self.timeline)
        self._servers = Servers(cluster, auth_info, self._new_random())
        self._network = Network(self._servers, self._scheduler, self._new_random(), checked)
        self._clients: list[ScriptedClient] = []
        self._first_faults = list(faults)
        self.inject(*self._first_faults)

    def add_client(self, policy: RequestPolicy | None = None, **options: Any) -> ScriptedClient:
        """An engine that the simulation drives. `options` are those of `Engine`."""
        host = self.add_host()
        self._clients.append(ScriptedClient(host, host.make_engine(policy, **options)))
        return self._clients[-1]

    def add_host(self, *, harsh: bool = False) -> Host:
        """A machine for a driver loop of your own.

        By the seed, a `harsh` one also stalls inside sends and reads, is flooded with oversized
        datagrams, raises ICMP errors, and ends waits early.
        """
        return Host(self._network, self._new_random(), harsh)

    def inject(self, *faults: Fault) -> None:
        """Add faults. Their `after_ms` counts from now."""
        for fault in faults:
            if not isinstance(fault, Fault):
                raise TypeError(f"faults must be like Drop() or Crash(), not {fault!r}")
            named = getattr(fault, "replica", None) or 0
            for index in fault.replicas if isinstance(fault, DnsChange) else [named]:
                self._require_replica(index)
        self._scheduler.catch_up()
        for fault in faults:
            self._network.inject(fault)

    def heal(self, *faults: Fault) -> None:
        """End these faults now, or all of them, whether they have begun or not."""
        self._scheduler.catch_up()
        self._network.heal(faults)

    def run(
        self, for_ms: float | None = None, *, until: Callable[[], object] | None = None
    ) -> None:
        """Let `for_ms` of virtual time pass, or run until nothing is left to happen.

        It ends sooner once `until()` is true.
        """
        end_ms = inf if for_ms is None else self.now_ms + require_time("for_ms", for_ms)
        self._scheduler.run(end_ms, until)

    def follow(self, clock_ms: Callable[[], float], set_alarm: Callable[[float], None]) -> Follower:
        """Keep level with the virtual clock of an event loop, until the follower is closed."""
        return Follower(self._scheduler, clock_ms, set_alarm)

    @property
    def now_ms(self) -> float:
        """Virtual time, from 0."""
        self._scheduler.catch_up()
        return self._scheduler.now_ms

    @property
    def replicas(self) -> tuple[Replica, ...]:
        """The server models, by index. A restart replaces one."""
        return tuple(node.replica for node in self._servers.nodes)

    @property
    def requests_sent(self) -> int:
        """How many requests have left any client. Copies and replays don't count."""
        return len(self._network.horizons_ms)

    @property
    def datagrams_sent(self) -> int:
        """How many datagrams have left any client."""
        return self._network.datagrams_sent

    def charges(self, replica: int = 0) -> list[Charge]:
        """The ledger of one replica: every request that it has charged, through restarts."""
        return list(self._servers.nodes[self._require_replica(replica)].charges)

    def charged(self, limit: Limit | ResourceRequest) -> list[int]:
        """The tokens that each replica has taken from one bucket, over the whole run."""
        return [
            sum(
                resource.tokens_requested
                for charge in node.charges
                for resource in charge.resources
                if resource.bucket_id == limit.bucket_id
            )
            for node in self._servers.nodes
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, IcmpError):
            raise self.timeline._violation("icmp-is-loss", "an ICMP error ends the driver")
        if error is not None:
            self.timeline.attach(error)
            return
        self.run()
        for client in self._clients:
            if isinstance(client.engine, CheckedEngine):
                client.engine.assert_idle()

    def __repr__(self) -> str:
        key = "" if self.auth_info == _DEFAULT_KEY else f", auth_info={self.auth_info!r}"
        return f"Simulation({self.cluster!r}, {self._first_faults!r}, seed={self.seed}{key})"

    def _require_replica(self, index: int) -> int:
        return require_int("replica", index, 0, self.cluster.replicas - 1)

    def _new_random(self) -> Random:
        # A stream for each party, so that one more draw by one doesn't change the others' luck.
        return Random(self._seeds.getrandbits(64))
