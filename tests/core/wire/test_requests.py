"""What the client writes, and what it refuses to write."""

from dataclasses import replace
from enum import IntEnum
from types import SimpleNamespace
from uuid import RFC_4122, UUID

import pytest

from ratelimitly_core import LatencyGuard, Limit, ResourceRequest, ServiceLatencyReport
from tests.core import reference
from tests.core.engine.rig import DATABASE, ORDERS, UNIX_MS, Rig, auth_info

U32 = 2**32 - 1
RESOURCE = ResourceRequest(b"b" * 16, 1, 2, 3)
GUARD = LatencyGuard(b"t" * 16, 4, 5, 6, 7)
SAMPLE = ServiceLatencyReport(b"t" * 16, 4, 5, 6, 7)
both_modes = pytest.mark.parametrize("mode", reference.MODES)


def pdu_for(item):
    rig = Rig(mode="cookie")
    if isinstance(item, ServiceLatencyReport):
        rig.report([item])
    else:
        rig.submit(*(([item], []) if isinstance(item, ResourceRequest) else ([], [item])))
    [send] = rig.events()
    return rig.opened(send).pdu


@both_modes
@pytest.mark.parametrize("fill", [0x00, 0xFF, 0x5A])
def test_the_header(mode, fill):
    rig = Rig(mode=mode, random_bytes=lambda size: bytes([fill]) * size).at(5)
    opened = rig.opened(rig.start())
    assert (opened.sender_id, opened.unix_ms, opened.keep_port) == (4242, UNIX_MS + 5, 0)
    request_id = UUID(bytes=opened.request_id)
    assert request_id == UUID(bytes=bytes([fill]) * 16, version=4)
    assert request_id.variant == RFC_4122


@pytest.mark.parametrize("label", ["", "a", "ab", "abc", "abcdef", "żó", b"\xff\0"])
def test_guards_then_resources_then_a_padded_label(label):
    rig = Rig()
    send = rig.start(iter([RESOURCE, ORDERS]), iter([GUARD, DATABASE]), label)
    raw = label.encode() if isinstance(label, str) else label
    assert rig.opened(send).pdu == reference.request_pdu([RESOURCE, ORDERS], [GUARD, DATABASE], raw)


def test_a_resource_asks_for_one_token_by_default():
    assert ResourceRequest(bytes(16), 1, 1).tokens_requested == 1


@pytest.mark.parametrize(
    ("item", "encode"),
    [
        (RESOURCE, lambda item: reference.request_pdu([item])),
        (GUARD, lambda item: reference.request_pdu([], [item])),
        (SAMPLE, lambda item: reference.report_pdu([item])),
    ],
)
def test_every_field_is_checked_and_named(item, encode):
    id_field, *numbers = vars(item)
    for field in numbers:
        highest = 65_535 if field == "tokens_requested" else U32
        for value in (0, highest, IntEnum("Size", {"TOP": highest}).TOP):
            edge = replace(item, **{field: value})
            assert pdu_for(edge) == encode(edge)
        for value in (-1, highest + 1):
            with pytest.raises(ValueError, match=f"^{field} must be from 0 to {highest:,},"):
                pdu_for(replace(item, **{field: value}))
        for value in (True, 1.0, None):
            with pytest.raises(TypeError, match=f"^{field} must be an int"):
                pdu_for(replace(item, **{field: value}))
    for kind in (bytearray, memoryview):
        assert pdu_for(replace(item, **{id_field: kind(getattr(item, id_field))})) == encode(item)
    for value, error in [(bytes(15), ValueError), (bytes(17), ValueError), ("x" * 16, TypeError)]:
        with pytest.raises(error, match=f"^{id_field} must be 16 bytes"):
            pdu_for(replace(item, **{id_field: value}))


def test_a_value_in_the_wrong_list_is_named_and_nothing_changes():
    class Half:
        latency_tracker_id = bytes(16)

    rig = Rig()
    before = rig.statistics
    for call, message in [
        (lambda: rig.submit([ORDERS, DATABASE]), "resources can't hold a Guard: .* bucket_id"),
        (lambda: rig.submit([], [ORDERS]), "guards can't hold a Limit: .* latency_tracker_id"),
        (lambda: rig.submit([], [Half()]), "guards can't hold a Half: .* ttl_ms"),
        (lambda: rig.report([DATABASE]), "reports can't hold a Guard: .* observed_latency_ms"),
        (lambda: rig.submit([ORDERS], [], 5), "label must be str or bytes"),
    ]:
        with pytest.raises(TypeError, match=f"^{message}"):
            call()
    rig.assert_idle()
    assert rig.statistics == before


@pytest.mark.parametrize("missing", vars(RESOURCE))
def test_a_missing_field_is_named(missing):
    partial = SimpleNamespace(**{name: v for name, v in vars(RESOURCE).items() if name != missing})
    with pytest.raises(TypeError, match=f"^resources can't hold .*: it has no {missing}$"):
        Rig().submit([partial])


def test_a_window_over_the_keys_quota_is_refused_before_any_lookup():
    rig = Rig(servers=(), key=auth_info(window=10))
    with pytest.raises(ValueError, match=r"at most 1,024, .*rate_window_size_ms_max, not 1,025"):
        rig.submit([Limit("slow", "1/1025ms")])
    rig.assert_idle()
    rig.submit([Limit("slow", "1/1024ms")])
    assert rig.statistics.lookups == 1


@pytest.mark.parametrize(
    ("mode", "resources", "guards", "label", "size"),
    [
        ("aes", 1, 0, 1082, 1200),
        ("cookie", 1, 0, 1078, 1200),
        ("aes", 0, 31, 0, 1200),
        ("aes", 39, 0, 0, 1176),
        ("cookie", 5, 27, 0, 1200),
    ],
)
def test_a_request_fits_1200_bytes_or_is_refused_whole(mode, resources, guards, label, size):
    rig = Rig(mode=mode)
    assert len(rig.start([ORDERS] * resources, [DATABASE] * guards, "x" * label).data) == size
    for more in ((1, 0, 0), (0, 1, 0), (0, 0, 1201 - size), (0, 0, 70_000)):
        counts = resources + more[0], guards + more[1], label + more[2]
        with pytest.raises(ValueError, match=r"^the request doesn't fit one datagram"):
            rig.submit([ORDERS] * counts[0], [DATABASE] * counts[1], "x" * counts[2])
    assert rig.events() == []


@pytest.mark.parametrize(("mode", "room"), [("aes", "1,116"), ("cookie", "1,112")])
def test_a_report_holds_34_samples(mode, room):
    rig = Rig(mode=mode)
    with pytest.raises(ValueError, match=f"^the report doesn't fit .* {room} bytes .*send fewer"):
        rig.report([SAMPLE] * 35)
    rig.report([SAMPLE] * 34)
    [send] = rig.events()
    assert rig.opened(send).pdu == reference.report_pdu([SAMPLE] * 34)


def test_endless_input_is_not_read_to_its_end():
    def endless(item):
        yield from [item] * 50
        raise AssertionError("read on")

    rig = Rig()
    for arguments in ((endless(ORDERS), []), ([], endless(DATABASE))):
        with pytest.raises(ValueError, match=r"^the request doesn't fit"):
            rig.submit(*arguments)


def test_a_send_does_not_print_the_cookie():
    assert "\\x1c\\x1d" not in repr(Rig(mode="cookie").start())
