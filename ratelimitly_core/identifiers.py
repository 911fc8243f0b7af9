"""The 16-byte ids by which servers know buckets and latency trackers."""

import struct
from functools import cache
from typing import TYPE_CHECKING

from .checks import require_int, text_or_bytes

if TYPE_CHECKING:
    from hashlib import blake2s

__all__ = ["r_client_derive_bucket_id", "r_client_derive_latency_tracker_id"]

_BUCKET_DOMAIN = b"ratelimitly.resource.v1\0"
_TRACKER_DOMAIN = b"ratelimitly.latency-tracker.v2\0"
_pack_length = struct.Struct("<I").pack
_pack_bucket_settings = struct.Struct("<II").pack
_pack_tracker_settings = struct.Struct("<III").pack


@cache
def _blake2s() -> "type[blake2s]":
    from hashlib import blake2s  # on first use, as it takes milliseconds to load OpenSSL

    return blake2s


def bucket_id(name: bytes, window_size_ms: int, rate_limit: int) -> bytes:
    """The id for arguments that have been checked already."""
    settings = _pack_bucket_settings(window_size_ms, rate_limit)
    # A cut 32-byte digest: digest_size=16 would give another value.
    return _blake2s()(_BUCKET_DOMAIN + _pack_length(len(name)) + name + settings).digest()[:16]


def r_client_derive_bucket_id(
    bucket_name: str | bytes | bytearray | memoryview, window_size_ms: int, rate_limit: int
) -> bytes:
    """The id of a bucket. Its settings are part of it."""
    return bucket_id(
        text_or_bytes("bucket_name", bucket_name),
        require_int("window_size_ms", window_size_ms, 0),
        require_int("rate_limit", rate_limit, 0),
    )


def r_client_derive_latency_tracker_id(
    latency_tracker_name: str | bytes | bytearray | memoryview,
    ttl_ms: int,
    max_samples: int,
    min_sample_threshold: int,
) -> bytes:
    """The id of a latency tracker. Its settings are part of it."""
    name = text_or_bytes("latency_tracker_name", latency_tracker_name)
    settings = _pack_tracker_settings(
        require_int("ttl_ms", ttl_ms, 0),
        require_int("max_samples", max_samples, 0),
        require_int("min_sample_threshold", min_sample_threshold, 0),
    )
    return _blake2s()(_TRACKER_DOMAIN + _pack_length(len(name)) + name + settings).digest()[:16]
