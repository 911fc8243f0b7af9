"""The client's side: writing requests and reports, and reading replies."""

from collections.abc import Iterable
from struct import error as StructError
from typing import Any

from .._checks import U16_MAX, U32_MAX, require_bytes, require_int, text_or_bytes
from .._values import (
    GuardResult,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ResourceResult,
    ServiceLatencyReport,
)
from ..limits import Guard, Limit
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

Resources = Iterable[ResourceRequest | Limit]
Guards = Iterable[LatencyGuard | Guard]
Label = str | bytes | None

_START_SIZE = PDU_START.size
_GUARD_SIZE = GUARD.size
_RESOURCE_SIZE = RESOURCE.size
_TRACKER_FIELDS = ("ttl_ms", "max_samples", "min_sample_threshold")
_new = object.__new__


def encode_request(
    resources: Resources,
    guards: Guards,
    label: Label,
    dedup_ttl_ms: int,
    window_size_ms_max: int,
    room: int,
) -> tuple[bytes, list[bytes], int]:
    """Return the PDU, the ids that a grant must name (trackers first), and the guard count."""
    ids = []
    body = b""
    for guard in guards:
        block = _encode_tracker(guard, "guards", "threshold_ms")
        ids.append(block[:16])
        body += block + b"\0\0\0\0"
        if len(body) > room:
            raise _too_large("request", room)
    guard_count = len(ids)
    for resource in resources:
        try:
            bucket_id = resource.bucket_id
            window = resource.window_size_ms
            rate = resource.rate_limit
            tokens = resource.tokens_requested
            # Nearly every request has these exact types, and then `pack` checks the ranges.
            if not (
                type(window) is type(rate) is type(tokens) is int
                and type(bucket_id) is bytes
                and len(bucket_id) == 16
            ):
                bucket_id = _check_resource(resource)
            body += RESOURCE.pack(bucket_id, window, rate, tokens)
        except (AttributeError, StructError):
            _check_resource(resource)
            raise  # pragma: no cover - the check has raised the clearer error
        if window > window_size_ms_max:
            raise ValueError(
                f"window_size_ms must be at most {window_size_ms_max:,}, the key's "
                f"rate_window_size_ms_max, not {window:,}: shorten the window"
            )
        ids.append(bucket_id)
        if len(body) > room:
            raise _too_large("request", room)
    if label and ids:
        body += _encode_label(label, room)
    size = _START_SIZE + len(body)
    if size > room:
        raise _too_large("request", room)
    start = PDU_START.pack(REQUEST_TYPE, size, dedup_ttl_ms, guard_count, len(ids) - guard_count)
    return start + body, ids, guard_count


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
        raise TypeError(
            f"{argument} can't hold a {type(item).__name__}: it has no {name}"
        ) from None


def _check_resource(resource: object) -> bytes:
    bucket_id = require_bytes("bucket_id", _field(resource, "bucket_id", "resources"), 16)
    highest = {"window_size_ms": U32_MAX, "rate_limit": U32_MAX, "tokens_requested": U16_MAX}
    for name in highest:
        require_int(name, _field(resource, name, "resources"), 0, highest[name])
    return bucket_id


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


def _too_large(kind: str, room: int) -> ValueError:
    return ValueError(
        f"the {kind} doesn't fit one datagram, which has {room - _START_SIZE:,} bytes for "
        f"resources ({_RESOURCE_SIZE} each), guards ({_GUARD_SIZE}), reports ({REPORT.size}) "
        "and the label: send fewer at once"
    )


def decode_reply(
    pdu: bytes, server_id: int, keep_port: int, requested_ids: list[bytes], guards_asked: int
) -> RateLimitResult:
    """Judge a reply PDU to the request that named `requested_ids`, or raise `BadDatagram`."""
    try:
        kind, size, _, guard_count, resource_count = PDU_START.unpack_from(pdu)
    except StructError:
        raise BadDatagram(DropReason.MALFORMED) from None
    if kind != REPLY_TYPE:
        raise BadDatagram(DropReason.WRONG_PDU_TYPE)
    resources_at = _START_SIZE + guard_count * _GUARD_SIZE
    end = resources_at + resource_count * _RESOURCE_SIZE
    if not end <= size <= len(pdu):
        raise BadDatagram(DropReason.MALFORMED)

    granted = True
    ids = []
    offset = _START_SIZE
    while offset < resources_at:
        tracker_id, _, _, _, threshold_ms, latency_ms = GUARD.unpack_from(pdu, offset)
        if latency_ms >= threshold_ms:
            granted = False
        ids.append(tracker_id)
        offset += _GUARD_SIZE
    while offset < end:
        bucket_id, _, _, deficit = RESOURCE.unpack_from(pdu, offset)
        if deficit:
            granted = False
        ids.append(bucket_id)
        offset += _RESOURCE_SIZE
    if (
        granted
        and (ids != requested_ids or guard_count != guards_asked)
        and not (
            set(requested_ids[:guards_asked]) <= set(ids[:guard_count])
            and set(requested_ids[guards_asked:]) <= set(ids[guard_count:])
        )
    ):
        raise BadDatagram(DropReason.INCOMPLETE_GRANT)

    result = _new(RateLimitResult)
    fields = result.__dict__
    fields["success"] = granted
    fields["server_id"] = server_id
    fields["steering_feedback"] = keep_port != 0
    fields["_pdu"] = pdu
    return result


class _DecodedOnFirstUse:
    """Fills in a result's entries when they are first read. Most callers never read them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, result: RateLimitResult | None, owner: type) -> Any:
        if result is None:
            return self
        fields = result.__dict__
        pdu = fields.get("_pdu")
        if pdu is not None:  # else another thread was faster
            *_, guard_count, resource_count = PDU_START.unpack_from(pdu)
            resources_at = _START_SIZE + guard_count * _GUARD_SIZE
            end = resources_at + resource_count * _RESOURCE_SIZE
            fields["guards"] = tuple(
                GuardResult(tracker_id, threshold_ms, latency_ms, latency_ms < threshold_ms)
                for tracker_id, *_, threshold_ms, latency_ms in GUARD.iter_unpack(
                    pdu[_START_SIZE:resources_at]
                )
            )
            fields["resources"] = tuple(
                ResourceResult(bucket_id, deficit, actual_rate)
                for bucket_id, _, actual_rate, deficit in RESOURCE.iter_unpack(
                    pdu[resources_at:end]
                )
            )
            fields.pop("_pdu", None)
        return fields[self._name]


for _name in ("guards", "resources"):
    setattr(RateLimitResult, _name, _DecodedOnFirstUse(_name))
