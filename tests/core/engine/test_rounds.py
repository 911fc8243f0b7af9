"""One request from its first send to its end: replays, the choice of a reply, and delivery."""

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    Complete,
    ExponentialSchedule,
    FixedSchedule,
    RateLimitResult,
    RequestPolicy,
    Send,
    default_request_policy,
)
from tests.core.engine.rig import (
    ALL,
    MIDDLE,
    NEWEST,
    OLDEST,
    ORDERS,
    ORIGIN_MS,
    UNIX_MS,
    Rig,
    endpoint,
    endpoints,
    only,
    targets,
)
from tests.core.reference import MODES, number_at

THREE_REPLAYS = RequestPolicy(10, 3, FixedSchedule(1))
NO_DELIVERY = RequestPolicy(20, 1, FixedSchedule(1), completion_delivery=False)


def brief(event):
    if isinstance(event, Send):
        return event.kind, targets(event)
    return ("decided", event.result.server_id) if event.result else event.status


def briefly(events):
    return [brief(event) for event in events]


def timeline(rig, until=10_000):
    return [(time, brief(event)) for time, event in rig.run_until(until)]


@pytest.mark.parametrize(
    ("policy", "replays_at", "horizon"),
    [
        (None, [20], 60),
        (RequestPolicy(7, 0, FixedSchedule(2), 0), [], 14),
        (RequestPolicy(7, 0, FixedSchedule(1), 2), [], 21),
        (RequestPolicy(10, 1, FixedSchedule(1), 0), [10], 20),
        (RequestPolicy(10, 3, ExponentialSchedule(1, 2, 6), 2), [10, 30, 70], 150),
    ],
)
def test_silence_draws_each_replay_and_then_a_timeout(policy, replays_at, horizon):
    rig = Rig(policy)
    send = rig.start()
    assert targets(send) == ALL
    assert (number_at(rig.opened(send).pdu, 4, 4), send.not_after_ms) == (
        horizon,
        ORIGIN_MS + horizon,
    )
    assert timeline(rig, horizon - 0.01) == [(time, ("replay", ALL)) for time in replays_at]
    assert rig.at(horizon).tick() == [Complete(send.handle, RCLIENT_ERR_TIMEOUT, None, True)]
    rig.assert_idle()


@pytest.mark.parametrize("mode", MODES)
def test_copies_share_the_id_and_pdu_but_not_the_timestamp_or_nonce(mode):
    rig = Rig(mode=mode)
    first = rig.start()
    [replay] = rig.at(20).tick()
    [delivery] = only(Send, rig.at(25).reply(first, OLDEST))
    sends = first, replay, delivery
    copies = [rig.opened(send) for send in sends]
    assert {(send.handle, send.not_after_ms) for send in sends} == {(first.handle, ORIGIN_MS + 60)}
    assert (
        len({(each.sender_id, each.request_id, each.pdu, each.keep_port) for each in copies}) == 1
    )
    assert [each.unix_ms - UNIX_MS for each in copies] == [0, 20, 25]
    assert len({each.nonce for each in copies}) == (3 if mode == "aes" else 1)


def test_the_horizon_starts_when_the_first_send_is_taken():
    rig = Rig()
    rig.ask()
    assert rig.deadline == 0
    [send] = rig.at(500).events()
    assert (send.not_after_ms, rig.deadline) == (ORIGIN_MS + 560, 520)


def test_the_wall_clock_moves_no_deadline():
    steps = iter([UNIX_MS, 0])
    rig = Rig(unix_ms=lambda: next(steps))
    rig.start()
    assert timeline(rig) == [(20, ("replay", ALL)), (60, RCLIENT_ERR_TIMEOUT)]


def test_early_and_repeated_ticks_do_nothing():
    rig = Rig()
    rig.start()
    assert rig.tick() == rig.at(19.999).tick() == []
    assert briefly(rig.at(20).tick()) == [("replay", ALL)]
    assert (rig.tick(), rig.deadline) == ([], 40)


def test_fractions_of_a_millisecond_skip_and_repeat_no_round():
    for start in (0.1, 0.7, 1 / 3):
        rig = Rig(THREE_REPLAYS).at(start)
        rig.start()
        assert [what for _, what in timeline(rig)] == [("replay", ALL)] * 3 + [RCLIENT_ERR_TIMEOUT]


@pytest.mark.parametrize("deficit", [0, 1])
def test_the_oldest_server_decides_at_once_and_the_rest_get_a_delivery(deficit):
    rig = Rig(servers=(NEWEST, OLDEST, MIDDLE))
    send = rig.start()
    assert rig.reply(send, NEWEST, deficit=1 - deficit) == []
    done, delivery = rig.reply(send, OLDEST, deficit=deficit)
    assert done == Complete(send.handle, RCLIENT_OK, done.result, True)
    assert (done.result.server_id, done.result.success) == (OLDEST, not deficit)
    assert brief(delivery) == ("delivery", (MIDDLE,))
    assert timeline(rig) == []
    rig.assert_idle()


@pytest.mark.parametrize("order", [(MIDDLE, NEWEST), (NEWEST, MIDDLE)])
def test_without_the_oldest_the_lowest_id_decides_when_the_round_ends(order):
    rig = Rig()
    send = rig.start()
    assert rig.at(1).reply(send, *order) == []
    assert timeline(rig) == [(20, ("decided", MIDDLE)), (20, ("delivery", (OLDEST,)))]


@pytest.mark.parametrize("time", [20, 39, 40, 59])
def test_after_the_first_round_any_server_decides(time):
    rig = Rig()
    send = rig.start()
    rig.run_until(time)
    events = rig.reply(send, NEWEST, OLDEST)
    assert briefly(events) == [("decided", NEWEST), ("delivery", (MIDDLE,))]


def test_a_delivery_waits_for_the_replies_that_are_in_the_socket():
    rig = Rig()
    assert briefly(rig.reply(rig.start(), *ALL)) == [("decided", OLDEST)]
    rig.assert_idle()


def test_only_a_valid_reply_spares_a_server_its_delivery():
    rig = Rig()
    send = rig.start()
    rig.feed(send, OLDEST, NEWEST)
    assert briefly(rig.reply(send, MIDDLE, secret=bytes(32)))[1] == ("delivery", (MIDDLE,))


def test_delivery_can_be_turned_off():
    rig = Rig(NO_DELIVERY)
    send = rig.start()
    assert briefly(rig.reply(send, OLDEST)) == [("decided", OLDEST)]
    assert rig.reply(send, MIDDLE, NEWEST) == []
    rig.assert_idle()


def test_a_server_with_two_addresses_is_one_server():
    rig = Rig(servers=())
    rig.set_endpoints(
        [*endpoints(OLDEST, MIDDLE), endpoint(OLDEST, "::1"), endpoint(MIDDLE, "::1")]
    )
    send = rig.start()
    assert targets(send) == (OLDEST, OLDEST, MIDDLE, MIDDLE)
    assert briefly(rig.reply(send, OLDEST, OLDEST))[1] == ("delivery", (MIDDLE, MIDDLE))


def test_a_servers_first_answer_stands():
    rig = Rig()
    send = rig.start()
    rig.feed(send, MIDDLE, deficit=1)
    rig.feed(send, MIDDLE, MIDDLE)
    assert not rig.at(20).tick()[0].result.success
    assert rig.dropped == {"duplicate": 2}


@pytest.mark.parametrize("server_id", [OLDEST, NEWEST])
@pytest.mark.parametrize("time", [60, 5000])
def test_a_stalled_process_gets_the_reply_that_waited_but_sends_no_more(server_id, time):
    rig = Rig()
    send = rig.start()
    rig.at(time).feed(send, server_id)
    assert briefly(rig.tick()) == [("decided", server_id)]
    rig.assert_idle()


def test_only_a_tick_ends_the_first_round():
    rig = Rig()
    send = rig.start()
    assert rig.at(30).reply(send, NEWEST) == []
    assert brief(rig.reply(send, OLDEST)[0]) == ("decided", OLDEST)


@pytest.mark.parametrize(
    ("time", "expected", "deadline"),
    [(35, [("replay", ALL)], 40), (40, [], 50), (50, [RCLIENT_ERR_TIMEOUT], None)],
)
def test_a_late_tick_sends_one_replay_at_most(time, expected, deadline):
    rig = Rig(THREE_REPLAYS)
    rig.start()
    assert (briefly(rig.at(time).tick()), rig.deadline) == (expected, deadline)


def test_a_replay_that_is_taken_at_the_horizon_is_not_sent():
    rig = Rig()
    rig.start()
    rig.engine.tick(now_ms=rig.at(20).now_ms)
    assert rig.at(60).events() == []
    assert rig.statistics.replays == 0


def test_a_reply_between_the_tick_and_the_events_turns_the_replay_into_a_delivery():
    rig = Rig()
    send = rig.start()
    rig.engine.tick(now_ms=rig.at(20).now_ms)
    assert briefly(rig.reply(send, MIDDLE)) == [("decided", MIDDLE), ("delivery", (OLDEST, NEWEST))]


def test_late_replies_to_one_request_leave_the_next_alone():
    rig = Rig(servers=[OLDEST])
    first = rig.start()
    rig.reply(first, OLDEST)
    rig.at(5).start()
    assert rig.at(24).reply(first, OLDEST, OLDEST) == []
    assert timeline(rig) == [(25, ("replay", (OLDEST,))), (65, RCLIENT_ERR_TIMEOUT)]


def test_requests_in_flight_together_keep_their_own_times_and_answers():
    rig = Rig(servers=[OLDEST])
    first, second, third = rig.start(), rig.at(3).start(), rig.at(7).start()
    assert rig.deadline == 20
    [done] = rig.reply(first, OLDEST, deficit=1)
    assert (done.handle, done.result.success, rig.deadline) == (first.handle, False, 23)
    handles = [(time, event.handle) for time, event in rig.run_until(100)]
    assert handles == [
        (23, second.handle),
        (27, third.handle),
        (63, second.handle),
        (67, third.handle),
    ]


def test_a_new_policy_is_for_new_requests_only():
    rig = Rig()
    assert rig.engine.policy == default_request_policy()
    rig.start()
    rig.engine.policy = quick = RequestPolicy(5, 0, FixedSchedule(1), 0)
    assert rig.engine.policy is quick
    rig.start()
    assert timeline(rig) == [(5, -2), (20, ("replay", ALL)), (60, -2)]


def test_an_empty_request_is_granted_without_a_lookup_or_a_send():
    rig = Rig(servers=())
    handles = rig.submit(), rig.submit([], iter([]), "label")
    local = RateLimitResult(True, 0, False, (), ())
    assert rig.events() == [Complete(handle, RCLIENT_OK, local, False) for handle in handles]
    assert rig.statistics.granted == 2
    rig.assert_idle()


@pytest.mark.parametrize("server_id", [NEWEST, 0, 2**64 - 1])
def test_with_an_unnamed_endpoint_the_first_reply_of_any_server_decides(server_id):
    rig = Rig(servers=())
    rig.set_endpoints([endpoint(None), *endpoints(OLDEST, NEWEST)])
    send = rig.start()
    assert targets(send) == (OLDEST, NEWEST, None)
    assert brief(rig.reply(send, server_id)[0]) == ("decided", server_id)
    rig.feed(send, 77)
    assert rig.dropped == {"late": 1}


@pytest.mark.parametrize(("replies", "deliveries"), [((7,), 1), ((7, 8), 0)])
def test_unnamed_endpoints_get_a_delivery_until_each_could_have_replied(replies, deliveries):
    rig = Rig(servers=())
    rig.set_endpoints([endpoint(None, port=1), endpoint(None, port=2)])
    assert len(only(Send, rig.reply(rig.start(), *replies))) == deliveries


def test_one_endpoint_that_cannot_be_sent_to_leaves_the_others_to_decide():
    rig = Rig()
    send = rig.start()
    for unreachable in send.endpoints[:2]:
        rig.send_failed(send, unreachable)
    rig.feed(send, NEWEST)
    assert timeline(rig)[0] == (20, ("decided", NEWEST))
    assert rig.statistics.send_failures == 2


def test_a_first_send_that_leaves_for_nobody_is_an_io_error():
    rig = Rig()
    send = rig.start()
    for unreachable in send.endpoints:
        rig.send_failed(send, unreachable)
    assert rig.events() == [Complete(send.handle, RCLIENT_ERR_IO, None, False)]
    rig.assert_idle()
    rig.send_failed(send, send.endpoints[0])
    rig.assert_idle()


def test_a_failed_replay_is_only_loss():
    rig = Rig(servers=[OLDEST])
    first = rig.start()
    [replay] = rig.at(20).tick()
    for send in (replay, first):
        rig.send_failed(send, send.endpoints[0])
    assert timeline(rig) == [(60, RCLIENT_ERR_TIMEOUT)]


def test_a_failed_delivery_changes_nothing():
    rig = Rig(servers=[OLDEST, MIDDLE])
    _, delivery = rig.reply(rig.start(), OLDEST)
    rig.send_failed(delivery, delivery.endpoints[0])
    assert timeline(rig) == []


def no_entropy(size):
    raise OSError(38, "no entropy")


@pytest.mark.parametrize("source", [no_entropy, lambda size: bytes(size - 1)])
def test_without_randomness_nothing_is_sent_and_the_engine_carries_on(source):
    rig = Rig()
    send = rig.start()
    working, rig.random_bytes = rig.random_bytes, source
    handles = rig.ask(), rig.ask()
    assert rig.events() == [Complete(handle, RCLIENT_ERR_AUTH, None, False) for handle in handles]
    assert rig.at(20).tick() == []
    assert briefly(rig.reply(send, OLDEST)) == [("decided", OLDEST)]
    statistics = rig.statistics
    assert (statistics.failed, statistics.send_failures, statistics.replays) == (2, 2, 0)
    rig.random_bytes = working
    rig.start([ORDERS])


def test_a_random_source_that_repeats_cannot_merge_two_requests():
    rig = Rig(random_bytes=bytes)
    rig.start()
    handle = rig.ask()
    assert rig.events() == [Complete(handle, RCLIENT_ERR_AUTH, None, False)]
