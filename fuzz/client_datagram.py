"""A datagram decides a request exactly when a second reading of the format says that it does."""

from itertools import product

from ratelimitly_core import Complete
from tests.core import reference
from tests.core.engine.rig import DATABASE, OLDEST, ORDERS, Rig, only

# A lone resource has a shorter path through the decoder.
GUARD_LISTS = ([], [DATABASE])


def asking(mode, guards=()):
    rig = Rig(servers=[OLDEST], mode=mode)
    return rig, rig.start([ORDERS], guards)


def outcome(rig, data):
    """True for a grant, False for a denial, and None when the datagram was dropped."""
    rig.receive_datagram(data)
    for done in only(Complete, rig.events()):
        entries = [each.passed for each in done.result.guards]
        entries += [each.tokens_deficit == 0 for each in done.result.resources]
        assert done.result.success == all(entries)
        return done.result.success
    assert sum(rig.dropped.values()) == 1
    return None


def check(data):
    for mode, guards in product(reference.MODES, GUARD_LISTS):
        rig, send = asking(mode, guards)
        expected = None
        opened = reference.unseal(mode, data)
        if opened and (opened.sender_id, opened.request_id) == (OLDEST, send.data[12:28]):
            expected = reference.verdict(opened.pdu, [ORDERS], guards)
        assert outcome(rig, data) is expected
