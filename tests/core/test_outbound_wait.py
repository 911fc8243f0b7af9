"""What a request waits for before it leaves, with a scripted store and gate in virtual time."""

from math import inf

import pytest

from ratelimitly._client.runners import run
from ratelimitly_core import ClientClosed, Denied, Guard, HeldBack, Limit, TimedOut
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.outbound import (
    ConnectionQueue,
    Holds,
    NotSent,
    OutboundRequest,
    Recipient,
    SendRules,
    is_overload,
)

START = 1_000_000
API, QUICK = Limit("api", "5/10s"), Limit("quick", "5/100ms")
DATABASE = Guard("database", 50)
GRANT, DENIAL = (Ledger(1).take([API.cost(cost)], now_ms=0) for cost in (1, 6))
ME = Recipient("origin", b"me")


class Slot:
    def __init__(self, events):
        self._events = events

    def restart(self):
        self._events.append("timed")

    def _leave(self, outcome):
        self._events.append(outcome)


class Sender:
    """`answers` and `slots` say what each question and each wait for a slot comes to.

    An exception is raised, and a function is called first. `slots=None` means no gate.
    """

    def __init__(self, *answers, slots=None, choice="fail"):
        self.time = 0
        self.events, self.warnings = [], []
        self._answers, self._slots = list(answers), slots
        self.rules = SendRules(
            choice,
            Holds(),
            ConnectionQueue(),
            now_ms=lambda: START + self.time,
            sleep=self._sleep,
            enter_slot=None if slots is None else self._enter_slot,
            acquire=self._acquire,
            check=self._check,
            spend=lambda *limits: self.events.append(("spend", *limits)),
            warn=self.warnings.append,
        )

    def send(self, *items, timeout=None):
        self._items = items
        request = OutboundRequest(self.rules, ME, items, timeout)
        run(request.wait_to_send())
        return request

    def refusal(self, *items, timeout=None):
        with pytest.raises(NotSent) as raised:
            self.send(*items, timeout=timeout)
        assert str(raised.value.cause) in str(raised.value)
        return type(raised.value.cause), raised.value.is_timeout

    def hold(self, seconds):
        self.rules.holds.hold(ME, 429, START + self.time + seconds * 1000)

    def _acquire(self, items, timeout, choice, ask):
        assert items == self._items
        self.events.append(("line", timeout, choice))
        for _ in range(2):
            if decision := (yield from ask()):
                return decision
        raise Denied(decision)

    def _check(self, *items, timeout):
        assert items == self._items
        self.events.append(("check", timeout))
        return self._next(self._answers)

    def _enter_slot(self, timeout):
        self.events.append(("slot", timeout))
        if self._slots:
            self._next(self._slots)
        return Slot(self.events)

    def _sleep(self, seconds):
        assert len(self.events) < 50, "it never ends"
        self.events.append(("sleep", seconds))
        self.time += seconds * 1000

    def _next(self, script):
        outcome = script.pop(0)
        outcome = outcome(self) if callable(outcome) else outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def after(seconds, outcome):
    def take_time(sender):
        sender.time += seconds * 1000
        return outcome

    return take_time


LINE, CHECK, SLOT_IN_LINE, SLOT = (
    ("line", None, "fail"),
    ("check", None),
    ("slot", 0.1),
    ("slot", None),
)


def test_a_request_without_limits_or_a_gate_leaves_at_once():
    sender = Sender()
    request = sender.send()
    assert (sender.events, request.decision, request.slot) == ([], None, None)


def test_a_request_holds_a_slot_only_while_it_asks_and_after_its_grant():
    sender = Sender(DENIAL, GRANT, slots=[])
    request = sender.send(API, DATABASE)
    assert sender.events == [LINE, SLOT_IN_LINE, CHECK, "abandoned", SLOT_IN_LINE, CHECK, "timed"]
    assert request.decision is GRANT and request.slot


def test_every_wait_gets_what_is_left_of_the_timeout():
    sender = Sender(after(0.95, DENIAL), after(0.05, DENIAL), slots=[])
    sender.hold(2)
    assert sender.refusal(API, timeout=3) == (Denied, True)
    assert sender.events == [
        *[("sleep", 2), ("line", 1, "fail")],
        *[("slot", 0.1), ("check", 1), "abandoned"],
        *[("slot", 0.05), ("check", 0.05), "abandoned"],
    ]


def test_a_timeout_of_zero_allows_one_question():
    sender = Sender(GRANT)
    assert sender.send(API, timeout=0).decision is GRANT
    assert sender.events == [("line", 0, "fail"), CHECK]


def test_a_hold_that_outlasts_the_timeout_refuses_the_request_and_takes_no_token():
    sender = Sender()
    sender.hold(5)
    with pytest.raises(NotSent, match=r"Retry-After.* 3 s") as raised:
        sender.send(API, timeout=2)
    assert isinstance(raised.value.cause, HeldBack) and raised.value.is_timeout is True
    assert sender.events == [("sleep", 2)]


def test_a_busy_gate_is_waited_for_outside_the_line_and_a_denial_goes_back_into_it():
    sender = Sender(DENIAL, GRANT, slots=[HeldBack()])
    assert sender.send(API).decision is GRANT
    out_of_line = [SLOT, CHECK, "abandoned"]
    assert sender.events == [LINE, SLOT_IN_LINE, *out_of_line, LINE, SLOT_IN_LINE, CHECK, "timed"]


def test_a_gate_that_stays_busy_refuses_the_request():
    sender = Sender(slots=[HeldBack()])
    assert sender.refusal(timeout=2) == (HeldBack, True)
    assert sender.events == [("slot", 2)]


@pytest.mark.parametrize("times", [1, 2])
def test_a_slot_is_given_up_for_a_hold_that_began_meanwhile(times):
    sender = Sender(GRANT, slots=[lambda sender: sender.hold(1)] * times)
    assert sender.send(API).decision is GRANT
    held = ["abandoned", ("sleep", 1), SLOT]
    assert sender.events == [LINE, SLOT_IN_LINE, *held * times, CHECK, "timed"]


def test_a_hold_that_began_in_the_line_is_waited_for_outside_it():
    sender = Sender(lambda sender: sender.hold(1) or DENIAL, GRANT)
    assert sender.send(API).decision is GRANT
    assert sender.events == [LINE, CHECK, ("sleep", 1), CHECK]


@pytest.mark.parametrize("slots", [[], [HeldBack()]], ids=["in line", "out of line"])
class TestNoDecision:
    def test_send_goes_with_a_slot_and_a_warning(self, slots):
        sender = Sender(TimedOut(), slots=[*slots], choice="send")
        request = sender.send(API)
        assert request.decision is None and request.slot and sender.events[0] == LINE
        assert request not in sender.rules.connections
        assert [str(TimedOut()) in each for each in sender.warnings] == [True]

    @pytest.mark.parametrize(
        ("choice", "error"), [("fail", TimedOut), ("send", ClientClosed), ("wait", ClientClosed)]
    )
    def test_a_failure_frees_the_slot(self, slots, choice, error):
        sender = Sender(error(), slots=[*slots], choice=choice)
        assert sender.refusal(API) == (error, False)
        assert sender.events[-1] == "abandoned"

    def test_a_question_that_the_timeout_cut_short_is_no_reason_to_send(self, slots):
        sender = Sender(after(2, TimedOut()), slots=[*slots], choice="send")
        assert sender.refusal(API, timeout=1) == (TimedOut, True)
        assert not sender.warnings


def test_an_outage_is_waited_out_in_the_line_for_as_long_as_the_line_will():
    sender = Sender(TimedOut(), TimedOut(), slots=[HeldBack()], choice="wait")
    assert sender.refusal(API, timeout=1) == (TimedOut, True)
    assert sender.events.count(("line", 1, "wait")) == 2 and not sender.warnings


@pytest.mark.parametrize(
    ("waited_ms", "late"), [(50, []), (51, [QUICK]), (1000, [QUICK]), (1001, [API, QUICK])]
)
def test_a_request_that_waited_long_for_a_connection_is_counted_again(waited_ms, late):
    sender = Sender(GRANT)
    request = sender.send(API, QUICK, DATABASE)
    sender.time += waited_ms
    run(request.connected())
    run(request.sent())
    assert sender.events[2:] == ([("spend", *late)] if late else [])


@pytest.mark.parametrize(("item", "charges"), [(API, [("spend", API)]), (DATABASE, [])])
def test_a_request_that_a_transport_sends_again_is_charged_again(item, charges):
    sender = Sender(GRANT)
    request = sender.send(item)
    run(request.sent())
    run(request.sent())
    assert sender.events[2:] == charges


def test_no_grant_is_taken_while_an_earlier_request_is_late_for_a_connection():
    sender = Sender(*[GRANT] * 5)
    run(sender.send(API).sent())
    late = sender.send(API, QUICK)
    sender.time += 50
    run(sender.send(API).sent())
    sender.time += 1
    assert sender.send(DATABASE).decision, "a guard takes no token, so it has none to be late for"
    sender.events.clear()
    with pytest.raises(NotSent, match="connection"):
        sender.send(API, timeout=0.5)
    assert sender.events == [("sleep", 0.25)] * 2
    run(late.connected())
    assert sender.send(API).decision


@pytest.mark.parametrize(
    ("has_retry_after", "statuses"), [(False, [429, 503, 529]), (True, [403, 429, 503, 529])]
)
def test_these_statuses_are_overloads(has_retry_after, statuses):
    found = [each for each in range(400, 531) if is_overload(each, has_retry_after=has_retry_after)]
    assert found == statuses


@pytest.mark.parametrize(("status", "others_wait"), [(429, 0), (503, 2)])
def test_a_hold_is_never_shortened_and_an_overloaded_server_holds_everyone(status, others_wait):
    holds = Holds()
    holds.hold(ME, status, 3000)
    holds.hold(ME, status, 2000)
    recipients = ME, Recipient("origin", b"you"), Recipient("elsewhere", b"me")
    assert [holds.seconds_left(each, 1000) for each in recipients] == [2, others_wait, 0]
    assert holds.seconds_left(ME, 4000) == 0


def test_beyond_4096_holds_the_one_that_ends_first_is_dropped():
    holds, recipients = Holds(), [Recipient(number, b"") for number in range(4097)]
    for each in recipients[:-1]:
        holds.hold(each, 503, 1000 if each.origin == 7 else inf)
    holds.hold(recipients[0], 503, inf)
    assert holds.seconds_left(recipients[7], 0) == 1
    holds.hold(recipients[-1], 503, inf)
    assert [holds.seconds_left(recipients[each], 0) for each in (0, 7, -1)] == [inf, 0, inf]


def test_a_request_that_is_answered_leaves_the_queue_for_connections():
    queue = ConnectionQueue()
    queue.join("request", late_at_ms=0)
    queue.answered("request")
    assert "request" not in queue
    queue.leave("request")  # as the end of its exchange does too
