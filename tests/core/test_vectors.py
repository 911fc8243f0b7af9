"""Recorded outputs of the official client, reproduced byte for byte."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from ratelimitly_core import (
    RCLIENT_OK,
    AuthKeyInfo,
    Engine,
    GuardResult,
    InvalidKey,
    LatencyGuard,
    RateLimitResult,
    ResourceRequest,
    ResourceResult,
    ServiceLatencyReport,
    encode_auth_key,
    parse_auth_key,
    r_client_derive_bucket_id,
    r_client_derive_latency_tracker_id,
)
from ratelimitly_core.wire._envelope import envelope_for, read_header
from ratelimitly_core.wire._server import decode_pdu, encode_reply
from tests.core.engine.rig import DATABASE, ORDERS, endpoints

HEX_FIELDS = {"secret", "name_hex", "id", "request_id", "nonce", "datagram"}
HEX_FIELDS |= {"bucket_id", "latency_tracker_id"}
PUBLIC_CREDENTIALS = Path(__file__).parents[3] / "shared/vectors/public-credentials.json"


def unhex(row):
    return {name: bytes.fromhex(row[name]) if name in HEX_FIELDS else row[name] for name in row}


VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text(), object_hook=unhex)


def datagrams(kind):
    rows = [row for row in VECTORS["datagrams"] if row["kind"] == kind]
    assert rows
    return pytest.mark.parametrize("row", rows)


def engine_for(row, server_id=1):
    """An engine whose clock and random source give the row's timestamp, id and nonce."""
    supply = iter(row["request_id"] + row.get("nonce", b""))
    engine = Engine(
        parse_auth_key(row["key"]),
        random_bytes=lambda size: bytes(next(supply) for _ in range(size)),
        unix_ms=lambda: row["timestamp_ms"],
    )
    engine.set_endpoints(endpoints(server_id), now_ms=0)
    return engine


def read_as_server(row):
    _, header_size, *_ = read_header(row["datagram"])
    return decode_pdu(envelope_for(parse_auth_key(row["key"])).open(row["datagram"], header_size))


@pytest.mark.parametrize("row", VECTORS["credentials"])
def test_credentials(row):
    expected = AuthKeyInfo(**{name: row[name] for name in row if name != "key"})
    assert parse_auth_key(row["key"]) == expected
    assert encode_auth_key(expected) == row["key"]


@pytest.mark.parametrize("row", VECTORS["bucket_ids"])
def test_bucket_ids(row):
    for name in (row["name_hex"], row["name_hex"].decode()):
        derived = r_client_derive_bucket_id(name, row["window_size_ms"], row["rate_limit"])
        assert derived == row["id"]


@pytest.mark.parametrize("row", VECTORS["tracker_ids"])
def test_tracker_ids(row):
    settings = row["ttl_ms"], row["max_samples"], row["min_sample_threshold"]
    for name in (row["name_hex"], row["name_hex"].decode()):
        assert r_client_derive_latency_tracker_id(name, *settings) == row["id"]


@datagrams("request")
def test_requests(row):
    resources = [ResourceRequest(**fields) for fields in row["resources"]]
    guards = [LatencyGuard(**fields) for fields in row["guards"]]
    for arguments in ((resources, guards), ([ORDERS.cost(3)], [DATABASE] * len(guards))):
        engine = engine_for(row)
        engine.submit(*arguments, row["label"], now_ms=0)
        [send] = engine.events(now_ms=0)
        assert send.data == row["datagram"]

    request = read_as_server(row)
    assert (request.resources, request.guards) == (resources, guards)
    assert request.dedup_ttl_ms == row["dedup_ttl_ms"]
    assert request.label.decode() == (row["label"] or "")


@datagrams("report")
def test_reports(row):
    reports = [ServiceLatencyReport(**fields) for fields in row["reports"]]
    engine = engine_for(row)
    engine.report(reports, now_ms=0)
    [send] = engine.events(now_ms=0)
    assert send.data == row["datagram"]
    assert read_as_server(row) == reports == [DATABASE.sample(25)]


@datagrams("reply")
def test_replies(row):
    fields = row["result"]
    [guard] = guards = tuple(GuardResult(**each) for each in fields["guards"])
    [resource] = resources = tuple(ResourceResult(**each) for each in fields["resources"])
    expected = RateLimitResult(**fields | {"guards": guards, "resources": resources})

    engine = engine_for(row, expected.server_id)
    engine.submit([ORDERS], [DATABASE], now_ms=0)
    engine.events(now_ms=0)
    engine.receive_datagram(row["datagram"], now_ms=1)
    [done] = engine.events(now_ms=1)
    assert (done.status, done.result) == (RCLIENT_OK, expected)

    pdu = encode_reply(
        [(DATABASE, guard.current_latency_ms)],
        [(ORDERS, resource.actual_rate, resource.tokens_deficit)],
    )
    header = expected.server_id, row["request_id"], row["timestamp_ms"], row.get("nonce", b"")
    envelope = envelope_for(parse_auth_key(row["key"]))
    assert envelope.seal(*header, pdu, expected.steering_feedback) == row["datagram"]


@pytest.fixture
def public():
    if not PUBLIC_CREDENTIALS.exists():
        pytest.skip("RateLimitly's public credential vectors are not beside the checkout")
    return json.loads(PUBLIC_CREDENTIALS.read_text())


def test_public_valid_credentials(public):
    assert public["valid_credentials"]
    for row in public["valid_credentials"]:
        info = parse_auth_key(row["bech32"])
        assert asdict(info) == {
            "auth_type": row["auth_method"],
            "format_version": public["format_version"],
            "key_id": int(row["key_id"]),
            "secret": bytes.fromhex(row["secret_hex"]),
            **row["quotas"],
        }
        assert encode_auth_key(info) == row["bech32"]


def test_public_invalid_credentials(public):
    causes = {"unsupported_format_version": "version", "invalid_payload_length": "length|legacy"}
    assert public["invalid_credentials"]
    for row in public["invalid_credentials"]:
        category = row["error_category"]
        with pytest.raises(InvalidKey, match=causes.get(category, category[len("invalid_") :])):
            parse_auth_key(row["bech32"])
