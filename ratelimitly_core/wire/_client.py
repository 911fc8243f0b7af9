"""The client's side: writing requests and reports, and reading replies."""

from collections.abc import Iterable, Iterator
from struct import error as StructError
from typing import Any

from .._values import (
    Entries,
    GuardResult,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ResourceResult,
    ServiceLatencyReport,
    lazy_result,
)
from ..checks import (
    U16_MAX,
    BadType,
    BadValue,
    RequestTooLarge,
    require_bytes,
    require_int,
    text_or_bytes,
)
from ..limits import Guard, Limit
from ._layout import (
    GUARD,
    LABEL_START,
    LABEL_TYPE,
    MAX_DATAGRAM_SIZE,
    PDU_START,
    REPLY_TYPE,
    REPORT,
    REPORT_TYPE,
    REQUEST_TYPE,
    RESOURCE,
    BadDatagram,
    DropReason,
)

Resources = Iterable[ResourceRequest | Limit]
Guards = Iterable[LatencyGuard | Guard]
Label = str | bytes | None

_START_SIZE = PDU_START.size
_GUARD_SIZE = GUARD.size
_RESOURCE_SIZE = RESOURCE.size
_TRACKER_FIELDS = ("ttl_ms", "max_samples", "min_sample_threshold")
_MAX_ENTRIES = MAX_DATAGRAM_SIZE // _RESOURCE_SIZE  # stops an endless iterable
_ONE_RESOURCE_REPLY = PDU_START.pack(REPLY_TYPE, _START_SIZE + _RESOURCE_SIZE, 0, 0, 1)
_START = slice(_START_SIZE)
_ASKED = slice(8, 28)  # the counts and the first id, in a request and in its reply
_pack_start = PDU_START.pack
_pack_resource = RESOURCE.pack


def encode_request(
    resources: Resources | None,
    guards: Guards | None,
    label: Label,
    dedup_ttl_ms: int,
    window_size_ms_max: int,
    room: int,
) -> bytes:
    """Return the PDU, or nothing when there is nothing to ask."""
    body = b""
    guard_count = resource_count = 0
    if guards:
        for guard in guards:
            body += _encode_guard(guard)
            guard_count += 1
            if guard_count > _MAX_ENTRIES:
                break
    for resource in resources or ():
        try:
            bucket_id = resource.bucket_id
            window = resource.window_size_ms
            rate = resource.rate_limit
            tokens = resource.tokens_requested
            # A `Limit` was checked when it was made. Nearly every other resource has these exact
            # types, and then packing checks the ranges.
            is_plain = type(resource) is Limit or (
                type(window) is int
                and type(rate) is int
                and type(tokens) is int
                and type(bucket_id) is bytes
                and len(bucket_id) == 16
            )
            if not is_plain or window > window_size_ms_max:
                bucket_id = _check_resource(resource, window_size_ms_max)
            body += _pack_resource(bucket_id, window, rate, tokens)
        except (AttributeError, StructError):
            _check_resource(resource, window_size_ms_max)
            raise  # pragma: no cover - the check has raised the clearer error
        resource_count += 1
        if resource_count > _MAX_ENTRIES:
            break
    if not body:
        return body
    if label:
        body += _encode_label(label, room)
    size = _START_SIZE + len(body)
    if size > room:
        raise _too_large("request", room)
    return _pack_start(REQUEST_TYPE, size, dedup_ttl_ms, guard_count, resource_count) + body


def encode_samples(reports: Iterable[ServiceLatencyReport], room: int) -> list[bytes]:
    """One block for each report, checked to fit one datagram together."""
    blocks = []
    for report in reports:
        blocks.append(_encode_tracker(report, "reports", "observed_latency_ms"))
        if len(blocks) > samples_per_report(room):
            raise _too_large("report", room)
    return blocks


def samples_per_report(room: int) -> int:
    return (room - _START_SIZE) // REPORT.size


def encode_report(blocks: list[bytes]) -> bytes:
    body = b"".join(blocks)
    return PDU_START.pack(REPORT_TYPE, _START_SIZE + len(body), 0, len(blocks), 0) + body


def _field(item: object, name: str, argument: str) -> object:
    try:
        return getattr(item, name)
    except AttributeError:
        raise BadType(f"{argument} can't hold a {type(item).__name__}: it has no {name}") from None


def _check_resource(resource: object, window_size_ms_max: int) -> bytes:
    bucket_id = require_bytes("bucket_id", _field(resource, "bucket_id", "resources"), 16)
    window = require_int("window_size_ms", _field(resource, "window_size_ms", "resources"), 0)
    require_int("rate_limit", _field(resource, "rate_limit", "resources"), 0)
    require_int("tokens_requested", _field(resource, "tokens_requested", "resources"), 0, U16_MAX)
    if window > window_size_ms_max:
        raise BadValue(
            f"window_size_ms must be at most {window_size_ms_max:,}, the key's "
            f"rate_window_size_ms_max, not {window:,}: shorten the window"
        )
    return bucket_id


def _encode_guard(guard: LatencyGuard | Guard) -> bytes:
    if type(guard) is not Guard:  # which was checked when it was made
        return _encode_tracker(guard, "guards", "threshold_ms") + bytes(4)
    return GUARD.pack(
        guard.latency_tracker_id,
        guard.ttl_ms,
        guard.max_samples,
        guard.min_sample_threshold,
        guard.threshold_ms,
        0,
    )


def _encode_tracker(item: object, argument: str, last_field: str) -> bytes:
    """A report block, which is also how a guard block begins."""
    tracker_id = _field(item, "latency_tracker_id", argument)
    return REPORT.pack(
        require_bytes("latency_tracker_id", tracker_id, 16),
        *[
            require_int(name, _field(item, name, argument), 0)
            for name in (*_TRACKER_FIELDS, last_field)
        ],
    )


def _encode_label(label: object, room: int) -> bytes:
    text = text_or_bytes("label", label)
    if len(text) > room:
        raise _too_large("request", room)
    padded = text + bytes(-(LABEL_START.size + len(text)) % 4)
    return LABEL_START.pack(LABEL_TYPE, LABEL_START.size + len(padded), len(text)) + padded


def _too_large(kind: str, room: int) -> RequestTooLarge:
    return RequestTooLarge(
        f"the {kind} doesn't fit one datagram, which has {room - _START_SIZE:,} bytes for "
        f"resources ({_RESOURCE_SIZE} each), guards ({_GUARD_SIZE}), reports ({REPORT.size}) "
        "and the label: send fewer at once"
    )


def decode_reply(pdu: bytes, request_pdu: bytes, server_id: int, keep_port: int) -> RateLimitResult:
    """Judge a reply to a request, or raise `BadDatagram`."""
    # The usual case, one bucket asked and answered, needs no loop.
    if len(pdu) == 40 and pdu[_START] == _ONE_RESOURCE_REPLY and pdu[_ASKED] == request_pdu[_ASKED]:
        granted = not (pdu[36] or pdu[37])  # the deficit
    else:
        granted = _is_grant(pdu, request_pdu)
    return lazy_result(granted, server_id, keep_port != 0, _decode_entries, pdu)


def _is_grant(pdu: bytes, request_pdu: bytes) -> bool:
    if len(pdu) < _START_SIZE:
        raise BadDatagram(DropReason.MALFORMED)
    kind, size, _, _, _ = PDU_START.unpack_from(pdu)
    if kind != REPLY_TYPE:
        raise BadDatagram(DropReason.WRONG_PDU_TYPE)
    if size > len(pdu):
        raise BadDatagram(DropReason.MALFORMED)
    guards, resources = _entries(pdu, size)
    trackers = set()
    for tracker_id, _, _, _, threshold_ms, latency_ms in guards:
        if latency_ms >= threshold_ms:
            return False
        trackers.add(tracker_id)
    buckets = set()
    for bucket_id, _, _, deficit in resources:
        if deficit:
            return False
        buckets.add(bucket_id)
    for asked, answered in zip(
        _entries(request_pdu, len(request_pdu)), (trackers, buckets), strict=True
    ):
        for entry in asked:
            if entry[0] not in answered:
                raise BadDatagram(DropReason.INCOMPLETE_GRANT)
    return True


def _entries(pdu: bytes, size: int) -> tuple[Iterator[Any], Iterator[Any]]:
    """The fields of each guard, and of each resource, in the first `size` bytes."""
    _, _, _, guard_count, resource_count = PDU_START.unpack_from(pdu)
    resources_at = _START_SIZE + guard_count * _GUARD_SIZE
    end = resources_at + resource_count * _RESOURCE_SIZE
    if end > size:
        raise BadDatagram(DropReason.MALFORMED)
    return GUARD.iter_unpack(pdu[_START_SIZE:resources_at]), RESOURCE.iter_unpack(
        pdu[resources_at:end]
    )


def _decode_entries(pdu: bytes) -> Entries:
    guards, resources = _entries(pdu, len(pdu))
    return (
        tuple(
            GuardResult(tracker_id, threshold_ms, latency_ms, latency_ms < threshold_ms)
            for tracker_id, *_, threshold_ms, latency_ms in guards
        ),
        tuple(
            ResourceResult(bucket_id, deficit, actual_rate)
            for bucket_id, _, actual_rate, deficit in resources
        ),
    )
