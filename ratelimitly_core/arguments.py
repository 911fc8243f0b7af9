"""Reading a client's arguments, so that every store is given the same, checked values."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, TypeVar

from ._values import ServiceLatencyReport
from .checks import BadType, require_number
from .credential import AuthKeyInfo
from .limits import Guard, Limit
from .wire._client import Label, encode_report, encode_request, encode_samples
from .wire._envelope import overhead_for
from .wire._layout import MAX_DATAGRAM_SIZE
from .wire._server import DecodedRequest, decode_pdu

_Item = TypeVar("_Item")

Query = tuple[Sequence[Any], Sequence[Any], Label, float | None]
"""The limits, the guards, the label, and the timeout in milliseconds."""

Amount = tuple[Limit, int]
"""A bucket and some tokens, counted in the limit's units."""

MOST_LIMITS = 39
"""So many fit one datagram. Every store keeps to that, so that a program can move between them."""

_MORE_THAN_A_DATAGRAM_HOLDS = 100
# A request within both of these fits, and need not be measured.
_FEW_ENTRIES, _SHORT_LABEL = 16, 256


def read_query(
    items: Sequence[Limit | Guard], label: str | None, timeout: float | None, key: AuthKeyInfo
) -> Query:
    is_one_limit = len(items) == 1 and type(items[0]) is Limit
    limits, guards = (items, ()) if is_one_limit else split(items)
    if len(items) > _FEW_ENTRIES or (label and not _is_short(label)):
        _encode((limits, guards, label, None), key)
    timeout_ms = None if timeout is None else require_number("timeout", timeout) * 1000
    return limits, guards, label, timeout_ms


def split(items: Iterable[Limit | Guard]) -> tuple[list[Limit], list[Guard]]:
    limits = []
    guards = []
    for item in items:
        if isinstance(item, Limit):
            limits.append(item)
        elif isinstance(item, Guard):
            guards.append(item)
        else:
            advice = "pass them one by one, or unpack a list with *"
            if isinstance(item, int | float):
                advice = "give a timeout as timeout=, and a cost as limit.cost(...)"
            elif isinstance(item, str):
                advice = "give a rate as Limit(name, rate), and a user as limit.per(...)"
            raise TypeError(
                f"limits must each be a Limit or a Guard, not {type(item).__name__}: {advice}"
            )
    return limits, guards


def amounts_of(limits: Iterable[Limit], method: str) -> dict[bytes, Amount]:
    """The tokens asked of each bucket. Entries for one bucket add up."""
    amounts: dict[bytes, Amount] = {}
    for limit in limits:
        if not isinstance(limit, Limit):
            advice = "pass them one by one, and give a guard's latency to report()"
            if isinstance(limit, int | float):
                advice = "give a cost as limit.cost(...)"
            raise TypeError(f"{method}() takes only limits, not {type(limit).__name__}: {advice}")
        earlier = amounts[limit.bucket_id][1] if limit.bucket_id in amounts else 0
        amounts[limit.bucket_id] = limit, earlier + limit.tokens_requested
    return amounts


# The official client's calls take any iterable of any objects with the right attributes.


def listed(items: Iterable[_Item] | None) -> list[_Item]:
    """Run a caller's iterable before the client's own work begins, and only so far."""
    if not isinstance(items or (), Iterable):
        raise BadType(f"expected a list, not {type(items).__name__}")
    return list(islice(items or (), _MORE_THAN_A_DATAGRAM_HOLDS))


def read_official_query(query: Query, key: AuthKeyInfo) -> Query:
    pdu = _encode(query, key)
    if not pdu or all(type(each) in (Limit, Guard) for each in (*query[0], *query[1])):
        return query
    request = decode_pdu(pdu)
    assert isinstance(request, DecodedRequest)
    return request.resources, request.guards, request.label, None


def read_official_reports(
    reports: Iterable[ServiceLatencyReport], key: AuthKeyInfo
) -> list[ServiceLatencyReport]:
    samples = decode_pdu(encode_report(encode_samples(listed(reports), _room(key))))
    assert isinstance(samples, list)
    return samples


def _encode(query: Query, key: AuthKeyInfo) -> bytes:
    return encode_request(*query[:3], 0, key.rate_window_size_ms_max, _room(key))


def _room(key: AuthKeyInfo) -> int:
    return MAX_DATAGRAM_SIZE - overhead_for(key)


def _is_short(label: object) -> bool:
    return type(label) is str and len(label) <= _SHORT_LABEL and label.isascii()
