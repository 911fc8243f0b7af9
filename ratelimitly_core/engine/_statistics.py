"""The engine's counters, and the snapshot of them that users see."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..wire._layout import DropReason


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Totals since the engine was made, and then its present state."""

    requests: int
    granted: int
    denied: int
    timeouts: int
    shed: int
    failed: int
    cancelled: int
    replays: int
    completion_deliveries: int
    reports_sent: int
    reports_failed: int
    datagrams_sent: int
    send_failures: int
    datagrams_received: int
    dropped: Mapping[str, int]
    lookups: int
    lookup_failures: int
    port_changes: int

    in_flight: int
    queued: int
    window: int
    endpoints: int


class Counters:
    def __init__(self) -> None:
        self.requests = 0
        self.granted = 0
        self.denied = 0
        self.timeouts = 0
        self.shed = 0
        self.failed = 0
        self.cancelled = 0
        self.replays = 0
        self.completion_deliveries = 0
        self.reports_sent = 0
        self.reports_failed = 0
        self.datagrams_sent = 0
        self.send_failures = 0
        self.datagrams_received = 0
        self.dropped = {reason.value: 0 for reason in DropReason}
        self.lookups = 0
        self.lookup_failures = 0
        self.port_changes = 0


class FrozenCounts(Mapping[str, int]):
    """A read-only mapping that, unlike `MappingProxyType`, survives `asdict` and pickling."""

    def __init__(self, counts: Mapping[str, int]) -> None:
        self._counts = dict(counts)

    def __getitem__(self, reason: str) -> int:
        return self._counts[reason]

    def __iter__(self) -> Iterator[str]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __repr__(self) -> str:
        return repr(self._counts)
