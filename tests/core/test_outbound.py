import pytest

from ratelimitly_core.outbound import ConnectionQueue, credentials_in


@pytest.mark.parametrize(
    "name",
    ["Authorization", "x-api-key", "api_key", "X-Goog-Api-Key", "access_token", "PRIVATE-TOKEN"],
)
def test_these_fields_tell_callers_apart(name):
    assert credentials_in([(name, "a")]) != credentials_in([(name, "b")])
    assert credentials_in([(name, "a")]) == credentials_in([(name.upper(), "a"), ("Accept", "*")])


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("Authorization", "AWS4-HMAC-SHA256 Credential=me/20260101/s3, Signature={}"),
        ("Authorization", 'OAuth oauth_consumer_key="me", oauth_nonce="{}"'),
        ("Authorization", 'Digest username="me", nc={}'),
        ("Idempotency-Key", "{}"),
        ("page_token", "{}"),
    ],
)
def test_what_changes_with_each_request_is_no_new_caller(name, template):
    first, second = (credentials_in([(name, template.format(each))]) for each in (1, 2))
    assert first == second
    if "me" in template:
        assert first != credentials_in([(name, template.replace("=me", "=x").replace('"me', '"x'))])


def test_a_pool_counts_as_stuck_only_if_every_transport_reports_its_connections():
    queue = ConnectionQueue()
    for request in "abc":
        queue.join(request, late_at_ms=100)
    assert not queue.is_stuck(200)
    queue.connected("a")
    queue.answered("a")
    assert queue.is_stuck(200) and not queue.is_stuck(100)
    queue.answered("b")
    assert not queue.is_stuck(200)
