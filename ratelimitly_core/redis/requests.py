"""The names of keys, and the six numbers that describe each to `script.lua`."""

from binascii import hexlify
from collections.abc import Sequence
from functools import lru_cache
from struct import Struct
from typing import Any

from .._values import ServiceLatencyReport
from ..limits import Limit

Parts = dict[bytes, bytes]
"""The keys of one operation, each with its description."""

GRANTED = ord("y")
ROW = Struct("<5d")

_BUCKET, _TRACKER = 0, 1
_MOST_SAMPLES = 1024
_DESCRIPTION = Struct("<6d")
_describe = _DESCRIPTION.pack


class Keys:
    """Version 1 of the layout, which is a stored format."""

    def __init__(self, prefix: bytes) -> None:
        self.prefix = prefix
        self._bucket_prefix = prefix + b"1:b:"

    def of_bucket(self, limit: Limit) -> bytes:
        ending, _ = _ending_and_description(limit.rate_limit, limit.window_size_ms, 0)
        return self._bucket_prefix + hexlify(limit.bucket_id) + ending

    def of_tracker(self, entry: Any) -> bytes:
        settings = entry.ttl_ms, entry.max_samples, entry.min_sample_threshold
        return b"%b1:g:%b:%d:%d:%d" % (self.prefix, hexlify(entry.latency_tracker_id), *settings)

    def of_request(self, limits: Sequence[Limit], guards: Sequence[Any]) -> Parts:
        """Entries for one bucket add up, and the lowest threshold for a tracker counts."""
        parts: Parts = {}
        for limit in limits:
            tokens = limit.tokens_requested
            ending, description = _ending_and_description(
                limit.rate_limit, limit.window_size_ms, tokens
            )
            key = self._bucket_prefix + hexlify(limit.bucket_id) + ending
            parts[key] = (
                describe_bucket(limit, tokens + cost_in(parts[key]))
                if key in parts
                else description
            )
        if guards:
            for guard in sorted(guards, key=lambda guard: -guard.threshold_ms):
                fewest = max(1, guard.min_sample_threshold)
                parts[self.of_tracker(guard)] = _describe(
                    _TRACKER, guard.threshold_ms, 0, 0, fewest, 0
                )
        return parts


@lru_cache(maxsize=1024)
def _ending_and_description(rate_limit: int, window_ms: int, tokens: int) -> tuple[bytes, bytes]:
    """The end of a bucket's key, and its description. All the users of a limit share them."""
    description = _describe(_BUCKET, window_ms * 1000, rate_limit, tokens, 0, 0)
    return b":%d:%d" % (rate_limit, window_ms), description


def describe_bucket(limit: Limit, tokens: int) -> bytes:
    return _ending_and_description(limit.rate_limit, limit.window_size_ms, tokens)[1]


def describe_refund(description: bytes, row: Sequence[float]) -> bytes:
    """The grant's row says when its bucket was made, and when it was charged."""
    return _describe(*_DESCRIPTION.unpack(description)[:4], *row[3:])


def describe_sample(sample: ServiceLatencyReport) -> bytes:
    most = max(1, min(sample.max_samples, _MOST_SAMPLES))
    return _describe(_TRACKER, sample.ttl_ms * 1000, most, sample.observed_latency_ms, 0, 0)


def cost_in(description: bytes) -> int:
    """It is 0 for a guard."""
    return int(_DESCRIPTION.unpack(description)[3])


def capacity_in(description: bytes) -> int:
    """It is 0 for a guard."""
    return int(_DESCRIPTION.unpack(description)[2])
