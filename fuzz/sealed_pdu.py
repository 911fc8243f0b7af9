"""The two datagram targets' invariants hold for any PDU behind a valid AES tag."""

from fuzz import client_datagram, server_datagram
from tests.core import reference
from tests.core.engine.rig import DATABASE, OLDEST, ORDERS, UNIX_MS

ROOM = 1200 - 40 - 32


def check(data):
    pdu = data[:ROOM]
    rig, send = client_datagram.asking("aes")
    outcome = client_datagram.outcome(rig, rig.reply_data(send, OLDEST, pdu=pdu))
    assert outcome is reference.verdict(pdu, [ORDERS], [DATABASE])

    request = reference.seal("aes", reference.KEY_ID, bytes(16), pdu, unix_ms=UNIX_MS)
    server_datagram.answer("aes", request)
