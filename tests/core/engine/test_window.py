"""Bursts: the window keeps replies within the socket's buffer, and a slow server from drowning."""

import heapq
from collections import Counter
from itertools import count

import pytest

from ratelimitly_core import RCLIENT_OK, Complete
from tests.core.engine.rig import ALL, MIDDLE, NEWEST, OLDEST, ORDERS, Rig, admitted

# What Linux's default buffer of 212,992 bytes holds.
SMALL_REPLIES, LARGE_REPLIES = 256, 92
WIDE = {"initial_in_flight": 1024}


def run_burst(rig, size, reply_at):
    """`reply_at(server_id, time)` says when a datagram's reply arrives; None is never."""
    for _ in range(size):
        rig.ask()
    arrivals, order = [], count()
    outcomes, windows = Counter(), []
    while outcomes.total() < size:
        for event in rig.tick():
            if isinstance(event, Complete):
                outcomes[event.status] += 1
                continue
            for server_id in (each.server_id for each in event.endpoints):
                if (time := reply_at(server_id, rig.time)) is not None:
                    heapq.heappush(arrivals, (time, next(order), event, server_id))
        windows.append(rig.statistics.window)
        times = [each[0] for each in arrivals[:1]] + [rig.deadline] * (rig.deadline is not None)
        rig.at(max(rig.time, min(times, default=0)))
        while arrivals and arrivals[0][0] <= rig.time:
            rig.feed(*heapq.heappop(arrivals)[2:])
    return outcomes, windows


def test_a_slow_server_decides_a_whole_burst():
    free_at = 0

    def one_each_half_millisecond(_, time):
        nonlocal free_at
        free_at = max(free_at, time) + 0.5
        return free_at

    rig = Rig(servers=[OLDEST], mode="cookie")
    outcomes, windows = run_burst(rig, 300, one_each_half_millisecond)
    assert outcomes == {RCLIENT_OK: 300}
    assert rig.statistics.replays <= 3, "the server was swamped"
    assert rig.time <= 155, "the server was left idle"
    assert windows[-1] < 32


@pytest.mark.parametrize(
    ("servers", "reply_at"),
    [
        ([OLDEST], lambda _, time: time + 15),
        ([OLDEST], lambda _, time: time + 30),
        ([OLDEST, MIDDLE], lambda server_id, time: None if server_id == OLDEST else time + 1),
    ],
    ids=["distant", "beyond the first round", "dead oldest"],
)
def test_distance_and_a_dead_replica_do_not_shrink_the_window(servers, reply_at):
    rig = Rig(servers=servers, mode="cookie", initial_in_flight=16, max_in_flight=40)
    outcomes, windows = run_burst(rig, 150, reply_at)
    assert outcomes == {RCLIENT_OK: 150}
    assert (min(windows), max(windows)) == (16, 40)


@pytest.mark.parametrize("servers", [ALL[:1], ALL])
@pytest.mark.parametrize(
    ("resources", "capacity"), [(1, SMALL_REPLIES), (5, LARGE_REPLIES), (20, LARGE_REPLIES)]
)
def test_the_replies_that_are_due_fit_the_default_buffer(servers, resources, capacity):
    rig = Rig(servers=servers, mode="cookie", **WIDE)
    for _ in range(capacity // len(servers)):
        rig.submit([ORDERS] * resources)
    assert capacity / 2 <= len(rig.events()) * len(servers) <= capacity * 2 / 3


def test_a_larger_buffer_lets_more_out_and_even_a_tiny_one_lets_one():
    rig = Rig(**WIDE)
    rig.engine.set_receive_buffer(1)
    assert rig.deadline is None
    handles, [send] = rig.burst(30)
    rig.engine.set_receive_buffer(10**6)
    assert [each.handle for each in (send, *rig.events())] == handles


def room_for(requests):
    """A rig with three servers, whose buffer has room for the replies to `requests` requests."""
    rig = Rig(**WIDE)
    rig.engine.set_receive_buffer(requests * 3 * 1536)
    return rig


def test_cancelled_requests_keep_their_room_until_their_replies_are_in():
    rig = room_for(2)
    _, (first, second) = rig.burst(4)
    for send in (first, second):
        rig.engine.cancel(send.handle)
    assert rig.events() == rig.reply(first, OLDEST, MIDDLE) == []
    assert len(rig.reply(second, OLDEST)) == 1


def test_room_kept_for_replies_that_never_come_is_freed_at_the_horizon():
    rig = room_for(1)
    handles, [send] = rig.burst(2)
    rig.engine.cancel(send.handle)
    assert [(time, event.handle) for time, event in rig.run_until(70)] == [(60, handles[1])]


def test_the_replies_to_a_delivery_need_room_too():
    rig = room_for(1)
    _, [send] = rig.burst(2)
    assert not admitted(rig.reply(send, OLDEST))
    assert not admitted(rig.reply(send, MIDDLE, NEWEST, MIDDLE))
    assert admitted(rig.reply(send, NEWEST))


def test_a_failed_send_frees_its_room():
    rig = room_for(2)
    _, sends = rig.burst(3)
    rig.send_failed(sends[0], sends[0].endpoints[0])
    rig.send_failed(sends[0], sends[0].endpoints[1])
    assert rig.events() == []
    rig.send_failed(sends[1], sends[1].endpoints[0])
    assert len(admitted(rig.events())) == 1


def test_the_engine_says_whether_replies_are_still_due():
    rig = Rig()
    send = rig.start()
    replies = [rig.reply_data(send, server_id) for server_id in ALL]
    for_another_request = replies[0][:12] + bytes(16) + replies[0][28:]
    arrivals = [replies[1], b"junk", for_another_request, replies[0]]
    assert [rig.receive_datagram(data) for data in arrivals] == [True] * 4
    assert [rig.receive_datagram(data) for data in (replies[2], replies[2], b"")] == [False] * 3


def test_a_duplicate_cannot_free_more_room_than_was_kept():
    rig = room_for(1)
    _, [send] = rig.burst(3)
    assert len(admitted(rig.reply(send, *[NEWEST] * 9, MIDDLE))) == 1


def silence(rig, *alive):
    """Let one request go by that only `alive` answer."""
    send = rig.start()
    rig.reply(send, *alive)
    rig.run_until(rig.time + 100)
    return send


def test_no_room_is_kept_for_dead_servers():
    rig = room_for(2)
    silence(rig, NEWEST)
    _, sends = rig.burst(9)
    assert len(sends) == 6
    rig.send_failed(sends[0], sends[0].endpoints[0])
    assert rig.events() == []
    rig.feed(sends[0], NEWEST)
    assert len(admitted(rig.events())) == 1


def test_a_dead_servers_delivery_leaves_no_reply_due():
    rig = Rig()
    silence(rig, OLDEST, MIDDLE)
    send = rig.start()
    rig.reply(send, OLDEST)
    assert rig.receive_datagram(rig.reply_data(send, MIDDLE))
    assert not rig.receive_datagram(rig.reply_data(send, MIDDLE))
    rig.assert_idle()
    assert len(rig.reply(rig.start(), OLDEST, MIDDLE)) == 2
    rig.assert_idle()


@pytest.mark.parametrize("in_time", [True, False])
def test_any_sign_of_life_wins_a_server_its_room_back(in_time):
    rig = room_for(2)
    old = silence(rig, NEWEST)
    rig.reply(*((rig.start(), *ALL[::-1]) if in_time else (old, OLDEST, MIDDLE)))
    assert len(rig.burst(9)[1]) == 2


def test_a_server_that_only_ever_replies_after_the_decision_is_not_dead():
    rig = room_for(2)
    send = rig.start()
    rig.reply(send, OLDEST)
    rig.reply(send, MIDDLE, NEWEST)
    rig.run_until(100)
    assert len(rig.burst(9)[1]) == 2
