"""Bucket and tracker ids, where the official client has them."""

from ratelimitly_core import r_client_derive_bucket_id, r_client_derive_latency_tracker_id

__all__ = ["r_client_derive_bucket_id", "r_client_derive_latency_tracker_id"]
