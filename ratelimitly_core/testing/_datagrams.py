"""Reading a datagram's header and making up replies, for tests and tools that watch the wire."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from struct import error as StructError

from .._values import LatencyGuard, ResourceRequest
from ..checks import U64_MAX, require_int
from ..credential import AuthKeyInfo
from ..limits import Guard, Limit
from ..wire import _envelope
from ..wire._server import encode_reply


@dataclass(frozen=True, slots=True)
class Header:
    """The clear start of a datagram. `sender_id` is a request's key id, or a reply's server id."""

    sender_id: int
    request_id: bytes
    unix_ms: int


def read_header(data: bytes) -> Header:
    """Raises `ValueError` if the datagram has no header. It does not authenticate anything."""
    _, _, sender_id, request_id, unix_ms, _ = _envelope.read_header(data)
    return Header(sender_id, request_id, unix_ms)


def forge_reply(
    auth_info: AuthKeyInfo,
    request: bytes,
    server_id: int,
    resources: Sequence[tuple[Limit | ResourceRequest, int, int]] = (),
    guards: Sequence[tuple[Guard | LatencyGuard, int]] = (),
    *,
    random_bytes: Callable[[int], bytes],
) -> bytes:
    """An authentic reply to the datagram `request`, whatever that asked for.

    `resources` are (limit, tokens used, deficit) entries, and `guards` (guard, latency in ms).
    """
    header = read_header(request)
    envelope = _envelope.envelope_for(auth_info)
    try:
        pdu = encode_reply(guards, resources)  # type: ignore[arg-type]  # they have the same fields
    except StructError as error:
        raise ValueError(f"an entry's number doesn't fit its field on the wire: {error}") from None
    return envelope.seal(
        require_int("server_id", server_id, 0, U64_MAX),
        header.request_id,
        header.unix_ms,
        random_bytes(envelope.nonce_size),
        pdu,
        keep_port=True,
    )
