"""The request view, the key functions and responses."""

from ipaddress import ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly import (
    Decision,
    Denied,
    Guard,
    GuardResult,
    Limit,
    RateLimitResult,
    ResourceResult,
    TimedOut,
)
from ratelimitly.web import Request, Response, by_address, by_header, response_for

from .helpers import environ_for, scope_for

either = pytest.mark.parametrize("raw", [scope_for, environ_for])
PROXIES = ["10.0.0.0/8", "2001:db8:ffff::/48"]


@either
def test_both_protocols_give_the_same_view(raw):
    headers = [("Accept", "a"), ("accept", "b")]
    request = Request(raw("/é x", method="PUT", query="q=%20", headers=headers))
    assert (request.method, request.path, request.query) == ("PUT", "/é x", "q=%20")
    assert (request.header("ACCEPT"), request.header("Other")) == ("a,b", None)
    assert (request.peer, Request(raw(peer=None)).peer) == ("192.0.2.1", None)


def test_wsgi_keeps_two_headers_and_the_mount_point_elsewhere():
    environ = {"SCRIPT_NAME": "/v1", "CONTENT_LENGTH": "5", "CONTENT_TYPE": ""}
    request = Request({**environ_for("/a"), **environ})
    assert (request.header("content-length"), request.header("content-type")) == ("5", None)
    assert request.path == "/a"


@either
@pytest.mark.parametrize("path", ["//a/b", "a/b", "/a//b", "/a/b\n"])
def test_spellings_of_one_route_give_one_path(raw, path):
    assert Request(raw(path)).path == "/a/b"


@pytest.mark.parametrize(
    ("path", "root_path", "routed"),
    [
        ("/v1/a", "/v1", "/a"),
        ("/v1", "/v1", "/"),
        ("/a", "/v1", "/a"),
        ("/v10/a", "/v1", "/v10/a"),
        ("http://host/a", "", "/a"),
        ("http://[/a", "", "/http:/[/a"),
    ],
)
def test_an_asgi_path_is_the_one_that_is_routed(path, root_path, routed):
    assert Request({**scope_for(path), "root_path": root_path}).path == routed


@either
@pytest.mark.parametrize(
    ("peer", "forwarded", "key"),
    [
        ("192.0.2.1", ["198.51.100.7"], "192.0.2.1"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", ["203.0.113.9, 198.51.100.7, 10.0.0.2"], "198.51.100.7"),
        ("10.0.0.1", ["203.0.113.9", "198.51.100.7"], "198.51.100.7"),
        ("10.0.0.1", ["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        ("10.0.0.1", ["203.0.113.9, junk, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", ["198.51.100.7:5123"], "198.51.100.7"),
        ("::ffff:10.0.0.1", ["::ffff:198.51.100.7"], "198.51.100.7"),
        ("2001:db8:ffff::1", ["[2001:DB8:1:2:3::4]:443"], "2001:db8:1:2::/64"),
        ("fe80::1%eth0", [], "fe80::/64"),
        (None, ["198.51.100.7"], "unknown"),
    ],
)
def test_addresses(raw, peer, forwarded, key):
    headers = [("X-Forwarded-For", value) for value in forwarded]
    assert by_address(trusted_proxies=PROXIES)(raw(peer=peer, headers=headers)) == key


@either
def test_a_proxy_on_a_unix_socket_with_its_own_header(raw):
    key = by_address(trusted_proxies=["unix"], header="X-Real-IP", ipv6_prefix=48)
    headers = [("X-Real-IP", "2001:db8:1:2::1"), ("X-Forwarded-For", "203.0.113.9")]
    assert key(raw(peer=None, headers=headers)) == "2001:db8:1::/48"
    assert key(raw(headers=headers)) == "192.0.2.1"


@either
@given(
    forged=st.text(st.characters(max_codepoint=255)) | st.ip_addresses().map(str),
    caller=st.ip_addresses(v=4).filter(lambda each: each not in ip_network(PROXIES[0])),
)
def test_nothing_that_a_caller_forwards_changes_its_key(raw, forged, caller):
    request = raw(peer="10.0.0.1", headers=[("X-Forwarded-For", f"{forged}, {caller}")])
    assert by_address(trusted_proxies=PROXIES)(request) == str(caller)


@either
def test_a_header_cannot_pose_as_the_fallback(raw):
    key = by_header("X-Key", fallback=by_address())
    assert key(raw()) == key(raw(headers=[("X-Key", " ")])) == "192.0.2.1"
    assert key(raw(headers=[("X-Key", "192.0.2.1")])) == "x-key=192.0.2.1"
    assert by_header("X-Key")(raw()) == by_header("X-Key")(raw(peer="192.0.2.2"))


def test_a_second_header_cannot_pick_a_fresh_bucket():
    with pytest.raises(ValueError, match="conflicting x-key"):
        by_header("X-Key")(scope_for(headers=[("X-Key", "real"), ("X-Key", "random")]))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: by_address(trusted_proxies="10.0.0.1"), TypeError, "must be a list"),
        (lambda: by_address(trusted_proxies=["*"]), ValueError, "trusted_proxies"),
        (lambda: by_address(trusted_proxies=["10.0.0.1/8"]), ValueError, "host bits"),
        (lambda: by_address(trusted_proxies=["::1"], trusted_hops=1), ValueError, "not both"),
        (lambda: by_address(trusted_hops=True), TypeError, "trusted_hops"),
        (lambda: by_address(ipv6_prefix=129), ValueError, "1 to 128"),
        (lambda: by_header("X Key"), ValueError, "header's name"),
        (lambda: by_header("X-Key", fallback="none"), TypeError, "fallback"),
        (lambda: Request(object()), TypeError, "scope or a WSGI environ"),
        (lambda: Response(99), ValueError, "200 to 599"),
        (lambda: Response(429, {}), TypeError, "body"),
        (lambda: Response(429, headers={"a\r\nb": "c"}), ValueError, "header's name"),
        (lambda: Response(429, headers={"Retry-After": 1}), TypeError, "must be a str"),
        (lambda: response_for(decision(0, 0)), ValueError, "a grant"),
        (lambda: response_for(Denied(decision(1, 0))), TypeError, "pass its decision"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def decision(deficit, latency_ms):
    limit, guard = Limit("api", "100/second").cost(5), Guard("db", 50, ttl_ms=2500)
    verdict = GuardResult(guard.latency_tracker_id, 50, latency_ms, latency_ms < 50)
    entry = ResourceResult(limit.bucket_id, deficit, 95 + deficit)
    result = RateLimitResult(verdict.passed and not deficit, 1, False, (verdict,), (entry,))
    return Decision(result, [limit], [guard])


@pytest.mark.parametrize(
    ("outcome", "status", "retry_after"),
    [
        (decision(1, 0), 429, "1"),
        (decision(0, 50), 503, "3"),
        (decision(1, 50), 429, "3"),
        (TimedOut(), 503, "1"),
    ],
)
def test_from_an_outcome_to_a_status(outcome, status, retry_after):
    response = response_for(outcome)
    assert (response.status, response.headers) == (status, {"Retry-After": retry_after})
