"""Bursts: requests beyond the window wait in a queue that is bounded in length and time."""

import pytest

from ratelimitly_core import RCLIENT_ERR_NOMEM, RCLIENT_ERR_TIMEOUT, Complete
from ratelimitly_core import default_request_policy as policy_with_unit
from tests.core.engine.rig import OLDEST, Rig, admitted, endpoints, only, statuses

PATIENT = policy_with_unit(600)


def narrow(policy=None, **options):
    return Rig(policy, servers=[OLDEST], max_in_flight=1, **options)


def test_requests_leave_in_order_and_each_gets_a_whole_horizon():
    rig = narrow()
    handles, [send] = rig.burst(4)
    assert (rig.statistics.in_flight, rig.statistics.queued) == (1, 3)
    rig.engine.cancel(handles[2])
    for time, handle in ((15, handles[1]), (30, handles[3])):
        [send] = admitted(rig.at(time).reply(send, OLDEST))
        assert (send.handle, send.not_after_ms) == (handle, rig.now_ms + 60)


def test_a_cancelled_request_makes_room_at_once():
    rig = narrow()
    handles, _ = rig.burst(2)
    rig.engine.cancel(handles[0])
    assert [send.handle for send in rig.events()] == handles[1:]


@pytest.mark.parametrize("max_queued", [0, 2])
def test_the_newest_requests_beyond_the_queue_are_shed(max_queued):
    rig = narrow(max_queued=max_queued)
    handles = [rig.ask() for _ in range(5)]
    shed = handles[1 + max_queued :]
    assert sorted(only(Complete, rig.events()), key=lambda done: done.handle) == [
        Complete(handle, RCLIENT_ERR_NOMEM, None, False) for handle in shed
    ]
    assert (rig.statistics.shed, rig.statistics.queued) == (len(shed), max_queued)


def test_the_queue_is_bounded_when_it_is_the_buffer_that_is_full():
    rig = Rig(max_queued=2)
    rig.engine.set_receive_buffer(1)
    rig.burst(5)
    assert (rig.statistics.in_flight, rig.statistics.queued, rig.statistics.shed) == (1, 2, 2)


def test_a_timeout_covers_the_queue():
    rig = narrow(dns_wait_ms=10, max_queue_ms=10)
    rig.start()
    handle = rig.ask(timeout_ms=5)
    assert rig.run_until(15) == [(5, Complete(handle, RCLIENT_ERR_TIMEOUT, None, False))]


def test_the_queue_is_bounded_during_a_lookup_but_keeps_what_the_window_will_take():
    rig = Rig(servers=(), initial_in_flight=3, max_queued=2)
    handles = [rig.ask() for _ in range(7)]
    assert statuses(rig.events()) == dict.fromkeys(handles[5:], RCLIENT_ERR_NOMEM)
    rig.set_endpoints(endpoints(OLDEST))
    assert [send.handle for send in rig.events()] == handles[:3]


def test_a_request_is_shed_when_it_has_waited_too_long():
    rig = narrow(PATIENT, max_queue_ms=100)
    rig.at(1000).start()
    first, second = rig.ask(), rig.at(1010).ask()
    rig.at(1050).set_endpoints(endpoints(OLDEST))
    assert rig.run_until(1500) == [
        (1100, Complete(first, RCLIENT_ERR_NOMEM, None, False)),
        (1110, Complete(second, RCLIENT_ERR_NOMEM, None, False)),
    ]


def test_the_default_wait_is_five_seconds():
    rig = narrow()
    handles, [send] = rig.burst(3)
    [send] = admitted(rig.at(4999.9).reply(send, OLDEST))
    assert statuses(rig.at(5000).tick()) == {handles[2]: RCLIENT_ERR_NOMEM}


def test_the_lookup_does_not_count_as_time_in_the_queue():
    rig = Rig(PATIENT, servers=(), max_in_flight=1, max_queue_ms=100)
    handles, _ = rig.burst(2)
    rig.at(1000).set_endpoints(endpoints(OLDEST))
    assert [(time, event.handle) for time, event in rig.run_until(1500)] == [
        (1000, handles[0]),
        (1100, handles[1]),
    ]


@pytest.mark.parametrize(
    ("timeout_ms", "time", "status"),
    [(50, 50, RCLIENT_ERR_TIMEOUT), (None, 100, RCLIENT_ERR_NOMEM)],
)
def test_a_turn_that_comes_too_late_is_not_used_even_before_the_tick(timeout_ms, time, status):
    rig = narrow(PATIENT, max_queue_ms=100)
    send = rig.start()
    overdue, in_time = rig.ask(timeout_ms=timeout_ms), rig.at(1).ask()
    _, ended, sent = rig.at(time).reply(send, OLDEST)
    assert (ended, sent.handle) == (Complete(overdue, status, None, False), in_time)


def test_an_outage_costs_a_whole_burst_one_horizon():
    rig = Rig()
    rig.reply(rig.start(), OLDEST)
    handles, sends = rig.burst(100)
    ended = [(time, event) for time, event in rig.run_until(1000) if isinstance(event, Complete)]
    assert {(time, done.status) for time, done in ended} == {(60, RCLIENT_ERR_TIMEOUT)}
    assert sorted((done.handle, done.may_have_charged) for _, done in ended) == [
        (handle, handle <= sends[-1].handle) for handle in handles
    ]
    rig.assert_idle()


def test_one_lost_request_among_answered_ones_is_no_outage():
    rig = Rig(servers=[OLDEST], max_in_flight=2)
    handles, (lost, answered) = rig.burst(5)
    rig.at(1).reply(answered, OLDEST)
    events = rig.at(60).tick()
    assert statuses(events) == {lost.handle: RCLIENT_ERR_TIMEOUT}
    assert [send.handle for send in admitted(events)] == [handles[3]]


def test_a_callers_own_timeout_is_no_outage():
    rig = narrow()
    rig.start(timeout_ms=5)
    waiting = rig.ask()
    assert [send.handle for send in admitted(rig.at(5).tick())] == [waiting]


@pytest.mark.parametrize("earlier", [1, 2])
def test_a_request_made_in_the_same_pass_as_a_timeout_is_still_sent(earlier):
    rig = narrow()
    handles, _ = rig.burst(earlier)
    fresh = rig.at(60).ask()
    events = rig.tick()
    assert statuses(events) == dict.fromkeys(handles, RCLIENT_ERR_TIMEOUT)
    assert [send.handle for send in admitted(events)] == [fresh]
