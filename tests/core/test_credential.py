import traceback
from dataclasses import FrozenInstanceError, replace

import pytest

from ratelimitly_core import InvalidKey, encode_auth_key, parse_auth_key
from tests.core.reference import SECRET, bech32, five_bit_groups, key_payload, key_text

KEY = key_text()
GROUPS = five_bit_groups(key_payload())
REFUSED = {
    "bad checksum": (KEY[:-1] + ("q" if KEY[-1] != "q" else "p"), "checksum"),
    "cut short": (KEY[:-3], "checksum"),
    "Bech32m": (bech32("rl-aes", GROUPS, constant=0x2BC830A3), "checksum"),
    "mixed case": (KEY[:20].upper() + KEY[20:], "case"),
    "rl-none": (key_text("none"), "prefix rl-none"),
    "rl-secret": (key_text("secret"), "prefix rl-secret"),
    "foreign prefix": (bech32("bc", GROUPS), "another prefix"),
    "legacy": (key_text(payload=key_payload() + bytes(15)), "legacy"),
    "short": (key_text(payload=key_payload()[:-1]), "44 bytes, not 45"),
    "long": (key_text(payload=key_payload() + b"\0"), "46 bytes, not 45"),
    "no payload": (key_text(payload=b""), "0 bytes, not 45"),
    "version 0": (key_text(version=0), "version 0"),
    "version 2": (key_text(version=2), "version 2"),
    "version 2, longer": (key_text(payload=key_payload(version=2) + bytes(4)), "version 2"),
    "buckets": (key_text(buckets=25), "25 for rate_buckets_max"),
    "services": (key_text(services=25), "25 for latency_services_max"),
    "ttl 0": (key_text(ttl=0), "0 for dedup_ttl_ms_max"),
    "ttl 201": (key_text(ttl=201), "201 for dedup_ttl_ms_max"),
    "spare group": (bech32("rl-aes", [*GROUPS, 0]), "padding"),
    "set padding": (bech32("rl-aes", [*GROUPS, 0, 1]), "padding"),
    "empty": (" '' ", "empty"),
    "inner space": (KEY[:30] + " " + KEY[30:], "white space at position 31"),
    "non-ASCII": (KEY[:30] + "\u212a" + KEY[31:], "non-ASCII character at position 31"),
    "outside the alphabet": (KEY[:30] + "b" + KEY[31:], "doesn't use at position 31"),
    "no separator": (KEY.replace("1", ""), "not a Bech32 string"),
    "no checksum": ("rl-aes1qqqqq", "not a Bech32 string"),
    "assignment": (f"RATELIMITLY_AUTH_KEY={KEY}", "'='"),
    "unmatched quotes": (f"'{KEY}\"", "doesn't use"),
    "two pairs of quotes": (f"''{KEY}''", "doesn't use"),
    "too long": (KEY.ljust(1025), "1,024"),
}


@pytest.mark.parametrize(
    ("code", "field", "values"),
    [
        ("buckets", "rate_buckets_max", {c: 2**c for c in range(25)}),
        ("services", "latency_services_max", {c: 2**c for c in range(25)}),
        ("labels", "metrics_labels_max", {c: 2**c for c in range(32)}),
        ("buffer", "latency_buffer_size_max", {c: 2**c for c in range(16)}),
        ("ttl", "dedup_ttl_ms_max", {c: 10 * c for c in range(1, 201)}),
        ("window", "rate_window_size_ms_max", {c: 2**c for c in range(31)}),
        ("window", "rate_window_size_ms_max", {31: 2**32 - 1}),
    ],
)
def test_each_quota_code_sets_its_own_field_only(code, field, values):
    base = parse_auth_key(KEY)
    for number, value in values.items():
        assert parse_auth_key(key_text(**{code: number})) == replace(base, **{field: value})


@pytest.mark.parametrize(
    "text",
    [KEY.upper(), f"{KEY}\r\n", f"\t {KEY}", f"\ufeff{KEY}", f"'{KEY}'", f'\ufeff "{KEY}"\n'],
)
def test_what_files_leave_around_a_key_is_dropped(text):
    assert parse_auth_key(text) == parse_auth_key(KEY)


def test_1024_characters_are_read():
    assert parse_auth_key(KEY.ljust(1024)).secret == SECRET


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_its_cause_and_holds_no_key(case):
    text, cause = REFUSED[case]
    with pytest.raises(InvalidKey, match=cause) as caught:
        parse_auth_key(text)
    error = caught.value
    our_frames = error.__traceback__.tb_next
    report = traceback.TracebackException(InvalidKey, error, our_frames, capture_locals=True)
    printed = "".join(report.format()).lower()
    assert KEY[25:45] not in printed and KEY[45:65] not in printed
    assert error.__context__ is None


@pytest.mark.parametrize("value", [None, KEY.encode(), 1])
def test_a_key_must_be_text(value):
    with pytest.raises(TypeError, match="must be a str"):
        parse_auth_key(value)


def test_a_parsed_key_is_frozen_and_hides_its_secret():
    info = parse_auth_key(key_text(secret=b"s" * 32))
    assert "sss" not in f"{info!r} {info}" and "7373" not in repr(info)
    with pytest.raises(FrozenInstanceError):
        info.key_id = 1


def test_the_default_domain_has_the_key_id_in_decimal():
    assert parse_auth_key(KEY).default_dns_srv == "c-4242.p0.ratelimitly.com"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"auth_type": "none"}, "auth_type"),
        ({"format_version": 2}, "format_version"),
        ({"key_id": 2**64}, "key_id"),
        ({"secret": bytes(31)}, "secret must be 32 bytes, not 31"),
        ({"rate_buckets_max": 1000}, "rate_buckets_max of 1000: use 512 or 1024"),
        ({"dedup_ttl_ms_max": 2010}, "dedup_ttl_ms_max must be from 10 to 2,000"),
    ],
)
def test_encoding_refuses_what_a_key_cannot_hold(change, message):
    with pytest.raises(ValueError, match=message):
        encode_auth_key(replace(parse_auth_key(KEY), **change))
