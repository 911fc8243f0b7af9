"""The corners of the reference model that random runs seldom reach."""

from dataclasses import replace
from random import Random
from struct import pack

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    Complete,
    Guard,
    Limit,
    Send,
    ServerEndpoint,
)
from ratelimitly_core.testing import CheckedEngine, Simulation
from ratelimitly_core.testing._reference import Datagram, Reader, read_reply
from ratelimitly_core.wire._envelope import envelope_for
from ratelimitly_core.wire._server import encode_reply

AES_KEY = Simulation().auth_info
COOKIE_KEY = replace(AES_KEY, auth_type="cookie")
API, DATABASE = Limit("api", "2/second"), Guard("database", 50)


def seal(key, pdu, server_id=1, request_id=bytes(16)):
    return envelope_for(key).seal(server_id, request_id, 0, bytes(12), pdu)


def started(server_ids, random_bytes=None):
    random_bytes = random_bytes or Random(0).randbytes
    engine = CheckedEngine(AES_KEY, random_bytes=random_bytes, unix_ms=lambda: 0)
    endpoints = [ServerEndpoint(2, ("127.0.0.1", n), id_, "") for n, id_ in enumerate(server_ids)]
    engine.set_endpoints(iter(endpoints), now_ms=0)
    engine.submit(iter([API]), iter([DATABASE]), now_ms=0)
    return engine, engine.events(now_ms=0)[0]


def answer(engine, send, server_id, guards=((DATABASE, 0),), resources=((API, 1, 0),)):
    data = seal(AES_KEY, encode_reply(guards, resources), server_id, send.data[12:28])
    engine.receive_datagram(data, now_ms=1)
    return engine.events(now_ms=1)


@pytest.mark.parametrize(("key", "other"), [(AES_KEY, COOKIE_KEY), (COOKIE_KEY, AES_KEY)])
def test_only_authentic_datagrams_open(key, other):
    reader, data = Reader(key), seal(key, b"RR")
    assert reader.open(data).pdu == b"RR"
    short_header = data[:2] + b"\x27" + data[3:]
    wrong_secret = seal(replace(key, secret=bytes(32)), b"RR")
    too_long = seal(key, bytes(1200))
    for bad in (data[:60], b"X" + data[1:], short_header, wrong_secret, too_long, seal(other, b"")):
        assert reader.open(bad) is None


@pytest.mark.parametrize(
    "pdu", [b"RR", b"RT" + pack("<HIHH", 12, 0, 0, 0), b"RR" + pack("<HIHH", 12, 0, 0, 1)]
)
def test_malformed_replies_say_nothing(pdu):
    assert read_reply(Datagram(1, bytes(16), True, b"", pdu)) is None


def test_a_grant_must_name_everything_but_a_denial_need_not():
    engine, send = started([1])
    assert answer(engine, send, 1, guards=[]) == answer(engine, send, 1, resources=[]) == []
    assert answer(engine, send, 9) == []
    [done] = answer(engine, send, 1, guards=[], resources=[(API, 2, 1)])
    assert not done.result.success
    assert [entry.text for entry in engine.timeline][-3:] == [
        "drops a reply to #1: the grant is incomplete",
        "drops a reply to #1: the server's id is unknown",
        "ends #1: denied by server 1",
    ]


def test_without_ids_any_server_decides():
    engine, send = started([1, None])
    answer(engine, send, 7, guards=[])
    data = seal(AES_KEY, encode_reply([(DATABASE, 99)], []), 8, send.data[12:28])
    engine.receive_datagram(data, now_ms=1)
    [done] = answer(engine, send, 9)
    assert done.result.server_id == 8


def test_the_64_oldest_are_asked():
    _, send = started(range(70, 0, -1))
    assert {each.server_id for each in send.endpoints} == set(range(1, 65))


def test_failing_randomness_excuses_a_send():
    def draw(size):
        if not draws:
            raise OSError(38, "no entropy")
        return draws.pop()

    draws = [bytes(28)]
    engine, _ = started([1], draw)
    engine.tick(now_ms=20)
    assert engine.events(now_ms=20) == []
    engine.submit([API], now_ms=20)
    assert engine.events(now_ms=20) == [Complete(2, RCLIENT_ERR_AUTH, None)]


def test_abort_ends_sent_and_unsent_calls():
    engine, _ = started([1])
    engine.warm_up(now_ms=0)
    engine.submit([API], now_ms=0)
    engine.abort(now_ms=0)
    engine.submit(now_ms=0)
    events = engine.events(now_ms=0)
    assert not any(isinstance(event, Send) for event in events)
    assert [event.handle for event in events if event.status == RCLIENT_ERR_CONFIG] == [1, 3, 5]
    engine.assert_idle()


def test_the_engines_own_argument_checks_stand():
    with pytest.raises(TypeError, match="random_bytes must be a function"):
        CheckedEngine(AES_KEY, random_bytes=None, unix_ms=int)
