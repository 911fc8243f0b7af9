"""Which datagrams the client takes as a reply, and what it reads from them."""

import copy
import pickle
from dataclasses import FrozenInstanceError, asdict, replace

import pytest

from ratelimitly_core import Guard, GuardResult, Limit, RateLimitResult, ResourceResult
from tests.core.engine.rig import DATABASE, OLDEST, ORDERS, Rig
from tests.core.reference import MODES, REPLY, REQUEST, pdu, reply_pdu, u16

USERS = Limit("users", "5/minute")
CACHE = Guard("cache", 5)
RESOURCES = [(ORDERS, 7, 0), (USERS, 3, 0)]
GUARDS = [(DATABASE, 49), (CACHE, 0)]
GRANT = reply_pdu(RESOURCES, GUARDS)


class Asked:
    def __init__(self, mode="cookie", resources=(ORDERS, USERS), guards=(DATABASE, CACHE)):
        self.rig = Rig(servers=[OLDEST], mode=mode)
        self.send = self.rig.start(resources, guards)

    def data(self, pdu=GRANT, **envelope):
        return self.rig.reply_data(self.send, OLDEST, pdu=pdu, **envelope)

    def result(self, data):
        self.rig.receive_datagram(data)
        [done] = self.rig.events()
        return done.result

    def reason(self, data):
        """Why `data` is dropped. It must leave the request as it was."""
        before = self.rig.dropped
        self.rig.receive_datagram(data)
        assert (self.rig.events(), self.rig.deadline) == ([], 20)
        [(reason, count)] = self.rig.dropped.items() - before.items()
        assert count == before.get(reason, 0) + 1
        return reason


def result_of(pdu, **envelope):
    asked = Asked()
    return asked.result(asked.data(pdu, **envelope))


@pytest.mark.parametrize("keep_port", [0, 1, 255])
def test_a_reply_is_read_in_full(keep_port):
    reply = reply_pdu([(ORDERS, 7, 0), (USERS, 5, 65_535)], [(DATABASE, 49), (CACHE, 5)])
    assert result_of(reply, keep_port=keep_port) == RateLimitResult(
        success=False,
        server_id=OLDEST,
        steering_feedback=keep_port != 0,
        guards=(
            GuardResult(DATABASE.latency_tracker_id, 50, 49, True),
            GuardResult(CACHE.latency_tracker_id, 5, 5, False),
        ),
        resources=(
            ResourceResult(ORDERS.bucket_id, 0, 7),
            ResourceResult(USERS.bucket_id, 65_535, 5),
        ),
    )


def test_a_result_is_an_ordinary_frozen_dataclass_from_its_first_use():
    plain = replace(result_of(GRANT))
    for use in (repr, hash, asdict, copy.copy, lambda each: pickle.loads(pickle.dumps(each))):
        assert use(result_of(GRANT)) == use(plain)
    result = result_of(GRANT)
    assert result.resources == plain.resources
    assert vars(result) == vars(plain)
    assert RateLimitResult.guards is not None
    with pytest.raises(FrozenInstanceError):
        result_of(GRANT).guards = ()


@pytest.mark.parametrize(
    ("reply", "granted"),
    [
        (GRANT, True),
        (reply_pdu(RESOURCES[::-1], GUARDS[::-1]), True),
        (reply_pdu([*RESOURCES, (ORDERS.per(1), 0, 0)], [(Guard("extra", 1), 0), *GUARDS]), True),
        (reply_pdu(RESOURCES, GUARDS, tail=b"\xff" * 50), True),
        (GRANT + b"\xff" * 50, True),
        (reply_pdu(RESOURCES, [(DATABASE, 50), (CACHE, 0)]), False),
        (reply_pdu([(ORDERS, 100, 1), (USERS, 0, 0)], GUARDS), False),
        (reply_pdu([*RESOURCES, (ORDERS.per(1), 0, 1)], GUARDS), False),
        (reply_pdu([(USERS, 5, 1)]), False),
        (reply_pdu([], [(CACHE, 6)]), False),
    ],
    ids=range(10),
)
def test_a_grant_needs_every_entry_to_pass_and_a_denial_only_one_to_fail(reply, granted):
    assert result_of(reply).success is granted


def test_a_pdu_that_is_no_whole_reply_is_dropped_and_a_good_one_still_counts():
    class CacheAsBucket:
        bucket_id, window_size_ms = CACHE.latency_tracker_id, 1

    asked = Asked()
    for reply, reason in [
        (reply_pdu(), "incomplete_grant"),
        (reply_pdu(RESOURCES), "incomplete_grant"),
        (reply_pdu([], GUARDS), "incomplete_grant"),
        (reply_pdu(RESOURCES[:1] * 2, GUARDS), "incomplete_grant"),
        (reply_pdu(RESOURCES, GUARDS[1:] * 2), "incomplete_grant"),
        (reply_pdu([(CacheAsBucket, 0, 0), *RESOURCES], GUARDS[:1]), "incomplete_grant"),
        (u16(REQUEST) + GRANT[2:], "wrong_pdu_type"),
        (b"", "malformed"),
        (GRANT[:11], "malformed"),
        (GRANT[:-1], "malformed"),
        (u16(REPLY, len(GRANT) - 1) + GRANT[4:], "malformed"),
        (pdu(REPLY, u16(65_535, 65_535)), "malformed"),
    ]:
        assert asked.reason(asked.data(reply)) == reason
    assert asked.result(asked.data()).success


@pytest.mark.parametrize(
    ("resources", "guards"),
    [([USERS], []), ([ORDERS, USERS], []), ([ORDERS], [CACHE]), ([], [CACHE])],
)
def test_a_grant_of_one_bucket_grants_nothing_else(resources, guards):
    asked = Asked("cookie", resources, guards)
    assert asked.reason(asked.data(reply_pdu(RESOURCES[:1]))) == "incomplete_grant"


@pytest.mark.parametrize("deficit", [0, 1, 256])
def test_either_byte_of_a_lone_deficit_denies(deficit):
    asked = Asked("cookie", [ORDERS], [])
    reply = reply_pdu([(ORDERS, 2**32 - 1, deficit)])[:-2] + b"\xff\xff"
    assert asked.result(asked.data(reply)).success is (deficit == 0)


def test_a_grant_of_one_bucket_must_be_whole():
    asked = Asked("cookie", [ORDERS], [])
    assert asked.reason(asked.data(reply_pdu(RESOURCES[:1])[:-1])) == "malformed"


@pytest.mark.parametrize(("mode", "other_mode"), [MODES, MODES[::-1]])
def test_a_bad_envelope_is_dropped_and_a_good_one_still_counts(mode, other_mode):
    asked = Asked(mode)
    good = asked.data()
    pdu_at = len(good) - len(GRANT)
    full = asked.data(GRANT.ljust(1200 - pdu_at))
    for data, reason in [
        (b"", "malformed"),
        (good[:39], "malformed"),
        (good[:40], "malformed"),
        (good[: pdu_at - 1], "malformed"),
        (full + b"\0", "oversized"),
        (b"XX" + full[2:], "malformed"),
        (good[:2] + u16(39) + good[4:], "malformed"),
        (good[:2] + u16(len(good) + 1) + good[4:12] + bytes(16) + good[28:], "malformed"),
        (good[:12] + bytes(16) + good[28:], "unknown_request"),
        (good[:12] + bytes(16) + good[28:40], "unknown_request"),
        (good[:40] + b"XX" + good[42:], "malformed"),
        (good[:42] + u16(4) + good[44:], "malformed"),
        (asked.rig.reply_data(asked.send, OLDEST + 1, pdu=GRANT), "unknown_server"),
        (asked.data(mode=other_mode), "wrong_auth_mode"),
        (asked.data(secret=bytes(32)), "auth_failed"),
        (asked.data(b"", secret=bytes(32)), "auth_failed"),
        (asked.send.data, "unknown_server"),
    ]:
        assert asked.reason(data) == reason
    assert asked.result(full).success


def test_aes_covers_every_byte():
    asked = Asked("aes")
    good = asked.data(header_excess=b"more")
    for at in range(len(good)):
        assert asked.reason(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])


@pytest.mark.parametrize("mode", MODES)
def test_a_longer_header_and_any_timestamp_are_accepted(mode):
    asked = Asked(mode)
    assert asked.result(asked.data(header_excess=b"\xff" * 7, unix_ms=2**64 - 1)).success
