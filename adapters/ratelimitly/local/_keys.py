"""Keys for local clusters."""

import secrets
from typing import Literal

from ratelimitly_core import AuthKeyInfo, encode_auth_key


def new_auth_key(
    auth_type: Literal["aes", "cookie"] = "aes",
    *,
    rate_buckets_max: int = 2**18,
    latency_services_max: int = 2**12,
    metrics_labels_max: int = 2**10,
    latency_buffer_size_max: int = 2**10,
    dedup_ttl_ms_max: int = 2000,
    rate_window_size_ms_max: int = 2**32 - 1,
) -> str:
    """A random key that only a local cluster will accept. Lower a quota to mirror a real key.

    Args:
        rate_buckets_max: A power of two. A request for one more bucket is denied.
        latency_services_max: A power of two. Samples for one more tracker are dropped.
        metrics_labels_max: A power of two. One more label is counted as "overflow".
        latency_buffer_size_max: A power of two. A tracker keeps only this many samples.
        dedup_ttl_ms_max: 10 to 2,000, in tens. Clients refuse a policy with a longer horizon.
        rate_window_size_ms_max: A power of two, or 2**32 - 1. Clients refuse a longer window.
    """
    return encode_auth_key(
        AuthKeyInfo(
            auth_type=auth_type,
            format_version=1,
            key_id=secrets.randbits(63),
            secret=secrets.token_bytes(32),
            rate_buckets_max=rate_buckets_max,
            latency_services_max=latency_services_max,
            metrics_labels_max=metrics_labels_max,
            latency_buffer_size_max=latency_buffer_size_max,
            dedup_ttl_ms_max=dedup_ttl_ms_max,
            rate_window_size_ms_max=rate_window_size_ms_max,
        )
    )
