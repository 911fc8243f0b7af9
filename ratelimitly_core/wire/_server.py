"""The server's side: reading requests and reports, and writing replies."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._values import LatencyGuard, ResourceRequest, ServiceLatencyReport
from ._layout import (
    GUARD,
    LABEL_START,
    LABEL_TYPE,
    PDU_START,
    REPLY_TYPE,
    REPORT,
    REPORT_TYPE,
    REQUEST_TYPE,
    RESOURCE,
    BadDatagram,
    DropReason,
)


@dataclass(slots=True)
class DecodedRequest:
    dedup_ttl_ms: int
    guards: list[LatencyGuard]
    resources: list[ResourceRequest]
    label: bytes


def decode_pdu(pdu: bytes) -> DecodedRequest | list[ServiceLatencyReport]:
    """Read what a client sent, or raise `BadDatagram`."""
    if len(pdu) < PDU_START.size:
        raise BadDatagram(DropReason.MALFORMED)
    kind, size, dedup_ttl_ms, first_count, resource_count = PDU_START.unpack_from(pdu)
    if kind not in (REQUEST_TYPE, REPORT_TYPE):
        raise BadDatagram(DropReason.WRONG_PDU_TYPE)
    if not PDU_START.size <= size <= len(pdu):
        raise BadDatagram(DropReason.MALFORMED)
    body = pdu[PDU_START.size : size]
    if kind == REPORT_TYPE:
        if len(body) != first_count * REPORT.size:
            raise BadDatagram(DropReason.MALFORMED)
        return [
            ServiceLatencyReport(tracker_id, latency_ms, *settings)
            for tracker_id, *settings, latency_ms in REPORT.iter_unpack(body)
        ]
    resources_at = first_count * GUARD.size
    label_at = resources_at + resource_count * RESOURCE.size
    if label_at > len(body):
        raise BadDatagram(DropReason.MALFORMED)
    return DecodedRequest(
        dedup_ttl_ms,
        [
            LatencyGuard(tracker_id, threshold_ms, *settings)
            for tracker_id, *settings, threshold_ms, _ in GUARD.iter_unpack(body[:resources_at])
        ],
        [ResourceRequest(*fields) for fields in RESOURCE.iter_unpack(body[resources_at:label_at])],
        _decode_label(body[label_at:]),
    )


def _decode_label(block: bytes) -> bytes:
    if not block:
        return b""
    if len(block) < LABEL_START.size:
        raise BadDatagram(DropReason.MALFORMED)
    kind, size, length = LABEL_START.unpack_from(block)
    if kind != LABEL_TYPE or size != len(block) or LABEL_START.size + length > size:
        raise BadDatagram(DropReason.MALFORMED)
    return block[LABEL_START.size : LABEL_START.size + length]


def encode_reply(
    guards: Sequence[tuple[LatencyGuard, int]],
    resources: Sequence[tuple[ResourceRequest, int, int]],
) -> bytes:
    """A reply PDU from (guard, current latency) and (resource, actual rate, deficit) entries."""
    body = b""
    for guard, latency_ms in guards:
        body += GUARD.pack(
            guard.latency_tracker_id,
            guard.ttl_ms,
            guard.max_samples,
            guard.min_sample_threshold,
            guard.threshold_ms,
            latency_ms,
        )
    for resource, actual_rate, deficit in resources:
        body += RESOURCE.pack(resource.bucket_id, resource.window_size_ms, actual_rate, deficit)
    size = PDU_START.size + len(body)
    return PDU_START.pack(REPLY_TYPE, size, 0, len(guards), len(resources)) + body
