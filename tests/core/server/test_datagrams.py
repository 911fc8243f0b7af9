import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import Guard, Limit, ResourceRequest
from ratelimitly_core.server import Charge, Replica
from ratelimitly_core.wire._envelope import read_header
from ratelimitly_core.wire._server import encode_reply

from .bench import KEY, SERVER_ID, UNIX_MS, Bench, request_pdu

ONE = Limit("one", "1/second")
ID = b"a request's id.."
PDU = request_pdu([ONE])

each_mode = pytest.mark.parametrize("mode", ["aes", "cookie"])


@each_mode
def test_a_reply_names_the_server_and_the_request(mode):
    bench = Bench(auth_type=mode)
    reply = bench.deliver(bench.seal(PDU, ID, UNIX_MS - 30_000))
    assert read_header(reply)[2:] == (SERVER_ID, ID, UNIX_MS, 1)
    assert bench.read(reply).success
    assert bench.replica.server_id == SERVER_ID


def test_steering_advice_applies_to_repeats_too():
    bench = Bench()
    assert bench.ask(ONE, request_id=ID).steering_feedback
    bench.replica.keep_port = False
    assert not bench.ask(ONE, request_id=ID).steering_feedback


def test_a_repeat_gets_the_first_answer_whatever_it_asks():
    bench = Bench()
    bench.now_ms = 5
    first = bench.ask(ONE, request_id=ID, label="api")
    bench.now_ms = 64.9
    assert bench.ask(Limit("other", "0/s"), request_id=ID) == first
    resource = ResourceRequest(ONE.bucket_id, 1000, 1, 1)
    assert bench.charges == [Charge(SERVER_ID, ID, 5, (resource,), b"api")]
    assert bench.replica.statistics().repeats == 1


def test_a_repeated_denial_stays_a_denial_after_the_bucket_refills():
    bench = Bench()
    bench.ask(ONE)
    bench.now_ms = 990
    assert not bench.ask(ONE, request_id=ID).success
    bench.now_ms = 1010
    assert not bench.ask(ONE, request_id=ID).success
    assert bench.ask(ONE).success


def test_an_id_is_charged_again_at_its_ttl_and_then_remembered_anew():
    bench = Bench()
    limit = Limit("many", "9/hour")
    bench.ask(limit, ttl_ms=100)  # an older answer that outlives the next one
    for bench.now_ms in (0, 59, 60, 110, 120):
        bench.ask(limit, request_id=ID, ttl_ms=60)
    assert [each.at_ms for each in bench.charges if each.request_id == ID] == [0, 60, 120]


def test_each_reply_has_a_fresh_nonce():
    bench = Bench()
    data = bench.seal(PDU)
    assert len({bench.deliver(data)[44:56] for _ in range(5)}) == 5


def test_a_repeat_must_be_authentic():
    bench = Bench()
    bench.ask(ONE, request_id=ID)
    assert bench.deliver(bench.seal(PDU, ID, secret=bytes(32))) is None


OTHER_MODE = {"aes": "cookie", "cookie": "aes"}
IGNORED = [
    ("malformed", lambda bench: b"short"),
    ("malformed", lambda bench: bench.seal(PDU[:-1])),
    ("oversized", lambda bench: bench.seal(PDU + bytes(1200))),
    ("wrong_key_id", lambda bench: bench.seal(PDU, key_id=8)),
    ("auth_failed", lambda bench: bench.seal(PDU, secret=bytes(32))),
    ("wrong_auth_mode", lambda bench: bench.seal(PDU, auth_type=OTHER_MODE[bench.key.auth_type])),
    ("stale_timestamp", lambda bench: bench.seal(PDU, unix_ms=UNIX_MS - 30_001)),
    ("stale_timestamp", lambda bench: bench.seal(PDU, unix_ms=UNIX_MS + 30_001)),
    ("wrong_pdu_type", lambda bench: bench.seal(encode_reply([], []))),
    ("ttl_over_quota", lambda bench: bench.seal(request_pdu([ONE], ttl_ms=301))),
    ("window_over_quota", lambda bench: bench.seal(request_pdu([ONE, Limit("w", "1/1025ms")]))),
]


@each_mode
@pytest.mark.parametrize(("reason", "make"), IGNORED, ids=[reason for reason, _ in IGNORED])
def test_a_bad_datagram_gets_silence_and_a_named_count(mode, reason, make):
    bench = Bench(auth_type=mode, dedup_ttl_ms_max=300, rate_window_size_ms_max=1024)
    assert bench.deliver(make(bench)) is None
    assert bench.ignored() == {reason: 1}
    assert bench.ask(ONE, Limit("w", "1/1024ms"), ttl_ms=300).success


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4), st.booleans())
def test_a_damaged_datagram_is_answered_or_counted_but_never_raises(damage, cut):
    bench = Bench(auth_type="cookie")  # no integrity, so the damage reaches the decoder
    data = bytearray(bench.seal(request_pdu([ONE], [Guard("db", 5)], "label")))
    for offset, value in damage:
        data[offset % len(data)] = value
    reply = bench.deliver(bytes(data[:-3] if cut else data))
    assert (reply is None) == bool(bench.ignored())


def test_the_hook_is_optional_and_the_id_is_checked():
    bench = Bench()
    bench.replica = Replica(KEY, 1, random_bytes=bytes)
    assert bench.ask(ONE).server_id == 1
    with pytest.raises(ValueError, match="server_id must be from 0"):
        Replica(KEY, 2**64, random_bytes=bytes)
