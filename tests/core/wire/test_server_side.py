"""The codec that the local server reads requests and writes replies with."""

import pytest

from ratelimitly_core import LatencyGuard, ResourceRequest, ServiceLatencyReport
from ratelimitly_core.wire._layout import BadDatagram
from ratelimitly_core.wire._server import DecodedRequest, decode_pdu, encode_reply
from tests.core.reference import REPORT, REQUEST, pdu, reply_pdu, report_pdu, request_pdu, u16

RESOURCES = [ResourceRequest(b"a" * 16, 1, 2, 3), ResourceRequest(b"b" * 16, 4, 5, 6)]
GUARDS = [LatencyGuard(b"c" * 16, 7, 8, 9, 10), LatencyGuard(b"d" * 16, 11, 12, 13, 14)]
SAMPLES = [ServiceLatencyReport(b"e" * 16, 1, 2, 3, 4)] * 2
WHOLE = request_pdu(RESOURCES, GUARDS)


def labelled(block):
    return pdu(REQUEST, u16(0, 0) + block)


@pytest.mark.parametrize("label", [b"", b"a", b"ab", b"a\0\0"])
def test_a_request(label):
    data = request_pdu(RESOURCES, GUARDS, label, ttl_ms=70)
    assert (
        decode_pdu(data)
        == decode_pdu(data + b"junk")
        == DecodedRequest(70, GUARDS, RESOURCES, label)
    )


def test_the_smallest_pdus():
    assert decode_pdu(request_pdu()) == DecodedRequest(60, [], [], b"")
    assert decode_pdu(labelled(u16(0x4C4D, 6, 0))).label == b""
    assert decode_pdu(report_pdu([])) == []


def test_a_report():
    assert decode_pdu(report_pdu(SAMPLES)) == SAMPLES


def test_a_reply():
    resources = [(RESOURCES[0], 20, 21), (RESOURCES[1], 22, 0)]
    guards = [(GUARDS[0], 23), (GUARDS[1], 0)]
    assert encode_reply(guards, resources) == reply_pdu(resources, guards)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (WHOLE[:11], "malformed"),
        (WHOLE[:-1], "malformed"),
        (u16(REQUEST, 11) + bytes(8), "malformed"),
        (pdu(REQUEST, WHOLE[8:-1]), "malformed"),
        (pdu(REPORT, u16(1, 0) + bytes(31)), "malformed"),
        (pdu(REPORT, u16(1, 0) + bytes(33)), "malformed"),
        (labelled(u16(0x4C4D, 4)), "malformed"),
        (labelled(u16(0x4C4E, 8, 2) + b"ab"), "malformed"),
        (labelled(u16(0x4C4D, 12, 2) + b"ab"), "malformed"),
        (labelled(u16(0x4C4D, 8, 3) + b"ab"), "malformed"),
        (reply_pdu(), "wrong_pdu_type"),
    ],
    ids=range(11),
)
def test_anything_else_is_refused_with_a_reason(data, reason):
    with pytest.raises(BadDatagram, match=reason) as caught:
        decode_pdu(data)
    assert caught.value.reason == reason
