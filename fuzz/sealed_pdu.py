"""The two datagram targets' invariants hold for any PDU behind a valid AES tag."""

from fuzz import client_datagram, server_datagram
from tests.core import reference
from tests.core.engine.rig import OLDEST, ORDERS, UNIX_MS

ROOM = 1200 - 40 - 32


def check(data):
    pdu = data[:ROOM]
    for guards in client_datagram.GUARD_LISTS:
        rig, send = client_datagram.asking("aes", guards)
        outcome = client_datagram.outcome(rig, rig.reply_data(send, OLDEST, pdu=pdu))
        assert outcome is reference.verdict(pdu, [ORDERS], guards)

    request = reference.seal("aes", reference.KEY_ID, bytes(16), pdu, unix_ms=UNIX_MS)
    server_datagram.answer("aes", request)
