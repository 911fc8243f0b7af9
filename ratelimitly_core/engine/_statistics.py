"""The engine's counters, and the snapshot of them that users see."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..wire._layout import DropReason


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A client's totals in this process, and its present state.

    The fields on datagrams, lookups, replays and the window are 0 away from the service.

    Attributes:
        requests: Requests for a decision. Each is in one of the next six fields, or under way.
        granted: Requests that were granted.
        denied: Requests that were denied.
        timeouts: Requests that ended in `TimedOut`.
        shed: Requests that ended in `Shed`.
        failed: Requests that ended in another `NoDecision`.
        cancelled: Requests whose callers were cancelled or interrupted.
        replays: Requests sent again after a round without a reply.
        completion_deliveries: Copies of decided requests, for replicas that had not replied.
        reports_sent: Latency reports that left. A batch counts as one.
        reports_failed: Reports that could not be sent.
        datagrams_sent: Datagrams handed to the sockets.
        send_failures: Datagrams that the sockets refused.
        datagrams_received: Datagrams read.
        dropped: Datagrams ignored, by reason. "late", "duplicate" and "unknown_request" are normal
            with several replicas. "unknown_server" names one that discovery has not listed.
            "auth_failed" and "wrong_auth_mode" were not made with this key. "incomplete_grant"
            lacks an entry that was asked for. "malformed", "oversized" and "wrong_pdu_type" are no
            replies at all.
        lookups: Lookups of the servers.
        lookup_failures: Lookups that failed.
        port_changes: Moves to another source port.
        in_flight: Requests that await a reply.
        queued: Requests that wait to be sent.
        window: How many requests may be in flight just now.
        endpoints: Server addresses known.
    """

    requests: int = 0
    granted: int = 0
    denied: int = 0
    timeouts: int = 0
    shed: int = 0
    failed: int = 0
    cancelled: int = 0
    replays: int = 0
    completion_deliveries: int = 0
    reports_sent: int = 0
    reports_failed: int = 0
    datagrams_sent: int = 0
    send_failures: int = 0
    datagrams_received: int = 0
    dropped: Mapping[str, int] = field(default_factory=lambda: FrozenCounts(Counters().dropped))
    lookups: int = 0
    lookup_failures: int = 0
    port_changes: int = 0

    in_flight: int = 0
    queued: int = 0
    window: int = 0
    endpoints: int = 0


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
        self.dropped: dict[str, int] = {reason.value: 0 for reason in DropReason}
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
