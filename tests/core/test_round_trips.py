"""Whatever one side of a codec writes, the other side reads back."""

from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import GuardResult, Limit, ResourceResult, encode_auth_key, parse_auth_key
from ratelimitly_core._bech32 import decode, encode
from ratelimitly_core.wire._envelope import envelope_for, read_header
from ratelimitly_core.wire._server import DecodedRequest, decode_pdu, encode_reply
from tests.core import generated, reference
from tests.core.engine.rig import OLDEST, Rig
from tests.core.generated import u32s, unsigned


@given(st.text("abz019-~!", min_size=1, max_size=12), st.binary(max_size=70))
def test_bech32(prefix, payload):
    text = encode(prefix, payload)
    assert text == reference.bech32(prefix, reference.five_bit_groups(payload))
    assert decode(text) == decode(text.upper()) == (prefix, payload)


@given(generated.keys)
def test_keys(key):
    assert encode_auth_key(parse_auth_key(key)) == key


@given(u32s, st.integers(1, 49), st.sampled_from([1, 7, 1000, 60_000, 3_600_000, 86_400_000]))
def test_rates(count, multiple, unit_ms):
    limit = Limit("name", f"{count:,} per {multiple * unit_ms} ms")
    assert (limit.rate_limit, limit.window_size_ms) == (count, multiple * unit_ms)
    assert Limit("name", limit.rate) == limit


@generated.fewer_examples(3)
@given(
    key=generated.keys,
    header=st.tuples(unsigned(64), generated.ids, unsigned(64)),
    keep_port=st.booleans(),
    nonce=st.binary(min_size=12, max_size=12),
    pdu=st.binary(max_size=1124),
)
def test_envelopes(key, header, keep_port, nonce, pdu):
    info = parse_auth_key(key)
    envelope = envelope_for(info)
    nonce = nonce[: envelope.nonce_size]
    data = envelope.seal(*header, nonce, pdu, keep_port)
    assert reference.unseal(info.auth_type, data, info.secret) == (*header, keep_port, nonce, pdu)
    assert read_header(data) == (0x4C52, 40, *header, keep_port)
    assert envelope.open(data, 40) == pdu


@generated.fewer_examples(3)
@given(
    st.lists(generated.resources, min_size=1, max_size=16),
    st.lists(generated.guards, max_size=16),
    generated.labels,
)
def test_requests(resources, guards, label):
    rig = Rig()
    pdu = rig.opened(rig.start(resources, guards, label)).pdu
    raw_label = label.encode() if isinstance(label, str) else label
    assert decode_pdu(pdu) == DecodedRequest(60, guards, resources, raw_label)


@generated.fewer_examples(3)
@given(st.lists(generated.samples, min_size=1, max_size=34))
def test_reports(samples):
    rig = Rig()
    rig.report(samples)
    assert decode_pdu(rig.opened(rig.events()[0]).pdu) == samples


@generated.fewer_examples(3)
@given(
    st.lists(st.tuples(generated.resources, u32s, unsigned(16)), min_size=1, max_size=4),
    st.lists(st.tuples(generated.guards, u32s), max_size=4),
)
def test_replies(resources, guards):
    asked = [entry[0] for entry in resources], [entry[0] for entry in guards]
    rig = Rig(servers=[OLDEST])
    pdu = encode_reply(guards, resources)
    [done] = rig.reply(rig.start(*asked), OLDEST, pdu=pdu)
    assert done.result.success is reference.verdict(pdu, *asked)
    assert done.result.resources == tuple(
        ResourceResult(each.bucket_id, deficit, rate) for each, rate, deficit in resources
    )
    assert done.result.guards == tuple(
        GuardResult(each.latency_tracker_id, each.threshold_ms, ms, ms < each.threshold_ms)
        for each, ms in guards
    )
