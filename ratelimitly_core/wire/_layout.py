"""The constants and structs of the wire format, and the reasons for refusing a datagram."""

from enum import StrEnum
from struct import Struct

MAX_DATAGRAM_SIZE = 1200

HEADER_TYPE = 0x4C52
COOKIE_TYPE = 0x4143
AES_TYPE = 0x4541
REQUEST_TYPE = 0x5452
REPLY_TYPE = 0x5252
REPORT_TYPE = 0x524C
LABEL_TYPE = 0x4C4D

# type, size, key or server id, request id, Unix time in ms, keep-port flag
HEADER = Struct("<HHQ16sQB3x")
# type, size
BLOCK_START = Struct("<HH")
# type, size, dedup TTL, guard (or report) count, resource count
PDU_START = Struct("<HHIHH")
# id, ttl_ms, max_samples, min_sample_threshold, threshold_ms, current latency
GUARD = Struct("<16sIIIII")
# id, window_size_ms, rate_limit or actual_rate, tokens requested or deficit
RESOURCE = Struct("<16sIIH2x")
# id, ttl_ms, max_samples, min_sample_threshold, observed_latency_ms
REPORT = Struct("<16sIIII")
# type, size with padding, length
LABEL_START = Struct("<HHH")


class DropReason(StrEnum):
    """Why a datagram was ignored."""

    MALFORMED = "malformed"
    OVERSIZED = "oversized"
    UNKNOWN_REQUEST = "unknown_request"
    UNKNOWN_SERVER = "unknown_server"
    WRONG_AUTH_MODE = "wrong_auth_mode"
    AUTH_FAILED = "auth_failed"
    WRONG_PDU_TYPE = "wrong_pdu_type"
    INCOMPLETE_GRANT = "incomplete_grant"
    DUPLICATE = "duplicate"
    LATE = "late"


class BadDatagram(ValueError):
    def __init__(self, reason: DropReason) -> None:
        super().__init__(reason)
        self.reason = reason
