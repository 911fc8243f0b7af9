"""A driver that was paused between taking a first send and making it."""

import os

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_TIMEOUT,
    AuthKeyInfo,
    Complete,
    Engine,
    Limit,
    RequestPolicy,
    Schedule,
    ServerEndpoint,
)

KEY = AuthKeyInfo("aes", 1, 7, bytes(32), 64, 64, 64, 64, 300, 2**20)


def first_send(policy=None, **options):
    engine = Engine(KEY, policy, random_bytes=os.urandom, unix_ms=lambda: 0)
    engine.set_endpoints([ServerEndpoint(2, ("127.0.0.1", 1), 1, "s")], now_ms=0)
    engine.submit([Limit("a", "1/s")], now_ms=0, **options)
    [send] = engine.events(now_ms=0)
    return engine, send


def tick(engine, now_ms):
    engine.tick(now_ms=now_ms)
    return engine.events(now_ms=now_ms)


def test_deadlines_count_from_the_real_first_send():
    engine, send = first_send()
    send = engine.send_delayed(send, now_ms=100)
    assert (send.not_after_ms, engine.deadline_ms) == (160, 120)
    assert tick(engine, 119) == []
    [replay] = tick(engine, 120)
    assert (replay.kind, replay.not_after_ms) == ("replay", 160)
    assert tick(engine, 159) == []
    assert tick(engine, 160) == [Complete(send.handle, RCLIENT_ERR_TIMEOUT, None, True)]


def test_a_delayed_replay_moves_nothing():
    engine, _ = first_send()
    [replay] = tick(engine, 20)
    replay = engine.send_delayed(replay, now_ms=100)
    assert (replay.not_after_ms, engine.deadline_ms) == (60, 40)


@pytest.mark.parametrize(("timeout_ms", "not_after_ms"), [(100, 100), (110, 160)])
def test_the_callers_timeout_still_holds(timeout_ms, not_after_ms):
    engine, send = first_send(timeout_ms=timeout_ms)
    send = engine.send_delayed(send, now_ms=100)
    assert send.not_after_ms == not_after_ms
    assert engine.deadline_ms <= timeout_ms
    assert [event.status for event in tick(engine, timeout_ms)] == [RCLIENT_ERR_TIMEOUT]


def test_a_cancelled_request_is_not_revived():
    engine, send = first_send()
    engine.cancel(send.handle)
    send = engine.send_delayed(send, now_ms=100)
    assert send.not_after_ms == 60


def test_a_first_round_of_no_length_is_followed_by_an_immediate_replay():
    class TwoCopies(Schedule):
        def get_gap(self, round_index):
            return round_index

    engine, _ = first_send(policy=RequestPolicy(20, 1, TwoCopies()))
    assert engine.deadline_ms == 0
    assert [send.kind for send in tick(engine, 0)] == ["replay"]
    assert engine.deadline_ms == 20
