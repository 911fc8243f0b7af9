"""Who a request comes from, behind real proxies and in every spelling."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly.web import by_address, by_header

from .helpers import environ_for, scope_for

pytestmark = pytest.mark.parametrize("raw", [scope_for, environ_for])
CALLER, PROXY = "198.51.100.7", "10.1.2.3"
latin_1 = st.text(st.characters(max_codepoint=255)) | st.text('for=";,\\ 1.')


def key_of(raw, value, peer=PROXY, header="X-Forwarded-For", **options):
    return by_address(header=header, **options)(raw(peer=peer, headers=[(header, value)]))


@pytest.mark.parametrize("peer", [PROXY, f"::ffff:{PROXY}"])
@pytest.mark.parametrize(
    "listed",
    [f"::ffff:{PROXY}", "::ffff:10.0.0.0/104", f" {PROXY} ", f"{PROXY}:80", f"[::FFFF:{PROXY}]"],
)
def test_a_proxy_is_trusted_however_it_is_spelled(raw, listed, peer):
    assert key_of(raw, CALLER, peer, trusted_proxies=[listed]) == CALLER
    assert key_of(raw, CALLER, "192.0.2.1", trusted_proxies=[listed]) == "192.0.2.1"


@pytest.mark.parametrize("hop", ["unix:", "unix:/run/proxy.sock"])
@pytest.mark.parametrize("listed", ["unix", "unix:"])
def test_a_hop_on_a_unix_socket(raw, hop, listed):
    assert key_of(raw, f"{CALLER}, {hop}", trusted_proxies=[PROXY, listed]) == CALLER


@pytest.mark.parametrize("entry", ["2001:db8::6:50001", "2001:db8:0:0:1:2:3:6:443"])
def test_an_ipv6_address_with_a_port_and_no_brackets(raw, entry):
    assert key_of(raw, entry, trusted_proxies=[PROXY]) == "2001:db8::/64"


@pytest.mark.parametrize(("entry", "told"), [("junk\x1b", r"'junk\x1b'"), ("unix:", "'unix' in")])
def test_an_entry_that_cannot_be_used_warns_once(raw, caplog, entry, told):
    key = by_address(trusted_proxies=[PROXY])
    request = raw(peer=PROXY, headers=[("X-Forwarded-For", f"{CALLER}, {entry}")])
    assert [key(request) for _ in range(3)] == [PROXY] * 3
    assert [told in line for line in caplog.messages] == [True]


def test_callers_behind_nat64_have_a_bucket_each(raw):
    key = by_address()
    assert key(raw(peer=f"64:ff9b::{CALLER}")) == CALLER
    assert key(raw(peer="64:ff9b:1::192.0.2.1")) != key(raw(peer="64:ff9b:1::192.0.2.2"))


def test_nat64_does_not_make_a_caller_a_proxy(raw):
    assert key_of(raw, CALLER, f"64:ff9b::{PROXY}", trusted_proxies=[PROXY]) != CALLER


@pytest.mark.parametrize(
    ("hops", "value", "key", "warns"),
    [
        (1, f"203.0.113.9, {CALLER}", CALLER, False),
        (2, f"203.0.113.9, {CALLER}, unix:", CALLER, False),
        (2, "203.0.113.9", PROXY, True),
        (1, f"{CALLER}, unknown", PROXY, True),
    ],
)
def test_trust_by_hop_count(raw, caplog, hops, value, key, warns):
    assert key_of(raw, value, trusted_hops=hops) == key
    assert bool(caplog.messages) == warns


@pytest.mark.parametrize(
    ("value", "key"),
    [
        (f"for={CALLER}", CALLER),
        (f'for=203.0.113.9, proto=https; For="{CALLER}:_port" ;by=x, for=10.0.0.2', CALLER),
        ('for="[2001:db8:cafe::17]:4711"', "2001:db8:cafe::/64"),
        (f'for={CALLER};host="a,for=203.0.113.9;b=\\",for=203.0.113.9"', CALLER),
        (f'for="unclosed, for={CALLER}', CALLER),
        (f"for={CALLER}, for=_hidden", PROXY),
        (f"for={CALLER}, proto=https", PROXY),
        (f"for={CALLER};for=203.0.113.9", PROXY),
    ],
)
def test_the_forwarded_header(raw, value, key):
    assert key_of(raw, value, header="Forwarded", trusted_proxies=["10.0.0.0/8"]) == key


@given(forged=latin_1, host=latin_1)
def test_nothing_that_a_caller_puts_in_forwarded_changes_its_key(raw, forged, host):
    host = host.replace("\\", "\\\\").replace('"', '\\"')
    value = f'{forged}, for={CALLER};host="{host}"'
    for trust in ({"trusted_proxies": [PROXY]}, {"trusted_hops": 1}):
        assert key_of(raw, value, header="Forwarded", **trust) == CALLER


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For"])
@pytest.mark.parametrize("piece", ['\\"', '"', ";", ":", ",", f"{PROXY},"])
def test_a_huge_header_is_read_quickly(raw, header, piece):
    started = time.process_time()
    assert key_of(raw, piece * 50_000 + PROXY, header=header, trusted_proxies=[PROXY]) == PROXY
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "spellings",
    [["Bearer abc", "bearer abc", "BEARER \t abc "], ["Basic YTpiYw==", "basic YTp.iYx=="]],
)
def test_one_token_has_one_bucket(raw, spellings):
    key = by_header("Authorization")
    keys = {key(raw(headers=[("Authorization", each)])) for each in spellings}
    assert keys == {f"authorization={spellings[0]}"}
    assert key(raw(headers=[("Authorization", spellings[0].upper())])) not in keys


def test_a_header_that_is_never_read_or_never_sent_is_warned_of(raw, caplog):
    by_address(header="X-Real-IP")
    address = by_address(header="HTTP_X_REAL_IP", trusted_hops=1)
    assert address(raw(peer=PROXY, headers=[("X-Real-IP", CALLER)])) == CALLER
    assert address(raw(peer=PROXY)) == PROXY
    never_read, never_sent = caplog.messages
    assert "not read without trusted_proxies" in never_read
    assert "is missing although trusted_hops=1" in never_sent


@pytest.mark.parametrize("trust", [{"trusted_proxies": ["10.0.0.0/8"]}, {"trusted_hops": 2}])
@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("X-Forwarded-For", f"{CALLER}, ,10.0.0.2"),
        ("X-Forwarded-For", f",{CALLER},10.0.0.2,,"),
        ("Forwarded", f"for={CALLER}, ,for=10.0.0.2"),
        ("Forwarded", f"for={CALLER},;,for=10.0.0.2, "),
    ],
)
def test_empty_elements_are_skipped(raw, caplog, header, value, trust):
    assert (key_of(raw, value, header=header, **trust), caplog.messages) == (CALLER, [])


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP"])
@pytest.mark.parametrize("peer", [PROXY, "127.0.0.1", "::1", None])
def test_a_proxy_that_nobody_trusts_is_told_of_once(raw, caplog, peer, header):
    key = by_address()
    alone = key(raw(peer=peer))
    assert [key(raw(peer=peer, headers=[(header, CALLER)])) for _ in range(3)] == [alone] * 3
    assert ["trusted_proxies" in line for line in caplog.messages] == [True]


def test_a_forger_outside_or_a_server_that_reads_the_header_is_not_told_of(raw, caplog):
    assert key_of(raw, PROXY, peer=CALLER) == CALLER
    assert key_of(raw, f"{PROXY}, 10.0.0.2", peer=PROXY) == PROXY
    assert caplog.messages == []
