"""A client's machine in a simulation."""

from collections.abc import Callable
from errno import ECONNRESET
from math import inf, nextafter
from random import Random
from typing import Any

from .._values import ServerEndpoint
from ..engine import Engine
from ..policy import RequestPolicy
from ._checked import CheckedEngine
from ._cluster import START_UNIX_MS
from ._conduct import DEFAULT_SLACK_MS, JUNK, Conduct
from ._faults import ClockSkew, DnsChange, DnsFailure, Stall
from ._network import Network
from ._scheduler import CLIENT

# What a harsh host does at a send, or at a read. Only a read that finds nothing stalls or floods.
# The chances are high enough for a search of 100 examples to find each kind of broken driver.
_STALL_CHANCE = 0.4
_STALLS_MS = (3, 30, 100)
_ICMP_CHANCE = 0.15
_FLOOD_CHANCE = 0.06
# A wait that ends at once gives it a read while replies are on their way.
_EARLY_WAKE_CHANCE = 0.25


class IcmpError(ConnectionResetError):
    """What Windows raises from a UDP socket when an earlier datagram found a closed port."""


class Host:
    """A socket, a resolver, two clocks and randomness, for a driver loop of your own.

    Get one from `Simulation.add_host`. Faults name it by `index`, as their `client`.
    A loop either polls with `wait`, or has the simulation call it: `on_readable` and `call_at`.
    """

    on_readable: Callable[[], object] | None
    """Called while a datagram is waiting. It must `receive` at least one."""

    harsh: bool
    """Whether sends and reads can stall, meet an ICMP error, or find a flood."""

    lookup_ms: float
    """How long a lookup takes."""

    def __init__(self, network: Network, random: Random, harsh: bool = False) -> None:
        self.index = network.client_count
        network.client_count += 1
        self._name = f"client {self.index}"
        self._network = network
        self._scheduler = network.scheduler
        self._random = random
        self.lookup_ms = network.servers.cluster.dns_ms
        self.harsh = harsh
        self._conduct = Conduct(network, self.index)
        self._inbox = self._conduct.inbox
        self._is_flooded = False
        self._looked_ms = -inf
        # While it stalls inside a send or a read: the callbacks that must wait for that to return.
        self._held: list[Callable[[], object]] | None = None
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
        """An engine with the simulation's key: a `CheckedEngine`, unless checks are off.

        That also judges its driver by what it does on this host. The driver may be late by
        `max_tick_delay_ms`, which is 1 by default, and by any stall.
        """
        network = self._network
        options = {"random_bytes": self.random_bytes, "unix_ms": self.unix_ms, **options}
        if not network.checked:
            return Engine(network.servers.auth_info, policy, **options)
        options.setdefault("max_tick_delay_ms", DEFAULT_SLACK_MS)
        engine = CheckedEngine(network.servers.auth_info, policy, **options)
        self._conduct.slack_ms = max(self._conduct.slack_ms or 0, options["max_tick_delay_ms"])
        engine._monitor.conduct = self._conduct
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
        meets_icmp_error = self._happens(_ICMP_CHANCE)
        self._conduct.sent(bytes(data), address, met_icmp_error=meets_icmp_error)
        if meets_icmp_error:
            raise self._icmp_error("send")
        if node is None:
            raise OSError(f"no simulated replica has the address {address}: use resolve()")
        self._network.send(self.index, bytes(data), node, self._deliver)
        self._perhaps_stall()

    def receive(self) -> bytes | None:
        """The next datagram that is waiting, or `None`."""
        if self._is_flooded and not self._conduct.reads_in_pass:
            self._is_flooded = False
        if not self._is_flooded and self._happens(_ICMP_CHANCE):
            raise self._icmp_error("read")  # perhaps with datagrams waiting behind it
        if not (self._inbox or self._is_flooded):
            if not self._happens(_FLOOD_CHANCE):
                self._perhaps_stall()
                return None
            self._is_flooded = True
            self.note("is flooded for as long as it reads")
        data = self._inbox.popleft()[1] if self._inbox else JUNK
        self._conduct.read(data)
        return data

    def wait(self, until_ms: float | None = None) -> None:
        """Run the simulation until a datagram is waiting or `until_ms` has come, like `poll`.

        On a harsh host it may return early, as `poll` may.
        """
        self._conduct.waits(until_ms)
        wakes_early = self._happens(_EARLY_WAKE_CHANCE)
        self.run_until(lambda: wakes_early or self._inbox, until_ms)

    def run_until(self, done: Callable[[], object], until_ms: float | None = None) -> None:
        """Run the simulation until `done()` is true or `until_ms` has come, and through a stall."""
        self._end_pass()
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
            if self._held is not None:
                self._held.append(lambda: action.run and action.run())
            elif (resumes_ms := self.resumes_ms) > self.now_ms:
                self._scheduler.at(resumes_ms, CLIENT, lambda: action.run and action.run())
            else:
                self._end_pass()
                run()

        action = self._scheduler.at(at_ms, CLIENT, attempt)
        return action.cancel

    def _deliver(self, data: bytes) -> None:
        self._inbox.append((max(self.now_ms, nextafter(self._looked_ms, inf)), data))
        if self.on_readable and not self._read_is_due:
            self._read_is_due = True
            self.call_at(self.now_ms, self._read)

    def _read(self) -> None:
        self._read_is_due = False
        while self._inbox and self.on_readable:
            self.on_readable()
            self._end_pass()

    def _end_pass(self) -> None:
        self._conduct.reads_in_pass = 0
        self._conduct.raise_if_found()

    def _happens(self, chance: float) -> bool:
        return self.harsh and self._random.random() < chance

    def _icmp_error(self, during: str) -> IcmpError:
        self.note(f"meets an ICMP error in a {during}")
        return IcmpError(ECONNRESET, "an earlier datagram found a closed port (simulated)")

    def _perhaps_stall(self) -> None:
        # A simulation that follows a loop's clock must not run ahead of it.
        if self._scheduler.clock is None and self._happens(_STALL_CHANCE):
            self._looked_ms = self.now_ms  # what arrives in this instant still comes after
            self._network.inject(Stall(for_ms=self._random.choice(_STALLS_MS), client=self.index))
            held: list[Callable[[], object]] = []
            self._held = held
            try:
                while (resumes_ms := self.resumes_ms) > self.now_ms:
                    self._scheduler.run_inside(resumes_ms)
            finally:
                self._held = None
            for attempt in held:
                self._scheduler.at(self.now_ms, CLIENT, attempt)

    def note(self, text: str) -> None:
        """Add a line to the timeline."""
        self._network.note(self._name, text)
