"""Interrupts: telling them from errors, and going on after one."""

import signal
import sys
from itertools import count

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    ChangePort,
    CloseOldPort,
    Complete,
    Resolve,
    Send,
)
from tests.core.engine.rig import (
    ALL,
    DATABASE,
    MIDDLE,
    OLDEST,
    Rig,
    admitted,
    endpoints,
    only,
    statuses,
    targets,
)


def named(number, frame):
    raise TimeoutError


def from_a_handler(handler):
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("use", ["first send", "replay", "jitter"])
def test_an_interrupt_in_a_source_is_not_taken_for_its_failure(use):
    rig = Rig(servers=() if use == "jitter" else ALL)
    rig.ask()
    if use != "first send":
        rig.events()
    rig.random_bytes = lambda size: from_a_handler(named)
    with pytest.raises(TimeoutError):
        rig.resolve_failed() if use == "jitter" else rig.at(20).tick()


def test_calls_that_go_on_are_sent_again_under_their_ids_and_the_rest_are_cancelled():
    rig = Rig(initial_in_flight=2)
    (kept, dropped, queued, queued_dropped), [first, _] = rig.burst(4)
    rig.reply(first, MIDDLE)
    rig.at(5).recover({kept, queued})
    assert rig.statistics.cancelled == 2
    close, replay, fresh = rig.events()
    assert (close, replay.kind, targets(replay)) == (CloseOldPort(), "replay", ALL)
    assert (replay.data[12:28], replay.not_after_ms) == (first.data[12:28], first.not_after_ms)
    assert (fresh.handle, fresh.kind, rig.statistics.in_flight) == (queued, "request", 2)
    assert rig.deadline == 20
    assert statuses(rig.reply(first, *ALL) + rig.reply(fresh, *ALL)) == {kept: 0, queued: 0}
    assert not rig.engine.receive_datagram(b"", now_ms=rig.now_ms)
    rig.assert_idle()
    assert {dropped, queued_dropped}.isdisjoint(statuses(rig.tick()))


def test_timeouts_hold_through_a_recovery():
    rig = Rig(max_in_flight=1)
    sent = rig.start(timeout_ms=15).handle
    queued = rig.ask(timeout_ms=10)
    rig.recover({sent, queued})
    ends = [(time, e.handle) for time, e in rig.run_until(100) if isinstance(e, Complete)]
    assert ends == [(10, queued), (15, sent)]


def test_an_outcome_is_kept_if_it_was_not_taken_and_else_becomes_a_timeout():
    rig = Rig()
    (lost, ready, unwanted), sends = rig.burst(3)
    rig.reply(sends[0], OLDEST)
    rig.feed(sends[1], OLDEST)
    rig.feed(sends[2], OLDEST)
    rig.recover({lost, ready})
    events = rig.events()
    assert statuses(events) == {lost: RCLIENT_ERR_TIMEOUT, ready: RCLIENT_OK}
    assert all(each.may_have_charged for each in only(Complete, events))
    assert (only(Send, events), rig.statistics.cancelled, unwanted) == ([], 0, 3)
    rig.assert_idle()


def test_reports_the_lookup_and_closing_go_on():
    rig = Rig(servers=(), report_delay_ms=5)
    kept, dropped = rig.warm_up(), rig.warm_up()
    rig.report([DATABASE.sample(1)])
    closing, _ = rig.close(), rig.close()
    [resolve] = only(Resolve, rig.events())
    rig.recover({kept, closing})
    assert rig.events() == [CloseOldPort(), resolve]
    rig.set_endpoints(endpoints(*ALL))
    events = rig.events() + rig.events()
    assert statuses(events) == {kept: RCLIENT_OK, closing: RCLIENT_OK}, dropped
    assert [send.kind for send in only(Send, events)] == ["report"]


def test_a_report_that_was_sent_completes_once_or_not_at_all():
    rig = Rig()
    kept, _ = (rig.report([DATABASE.sample(1)]) for _ in range(2))
    rig.events()
    rig.recover({kept})
    assert statuses(rig.events()) == {kept: RCLIENT_OK}
    rig.assert_idle()


@pytest.mark.parametrize("bound", [False, True])
def test_a_port_change_that_was_cut_short_blocks_no_later_one(bound):
    rig = Rig(steering=True)
    assert ChangePort() in rig.reply(rig.start(), OLDEST, keep_port=0)
    if bound:
        rig.port_changed(True)
    rig.recover(())
    rig.events()
    assert ChangePort() in rig.at(1000).reply(rig.start(), OLDEST, keep_port=0)


@pytest.mark.skipif("mutmut" in sys.modules, reason="mutants add lines without end")
def test_an_exception_at_any_line_costs_no_call_its_decision():
    def cut_short(number, work):
        def trace(frame, event, argument):
            if "ratelimitly_core" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == number:
                raise KeyboardInterrupt
            return trace

        lines, previous = count(), sys.gettrace()
        sys.settrace(trace)
        try:
            work()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    def serve():
        """Answer every send, as servers that remember their ids would."""
        while rig.engine.has_events:
            taken.extend(rig.engine.events(now_ms=rig.now_ms))
            while sends := only(Send, taken):
                taken.remove(sends[0])
                ids.setdefault(sends[0].handle, set()).add(sends[0].data[12:28])
                rig.feed(sends[0], *reversed(ALL))

    for number in count():
        rig, taken, ids = Rig(initial_in_flight=2), [], {}
        handles = [rig.ask() for _ in range(3)]
        if not cut_short(number, serve):
            break
        taken[:] = only(Complete, taken)
        rig.recover(set(handles) - set(statuses(taken)))
        serve()
        assert statuses(taken) == dict.fromkeys(handles, RCLIENT_OK), number
        assert [len(ids[handle]) for handle in handles] == [1, 1, 1]
        assert len(admitted(rig.burst(2)[1])) == 2
    assert number > 500
