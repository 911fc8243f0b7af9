"""A client's machine in a simulation."""

from collections import deque
from collections.abc import Callable
from math import inf
from random import Random
from typing import Any

from .._values import ServerEndpoint
from ..engine import Engine
from ..policy import RequestPolicy
from ._checked import CheckedEngine
from ._cluster import START_UNIX_MS
from ._faults import ClockSkew, DnsChange, DnsFailure, Stall
from ._network import Network
from ._scheduler import CLIENT


class Host:
    """A socket, a resolver, two clocks and randomness, for a driver loop of your own.

    Get one from `Simulation.add_host`. Faults name it by `index`, as their `client`.
    A loop either polls with `wait`, or has the simulation call it: `on_readable` and `call_at`.
    """

    on_readable: Callable[[], object] | None
    """Called while a datagram is waiting. It must `receive` at least one."""

    lookup_ms: float
    """How long a lookup takes."""

    def __init__(self, network: Network, random: Random) -> None:
        self.index = network.client_count
        network.client_count += 1
        self._name = f"client {self.index}"
        self._network = network
        self._scheduler = network.scheduler
        self._random = random
        self.lookup_ms = network.servers.cluster.dns_ms
        self._inbox: deque[bytes] = deque()
        self.on_readable = None
        self._read_is_due = False

    @property
    def now_ms(self) -> float:
        """The monotonic clock."""
        return self._scheduler.now_ms

    def unix_ms(self) -> int:
        """The wall clock, which a `ClockSkew` shifts."""
        skews = self._network.active(ClockSkew, self.index)
        return START_UNIX_MS + int(self.now_ms) + sum(fault.by_ms for fault, _ in skews)

    def random_bytes(self, size: int) -> bytes:
        return self._random.randbytes(size)

    def make_engine(self, policy: RequestPolicy | None = None, **options: Any) -> Engine:
        """An engine with the simulation's key: a `CheckedEngine`, unless checks are off."""
        network = self._network
        options = {"random_bytes": self.random_bytes, "unix_ms": self.unix_ms, **options}
        if not network.checked:
            return Engine(network.servers.auth_info, policy, **options)
        engine = CheckedEngine(network.servers.auth_info, policy, **options)
        engine._monitor.timeline = network.timeline
        engine._monitor.actor = self._name
        engine._monitor.server_names = network.servers.names
        return engine

    def resolve(self) -> list[ServerEndpoint]:
        """What DNS lists now, crashed replicas included. It is empty when the lookup fails."""
        network = self._network
        nodes = [] if network.active(DnsFailure, self.index) else network.servers.nodes
        for change, _ in network.active(DnsChange, self.index):
            nodes = [node for node in nodes if node.index in change.replicas]
        self.note(f"looks up the servers: {', '.join(node.name for node in nodes) or 'none'}")
        return [node.endpoint for node in nodes]

    def sendto(self, data: bytes, address: tuple[Any, ...]) -> None:
        """Send a datagram to an endpoint's address. Raises `OSError` when that fails."""
        node = self._network.servers.by_address.get(address)
        if node is None:
            raise OSError(f"no simulated replica has the address {address}: use resolve()")
        self._network.send(self.index, bytes(data), node, self._deliver)

    def receive(self) -> bytes | None:
        """The next datagram that is waiting, or `None`."""
        return self._inbox.popleft() if self._inbox else None

    def wait(self, until_ms: float | None = None) -> None:
        """Run the simulation until a datagram is waiting or `until_ms` has come, like `poll`."""
        self.run_until(lambda: self._inbox, until_ms)

    def run_until(self, done: Callable[[], object], until_ms: float | None = None) -> None:
        """Run the simulation until `done()` is true or `until_ms` has come, and through a stall."""
        self._scheduler.run(inf if until_ms is None else until_ms, done)
        while (resumes_ms := self.resumes_ms) > self.now_ms:
            self._scheduler.run(resumes_ms)

    @property
    def resumes_ms(self) -> float:
        """When the `Stall` that holds this host ends, or else now."""
        stalls = self._network.active(Stall, self.index)
        return max(end_ms for _, end_ms in stalls) if stalls else self.now_ms

    def call_at(self, at_ms: float, run: Callable[[], object]) -> Callable[[], None]:
        """Run something at that time, or once a stall has ended. Returns what cancels it."""

        def attempt() -> None:
            if (resumes_ms := self.resumes_ms) > self.now_ms:
                self._scheduler.at(resumes_ms, CLIENT, lambda: action.run and action.run())
            else:
                run()

        action = self._scheduler.at(at_ms, CLIENT, attempt)
        return action.cancel

    def _deliver(self, data: bytes) -> None:
        self._inbox.append(data)
        if self.on_readable and not self._read_is_due:
            self._read_is_due = True
            self.call_at(self.now_ms, self._read)

    def _read(self) -> None:
        self._read_is_due = False
        while self._inbox and self.on_readable:
            self.on_readable()

    def note(self, text: str) -> None:
        """Add a line to the timeline."""
        self._network.note(self._name, text)
