"""Latency reports: sent once to every server, alone or in batches."""

from math import inf

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_AUTH,
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_OK,
    Complete,
    Send,
)
from tests.core.engine.rig import ALL, DATABASE, OLDEST, Rig, endpoints, only, statuses, targets
from tests.core.reference import report_pdu

SAMPLES = [DATABASE.sample(latency_ms) for latency_ms in range(80)]


def sent(rig, timeline):
    return [(time, rig.opened(event).pdu) for time, event in timeline if isinstance(event, Send)]


@pytest.mark.parametrize(
    ("failures", "status"), [(0, RCLIENT_OK), (2, RCLIENT_OK), (3, RCLIENT_ERR_IO)]
)
def test_a_report_is_sent_once_and_succeeds_if_it_left_for_anybody(failures, status):
    rig = Rig()
    handle = rig.report(SAMPLES[:2])
    [send] = rig.events()
    assert (send.kind, send.handle, send.not_after_ms, targets(send)) == (
        "report",
        handle,
        inf,
        ALL,
    )
    for unreachable in send.endpoints[:failures]:
        rig.send_failed(send, unreachable)
    assert rig.events() == [Complete(handle, status, None, False)]
    rig.assert_idle()


@pytest.mark.parametrize("nothing", [None, []])
def test_an_empty_report_is_a_mistake_and_starts_no_lookup(nothing):
    rig = Rig(servers=())
    handle = rig.report(nothing)
    assert rig.events() == [Complete(handle, RCLIENT_ERR_CONFIG, None)]


def test_a_reply_to_a_report_is_dropped():
    rig = Rig()
    rig.report(SAMPLES[:1])
    rig.feed(rig.events()[0], OLDEST)
    assert rig.dropped == {"unknown_request": 1}


def test_reports_wait_for_the_lookup_but_not_without_bound():
    rig = Rig(servers=(), max_queued=2)
    handles = [rig.report(SAMPLES[:1]) for _ in range(5)]
    assert statuses(rig.events()) == dict.fromkeys(handles[3:], RCLIENT_ERR_NOMEM)
    rig.set_endpoints(endpoints(*ALL))
    assert [send.handle for send in rig.events()] == handles[:3]


def test_with_servers_known_reports_pass_a_full_window_and_queue():
    rig = Rig(max_in_flight=1, max_queued=0)
    rig.start()
    rig.warm_up()
    handles = [rig.report(SAMPLES[:1]) for _ in range(3)]
    assert [send.handle for send in only(Send, rig.at(5000).events())] == handles


def test_a_report_taken_late_is_still_sent():
    rig = Rig()
    rig.report(SAMPLES[:1])
    assert [send.kind for send in rig.at(5000).tick()] == ["report"]


def test_a_report_cancelled_after_its_send_does_not_complete():
    rig = Rig()
    handle = rig.report(SAMPLES[:1])
    rig.events()
    rig.engine.cancel(handle)
    rig.assert_idle()


def test_without_randomness_no_report_is_sent():
    rig = Rig(random_bytes=lambda size: b"")
    handles = rig.report(SAMPLES[:1]), rig.report(SAMPLES[:1])
    assert rig.events() == [Complete(handle, RCLIENT_ERR_AUTH, None) for handle in handles]


def test_a_batch_leaves_the_delay_after_its_first_sample():
    rig = Rig(report_delay_ms=100)
    for start in (0, 200):
        for time, sample in ((start, SAMPLES[0]), (start + 99, SAMPLES[1])):
            handle = rig.at(time).report([sample])
            assert rig.tick() == [Complete(handle, RCLIENT_OK, None)]
        [(time, send)] = rig.run_until(start + 199)
        assert (time, rig.opened(send).pdu) == (start + 100, report_pdu(SAMPLES[:2]))
        rig.assert_idle()
    assert rig.statistics.reports_sent == 2


def test_full_batches_leave_at_once_and_lose_no_sample():
    rig = Rig(report_delay_ms=100)
    handles = [rig.report(SAMPLES[at : at + 20]) for at in range(0, 80, 20)]
    timeline = rig.run_until(1000)
    assert sent(rig, timeline) == [
        (0, report_pdu(SAMPLES[:34])),
        (0, report_pdu(SAMPLES[34:68])),
        (100, report_pdu(SAMPLES[68:])),
    ]
    assert list(statuses([event for _, event in timeline])) == handles


def test_a_batch_that_finds_no_server_is_counted_as_failed():
    rig = Rig(servers=(), report_delay_ms=100)
    rig.report(SAMPLES[:1])
    rig.events()
    assert rig.run_until(2099) == []
    assert rig.statistics.reports_failed == 0
    assert rig.run_until(2100) == []
    assert rig.statistics.reports_failed == 1
    rig.assert_idle()
