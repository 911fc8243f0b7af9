"""A replica answers only authentic requests, and then echoes their entries in order."""

from ratelimitly_core.server import Replica
from tests.core import reference
from tests.core.engine.rig import OLDEST, UNIX_MS, auth_info


def entry_ids(pdu):
    guards, resources = (reference.number_at(pdu, at, 2) for at in (8, 10))
    middle = 12 + 36 * guards
    starts = [*range(12, middle, 36), *range(middle, middle + 28 * resources, 28)]
    return guards, [pdu[at : at + 16] for at in starts]


def answer(mode, data):
    """The PDU with which a new replica answers `data`, or None."""
    replica = Replica(auth_info(mode), OLDEST, random_bytes=bytes)
    reply = replica.receive_datagram(data, now_ms=0, unix_ms=UNIX_MS)
    if reply is None:
        return None
    asked, answered = reference.unseal(mode, data), reference.unseal(mode, reply)
    assert asked.sender_id == reference.KEY_ID
    assert asked.pdu[:2] == reference.u16(reference.REQUEST)
    assert abs(asked.unix_ms - UNIX_MS) <= 30_000
    assert (answered.sender_id, answered.request_id) == (OLDEST, asked.request_id)
    assert entry_ids(answered.pdu) == entry_ids(asked.pdu)
    return answered.pdu


def check(data):
    for mode in reference.MODES:
        answer(mode, data)
