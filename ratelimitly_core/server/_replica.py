"""One replica: a datagram and the time go in, and a reply or silence comes out."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .._values import ResourceRequest
from ..checks import U64_MAX, require_int
from ..credential import AuthKeyInfo
from ..engine._statistics import FrozenCounts
from ..ledger import Ledger
from ..wire._envelope import envelope_for, read_header
from ..wire._layout import BadDatagram
from ..wire._server import DecodedRequest, decode_pdu, encode_reply

_MAX_CLOCK_SKEW_MS = 30_000
_OVERFLOW_LABEL = "overflow"
_IGNORE_REASONS = (
    "malformed",
    "oversized",
    "wrong_key_id",
    "wrong_auth_mode",
    "auth_failed",
    "stale_timestamp",
    "wrong_pdu_type",
    "ttl_over_quota",
    "window_over_quota",
)


@dataclass(frozen=True, slots=True)
class Charge:
    """A granted request, whose `resources` one replica has consumed."""

    server_id: int
    request_id: bytes
    at_ms: float
    resources: tuple[ResourceRequest, ...]
    label: bytes


@dataclass(frozen=True, kw_only=True)
class ReplicaStatistics:
    """Totals since the replica started, and then what it held after its last datagram."""

    granted: int
    denied: int
    repeats: int
    samples: int
    ignored: Mapping[str, int]
    labels: Mapping[str, int]

    buckets: int
    trackers: int
    remembered_answers: int


class Replica:
    """A model of one r-server, serving one key. It is not thread-safe.

    `random_bytes` supplies the nonces of replies. `on_charge` hears of each grant, but not of
    its repeats.
    """

    keep_port: bool
    """While this is false, replies ask clients to move to another source port."""

    def __init__(
        self,
        auth_info: AuthKeyInfo,
        server_id: int,
        *,
        random_bytes: Callable[[int], bytes],
        on_charge: Callable[[Charge], object] | None = None,
    ) -> None:
        self._envelope = envelope_for(auth_info)
        self._auth_info = auth_info
        self._server_id = require_int("server_id", server_id, 0, U64_MAX)
        self._random_bytes = random_bytes
        self._on_charge = on_charge
        self.keep_port = True

        self._ledger = Ledger(
            auth_info.rate_buckets_max,
            auth_info.latency_services_max,
            max_samples=auth_info.latency_buffer_size_max,
            when_full="refuse",
        )
        # Each request's expiry and reply PDU, which is repeated instead of charging again. They
        # are in order of arrival, so an expired one waits behind the others for at most one TTL.
        self._answers: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        self._granted = self._denied = self._repeats = self._samples = 0
        self._ignored = dict.fromkeys(_IGNORE_REASONS, 0)
        self._labels: dict[str, int] = {}

    @property
    def server_id(self) -> int:
        return self._server_id

    def statistics(self) -> ReplicaStatistics:
        """An immutable snapshot of the counters."""
        return ReplicaStatistics(
            granted=self._granted,
            denied=self._denied,
            repeats=self._repeats,
            samples=self._samples,
            ignored=FrozenCounts(self._ignored),
            labels=FrozenCounts(self._labels),
            buckets=self._ledger.bucket_count,
            trackers=self._ledger.tracker_count,
            remembered_answers=len(self._answers),
        )

    def receive_datagram(self, data: bytes, *, now_ms: float, unix_ms: int) -> bytes | None:
        """Return the reply, or `None` for a report and for a datagram that is ignored.

        `now_ms` is monotonic and times everything. `unix_ms` only checks and stamps datagrams.
        """
        while self._answers and next(iter(self._answers.values()))[0] <= now_ms:
            self._answers.popitem(last=False)
        self._ledger.expire(now_ms=now_ms)
        envelope = self._envelope
        try:
            _, header_size, key_id, request_id, sent_unix_ms, _ = read_header(data)
            if key_id != self._auth_info.key_id:
                self._ignored["wrong_key_id"] += 1
                return None
            pdu = envelope.open(data, header_size)
            if abs(sent_unix_ms - unix_ms) > _MAX_CLOCK_SKEW_MS:
                self._ignored["stale_timestamp"] += 1
                return None
            answer = self._answer(request_id, pdu, now_ms)
        except BadDatagram as bad:
            self._ignored[bad.reason] += 1
            return None
        if answer is None:
            return None
        nonce = self._random_bytes(envelope.nonce_size)
        return envelope.seal(self._server_id, request_id, unix_ms, nonce, answer, self.keep_port)

    def _answer(self, request_id: bytes, pdu: bytes, now_ms: float) -> bytes | None:
        expires_ms, answer = self._answers.get(request_id, (now_ms, None))
        if now_ms < expires_ms:
            self._repeats += 1
            return answer
        message = decode_pdu(pdu)
        if not isinstance(message, DecodedRequest):
            self._samples += self._ledger.report(message, now_ms=now_ms)
        elif breach := self._quota_breach(message):
            self._ignored[breach] += 1
        else:
            answer = self._decide(request_id, message, now_ms)
            self._answers[request_id] = now_ms + message.dedup_ttl_ms, answer
            self._answers.move_to_end(request_id)  # its id may have been used before
            return answer
        return None

    def _quota_breach(self, request: DecodedRequest) -> str | None:
        if request.dedup_ttl_ms > self._auth_info.dedup_ttl_ms_max:
            return "ttl_over_quota"
        for resource in request.resources:
            if resource.window_size_ms > self._auth_info.rate_window_size_ms_max:
                return "window_over_quota"
        return None

    def _decide(self, request_id: bytes, request: DecodedRequest, now_ms: float) -> bytes:
        result = self._ledger.decide(request.resources, request.guards, now_ms=now_ms)
        if request.label:
            self._count_label(request.label.decode(errors="backslashreplace"))
        if result.success:
            self._granted += 1
            if self._on_charge is not None:
                resources = tuple(request.resources)
                self._on_charge(
                    Charge(self._server_id, request_id, now_ms, resources, request.label)
                )
        else:
            self._denied += 1
        guards = zip(request.guards, result.guards, strict=True)
        entries = zip(request.resources, result.resources, strict=True)
        return encode_reply(
            [(guard, verdict.current_latency_ms) for guard, verdict in guards],
            [(each, verdict.actual_rate, verdict.tokens_deficit) for each, verdict in entries],
        )

    def _count_label(self, label: str) -> None:
        labels = self._labels
        if label not in labels and len(labels) >= self._auth_info.metrics_labels_max:
            label = _OVERFLOW_LABEL
        labels[label] = labels.get(label, 0) + 1
