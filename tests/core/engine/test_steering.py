"""Following a server's advice to change the source port."""

import sys
from itertools import count

import pytest

from ratelimitly_core import ChangePort, CloseOldPort, steering_ports
from tests.core.engine.rig import MIDDLE, OLDEST, Rig, only


def steered():
    return Rig(servers=[OLDEST], steering=True)


def advise(rig, **reply):
    """Whether a request answered with the advice makes the engine ask for a new port."""
    return bool(only(ChangePort, rig.reply(rig.start(), OLDEST, **{"keep_port": 0} | reply)))


def test_advice_is_ignored_unless_the_driver_asks_for_steering():
    assert not advise(Rig())


@pytest.mark.parametrize("reply", [{"keep_port": 1}, {"secret": bytes(32)}, {"pdu": b""}])
def test_only_a_valid_reply_with_the_flag_at_0_is_advice(reply):
    assert not advise(steered(), **reply)


def test_advice_counts_from_a_server_that_does_not_decide():
    rig = Rig(steering=True)
    assert rig.reply(rig.start(), MIDDLE, keep_port=0) == [ChangePort()]


def test_a_port_that_no_request_needs_is_closed_at_once():
    rig = steered()
    assert advise(rig)
    rig.at(3).port_changed(True)
    assert rig.deadline == 3
    assert rig.events() == [CloseOldPort()]
    rig.port_changed(True)
    rig.assert_idle()


def test_the_old_port_closes_when_its_own_requests_have_ended():
    rig = steered()
    old = rig.start()
    assert advise(rig)
    last_old = rig.start()
    rig.port_changed(True)
    new, newer = rig.start(), rig.start()
    for send in (new, last_old):
        assert not only(CloseOldPort, rig.reply(send, OLDEST))
    assert only(CloseOldPort, rig.reply(old, OLDEST)) == [CloseOldPort()]
    assert not only(CloseOldPort, rig.reply(newer, OLDEST))


@pytest.mark.parametrize("cancelled", [False, True])
def test_the_old_port_closes_by_the_horizon_of_an_unanswered_request(cancelled):
    rig = steered()
    lost = rig.start()
    assert advise(rig)
    rig.port_changed(True)
    if cancelled:
        rig.engine.cancel(lost.handle)
    assert [time for time, event in rig.run_until(1000) if event == CloseOldPort()] == [60]


def test_the_reply_to_a_cancelled_request_frees_the_old_port():
    rig = steered()
    cancelled = rig.start()
    assert advise(rig)
    rig.port_changed(True)
    rig.engine.cancel(cancelled.handle)
    assert rig.reply(cancelled, OLDEST) == [CloseOldPort()]


def test_advice_is_ignored_while_binding_or_draining():
    rig = steered()
    old = rig.start()
    assert advise(rig)
    assert not advise(rig.at(2000))
    rig.port_changed(True)
    assert not advise(rig.at(4000))
    rig.reply(old, OLDEST)
    assert advise(rig)


@pytest.mark.parametrize("succeeded", [True, False])
def test_the_port_is_changed_or_tried_at_most_once_a_second(succeeded):
    rig = steered()
    for time in (0, 1000):
        assert advise(rig.at(time))
        rig.port_changed(succeeded)
        assert rig.events() == [CloseOldPort()] * succeeded
        assert not advise(rig.at(time + 999.9))
    assert rig.statistics.port_changes == 2 * succeeded


def test_after_a_failed_bind_the_old_port_stays_open():
    rig = steered()
    old = rig.start()
    assert advise(rig)
    rig.port_changed(False)
    assert not only(CloseOldPort, rig.reply(old, OLDEST))


def test_an_answer_that_nobody_asked_for_is_ignored():
    rig = steered()
    rig.port_changed(True)
    assert advise(rig)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (40_000, range(49152, 65536)),
        (49152, range(49153, 65536)),
        (65535, range(49152, 65535)),
        (50_000, [*range(50_001, 65536), *range(49152, 50_000)]),
    ],
)
def test_ports_ascend_through_the_dynamic_range_and_wrap(current, expected):
    assert list(steering_ports(current)) == list(expected)


def changes_when_overtaken_at(line_number):
    """Two engines get advice, the second at that line of the first one's steering, if any."""
    first = steered()
    second = Rig(servers=(), steering=True, shares_with=first.engine)
    lines, changes = count(), []

    def trace(frame, event, argument):
        is_steering = frame.f_globals["__name__"] == "ratelimitly_core.engine._steering"
        if is_steering and event == "line" and next(lines) == line_number:
            changes.append(advise(second))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        changes.append(advise(first))
    finally:
        sys.settrace(previous)
    return changes


def test_of_two_engines_that_get_advice_at_once_only_one_changes_its_port():
    for line_number in count():
        changes = changes_when_overtaken_at(line_number)
        assert sum(changes) == 1, line_number
        if len(changes) == 1:
            break
    assert line_number > 2
