"""Carries datagrams between hosts and replicas, and acts out the faults."""

from collections import Counter
from collections.abc import Callable
from errno import ENETUNREACH
from functools import partial
from math import inf
from random import Random
from typing import TypeVar

from ._cluster import START_UNIX_MS, Node, Servers
from ._faults import (
    Corrupt,
    Crash,
    DatagramFault,
    DatagramKind,
    Delay,
    Drop,
    Duplicate,
    FailSend,
    Fault,
    Partition,
    Reorder,
    Stall,
)
from ._reference import REQUEST, Reader, read_reply
from ._scheduler import DATAGRAM, FAULT, Action, Scheduler

_F = TypeVar("_F", bound=Fault)
Deliver = Callable[[bytes], None]

_REPEATS = "repeats its grant of"


class Episode:
    """One injection of a fault."""

    def __init__(self, fault: Fault, end_ms: float) -> None:
        self.fault = fault
        self.end_ms = end_ms
        self.next_change: Action | None = None
        self._seen: Counter[tuple[int, int]] = Counter()

    def concerns(self, client: int | None = None, replica: int | None = None) -> bool:
        fault = self.fault
        return (client is None or getattr(fault, "client", None) in (None, client)) and (
            replica is None or getattr(fault, "replica", None) in (None, replica)
        )

    def takes(self, kind: DatagramKind, client: int, replica: int, random: Random) -> bool:
        fault = self.fault
        if not self.concerns(client, replica):
            return False
        if not isinstance(fault, DatagramFault):
            return isinstance(fault, Partition)
        if fault.kind not in (None, kind) or (kind == "reply" and isinstance(fault, FailSend)):
            return False
        position = self._seen[client, replica] - fault.skip
        self._seen[client, replica] += 1
        in_range = 0 <= position < (inf if fault.count is None else fault.count)
        return in_range and random.random() < fault.probability


class Network:
    def __init__(
        self, servers: Servers, scheduler: Scheduler, random: Random, checked: bool
    ) -> None:
        self.servers = servers
        self.scheduler = scheduler
        self.timeline = scheduler.timeline
        self.checked = checked
        self.client_count = 0
        self.datagrams_sent = 0
        self.horizons_ms: dict[bytes, float] = {}
        # Every stall that has begun, in order, with its start.
        self.stalls: list[tuple[float, Episode]] = []
        self._random = random
        self._reader = Reader(servers.auth_info)
        self._episodes: list[Episode] = []
        self._active: list[Episode] = []
        self._held: dict[tuple[bool, int, int], Callable[[float], bool]] = {}

    def note(self, actor: str, text: str, *, routine: bool = False) -> None:
        if self.checked:
            self.timeline.add(self.scheduler.now_ms, actor, text, routine=routine)

    # Faults

    def inject(self, fault: Fault) -> None:
        start_ms = self.scheduler.now_ms + fault.after_ms
        episode = Episode(fault, start_ms + fault.for_ms)
        self._episodes.append(episode)
        if fault.after_ms:
            episode.next_change = self.scheduler.at(start_ms, FAULT, partial(self._begin, episode))
        else:
            self._begin(episode)

    def heal(self, faults: tuple[Fault, ...]) -> None:
        for episode in list(self._episodes):
            if not faults or episode.fault in faults:
                self._end(episode)

    def active(self, kind: type[_F], client: int) -> list[tuple[_F, float]]:
        """The faults of this kind that now affect `client`, each with its end."""
        return [
            (episode.fault, episode.end_ms)
            for episode in self._active
            if isinstance(episode.fault, kind) and episode.concerns(client)
        ]

    def _begin(self, episode: Episode) -> None:
        self._active.append(episode)
        if isinstance(episode.fault, Stall):
            self.stalls.append((self.scheduler.now_ms, episode))
        self.note("fault", f"{episode.fault!r} begins")
        episode.next_change = self.scheduler.at(episode.end_ms, FAULT, partial(self._end, episode))
        for node in self._crashed_by(episode):
            node.crashes += 1

    def _end(self, episode: Episode) -> None:
        self._episodes.remove(episode)
        if episode.next_change:
            episode.next_change.cancel()
        if episode not in self._active:
            return
        self._active.remove(episode)
        self.note("fault", f"{episode.fault!r} ends")
        for node in self._crashed_by(episode):
            node.crashes -= 1
            if not node.crashes:
                node.start(self.scheduler.now_ms)
                self.note(node.name, "restarts with a new id")

    def _crashed_by(self, episode: Episode) -> list[Node]:
        if not isinstance(episode.fault, Crash):
            return []
        return [node for node in self.servers.nodes if episode.concerns(replica=node.index)]

    # Datagrams

    def send(self, client: int, data: bytes, node: Node, deliver_reply: Deliver) -> None:
        """Send from a client. Raises `OSError` under a `FailSend`."""
        now_ms = self.scheduler.now_ms
        datagram = self._reader.open(data)
        request = datagram if datagram and datagram.kind == REQUEST else None
        kind: DatagramKind = "request" if request or not datagram else "report"
        name = self.timeline._request_names.get(data[12:28], f"a {kind}")
        faults = self._faults_for(kind, client, node)
        if faults and any(isinstance(fault, FailSend) for fault in faults):
            self.note(f"client {client}", f"fails to send {name} to {node.name}")
            raise OSError(ENETUNREACH, "the network is unreachable (simulated)")

        self.datagrams_sent += 1
        arrive = partial(self._serve, client, node, kind, name, deliver_reply)
        fate = self._carry(data, (True, client, node.index), node, faults, arrive)
        self.note(f"client {client}", f"sends {name} to {node.name}{fate}", routine=not fate)
        if request:
            horizon_ms = self.horizons_ms.setdefault(request.request_id, now_ms + request.ttl_ms)
            if now_ms >= horizon_ms:
                detail = f"{name} is sent at {now_ms:g} ms; its horizon was at {horizon_ms:g} ms"
                # Not raised here, where a driver would take it for a failed send.
                self.scheduler.at(now_ms, FAULT, partial(self._fail, "horizon", detail))

    def _fail(self, invariant: str, detail: str) -> None:
        raise self.timeline._violation(invariant, detail)

    def _serve(
        self, client: int, node: Node, kind: str, name: str, deliver_reply: Deliver, data: bytes
    ) -> None:
        subject = f"{name} of client {client}" if self.client_count > 1 else name
        if node.crashes:
            self.note(node.name, f"is down, and misses {subject}")
            return
        now_ms = self.scheduler.now_ms
        charges_before = len(node.charges)
        reply = node.replica.receive_datagram(
            data, now_ms=now_ms, unix_ms=START_UNIX_MS + int(now_ms)
        )
        if reply is None:
            self.note(node.name, f"{'gets' if kind == 'report' else 'ignores'} {subject}")
            return

        def arrive(data: bytes) -> None:
            self.note(f"client {client}", f"gets the reply of {node.name} to {name}", routine=True)
            deliver_reply(data)

        faults = self._faults_for("reply", client, node)
        fate = self._carry(reply, (False, client, node.index), node, faults, arrive)
        if self.checked:
            charged = len(node.charges) > charges_before
            verdict = "grants" if charged else self._verdict_without_charge(reply)
            text = f"{verdict} {subject}{fate and '; the reply is' + fate[1:]}"
            self.note(node.name, text, routine=verdict == _REPEATS)

    def _verdict_without_charge(self, reply: bytes) -> str:
        datagram = self._reader.open(reply)
        result = datagram and read_reply(datagram)
        return _REPEATS if result and result.success else "denies"

    def _faults_for(self, kind: DatagramKind, client: int, node: Node) -> list[Fault]:
        return [
            episode.fault
            for episode in self._active
            if episode.takes(kind, client, node.index, self._random)
        ]

    def _carry(
        self,
        data: bytes,
        lane: tuple[bool, int, int],
        node: Node,
        faults: list[Fault],
        deliver: Deliver,
    ) -> str:
        """Put a datagram on its way. Returns what befalls it, as the end of a sentence."""
        random, cluster, scheduler = self._random, self.servers.cluster, self.scheduler
        if random.random() < cluster.loss or (
            faults and any(isinstance(fault, Drop | Partition) for fault in faults)
        ):
            return ": lost"
        arrival_ms = scheduler.now_ms + node.one_way_ms + cluster.jitter_ms * random.random()
        gaps_ms: list[float] = []
        hold_ms = None
        mishaps = []
        for fault in faults:
            if isinstance(fault, Delay):
                delay_ms = fault.by_ms + fault.jitter_ms * random.random()
                arrival_ms += delay_ms
                mishaps.append(f"delayed by {delay_ms:.4g} ms")
            elif isinstance(fault, Duplicate):
                gaps_ms.append(fault.gap_ms)
                mishaps.append("duplicated")
            elif isinstance(fault, Corrupt):
                data = _damage(data, random)
                mishaps.append("corrupted")
            elif isinstance(fault, Reorder):  # pragma: no branch
                hold_ms = fault.max_ms

        arrive = partial(deliver, data)
        action = scheduler.at(arrival_ms, DATAGRAM, arrive)
        release = self._held.pop(lane, None)
        if not (release and release(arrival_ms)) and hold_ms is not None:
            action.cancel()
            self._hold(lane, arrive, arrival_ms, arrival_ms + hold_ms)
            mishaps.append("held back")
        for gap_ms in gaps_ms:
            scheduler.at(arrival_ms + gap_ms, DATAGRAM, arrive)
        return f": {', '.join(mishaps)}" if mishaps else ""

    def _hold(
        self,
        lane: tuple[bool, int, int],
        arrive: Callable[[], None],
        earliest_ms: float,
        latest_ms: float,
    ) -> None:
        fallback = self.scheduler.at(latest_ms, DATAGRAM, arrive)

        def release(passed_ms: float) -> bool:
            if passed_ms >= latest_ms:
                return False
            fallback.cancel()
            self.scheduler.at(max(earliest_ms, passed_ms), DATAGRAM, arrive)
            return True

        self._held[lane] = release


def _damage(data: bytes, random: Random) -> bytes:
    if not data or random.random() < 0.2:
        return data[: random.randrange(len(data) or 1)]
    damaged = bytearray(data)
    damaged[random.randrange(len(data))] ^= 1 << random.randrange(8)
    return bytes(damaged)
