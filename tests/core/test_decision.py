"""`Decision`, and the errors that stand for a denial or for no decision."""

import pickle

import pytest

import ratelimitly_core as core
from ratelimitly_core import (
    Complete,
    Decision,
    Denied,
    Guard,
    GuardOutcome,
    GuardResult,
    Limit,
    LimitOutcome,
    NoDecision,
    RateLimitResult,
    ResourceResult,
)

API = Limit("api", "10/second")
DAILY = Limit("daily", "24/day")
DATABASE = Guard("database", 50, ttl_ms=3000)


def decide(limits=(), guards=(), *, asked=None):
    """From (limit, deficit, used) and (guard, latency) entries, in the reply's order."""
    resources = tuple(ResourceResult(limit.bucket_id, *numbers) for limit, *numbers in limits)
    verdicts = tuple(
        GuardResult(guard.latency_tracker_id, guard.threshold_ms, ms, ms < guard.threshold_ms)
        for guard, ms in guards
    )
    granted = all(each.passed for each in verdicts) and not any(entry[1] for entry in limits)
    asked = asked or ([entry[0] for entry in limits], [entry[0] for entry in guards])
    return Decision(RateLimitResult(granted, 7, True, verdicts, resources), *asked)


def test_a_grant():
    decision = decide([(API, 0, 4)], [(DATABASE, 49)])
    assert decision and decision.granted
    assert (decision.server_id, decision.denied_by, decision.retry_after) == (7, (), None)
    assert decision.limits == (LimitOutcome(API, 0, 4),)
    assert decision.limits[0].remaining == 6
    assert decision.guards == (GuardOutcome(DATABASE, 49, True),)
    assert repr(decision) == "<Decision granted>"


def test_a_denial_is_falsy_and_names_only_what_failed():
    decision = decide([(DAILY, 0, 1), (API, 1, 12)], [(DATABASE, 50)])
    assert not decision and not decision.granted
    assert decision.denied_by == (API, DATABASE)
    assert decision.limits[1].remaining == 0
    assert repr(decision) == f"<Decision denied by {API!r}, {DATABASE!r}>"


def test_the_official_result_is_truthy_even_for_a_denial():
    assert RateLimitResult(False, 1, True, (), ())


def test_entries_are_matched_by_id_and_extra_ones_are_ignored():
    entries = [(Limit("extra", "1/s"), 0, 1), (DAILY, 0, 2), (API, 0, 3)]
    decision = decide(entries, [(DATABASE, 1)], asked=([API, DAILY], []))
    assert [(each.limit, each.used) for each in decision.limits] == [(API, 3), (DAILY, 2)]
    assert decision.guards == ()


def test_a_denial_may_leave_entries_out():
    decision = decide([(Limit("extra", "1/s"), 1, 1)], asked=([API], [DATABASE]))
    assert (decision.limits, decision.guards, decision.denied_by) == ((), (), ())
    assert repr(decision) == "<Decision denied by the server>"
    assert str(Denied(decision)) == "denied by the server"


def test_one_bucket_asked_twice_gets_its_entries_in_order():
    decision = decide([(API.cost(2), 0, 7), (API.cost(3), 2, 7)])
    assert decision.denied_by == (API.cost(3),)


def test_two_thresholds_on_one_tracker_are_told_apart():
    lenient = Guard("database", 500, ttl_ms=3000)
    assert decide(guards=[(DATABASE, 60), (lenient, 60)]).denied_by == (DATABASE,)


@pytest.mark.parametrize(
    ("limits", "guards", "seconds"),
    [
        ([(API, 1, 10)], [], 1),
        ([(API.cost(10), 5, 5)], [], 1),
        ([(API, 30, 39)], [], 1),
        ([(API, 1, 10), (DAILY, 1, 24)], [], 86_400),
        ([(API, 1, 10)], [(DATABASE, 50)], 3),
        ([(API.cost(11), 1, 0)], [(DATABASE, 50)], None),
        ([(API.cost(6), 0, 0), (API.cost(6), 2, 0)], [], None),
        ([(Limit("shut", "0/s"), 1, 0)], [], None),
        ([(Limit("shut", "0/s").cost(0), 1, 0)], [], None),
    ],
)
def test_retry_after_is_the_longest_wait_or_none_if_waiting_cannot_help(limits, guards, seconds):
    assert decide(limits, guards).retry_after == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("limit", "wait"), [(API, "1 s"), (DAILY, "86,400 s"), (Limit("fast", "10/251ms"), "0.26 s")]
)
def test_denied_carries_the_decision_and_says_how_long(limit, wait):
    decision = decide([(limit, 1, 10)])
    error = Denied(decision)
    assert error.decision is decision
    assert str(error) == f"denied by {limit!r}; try again in about {wait}"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("status", "kind", "advice"),
    [
        (-1, core.SendFailed, "firewall"),
        (-2, core.TimedOut, "clock"),
        (-4, core.CryptoFailed, "random"),
        (-5, core.NoServers, "dns_srv"),
        (-6, core.ClientClosed, "closed"),
        (-7, core.Shed, "max_queued"),
    ],
)
@pytest.mark.parametrize("charged", [False, True])
def test_each_cause_of_no_decision_has_its_class_and_advice(status, kind, advice, charged):
    made = Complete(1, status, None, charged).error()
    for error in (made, pickle.loads(pickle.dumps(made))):
        assert type(error) is kind and isinstance(error, NoDecision)
        assert (error.status, error.may_have_charged) == (status, charged)
        assert advice in str(error)


def test_the_error_tree():
    assert issubclass(core.InvalidKey, ValueError) and issubclass(core.HeldBack, NoDecision)
    for kind in (core.InvalidKey, Denied, NoDecision):
        assert issubclass(kind, core.RateLimitlyError)
    assert not issubclass(Denied, NoDecision) and not issubclass(NoDecision, Denied)
    assert str(core.TimedOut("own words")) == "own words"


def test_status_codes():
    names = "IO", "TIMEOUT", "PROTOCOL", "AUTH", "DNS", "CONFIG", "NOMEM"
    codes = [core.RCLIENT_OK, *(getattr(core, f"RCLIENT_ERR_{name}") for name in names)]
    assert codes == [0, -1, -2, -3, -4, -5, -6, -7]


def test_a_decision_speaks_in_the_callers_own_tokens():
    limit = Limit("llm", "1000/second", unit=100).cost(450)
    assert decide([(limit, 0, 5)]).limits == (LimitOutcome(limit, 0, 500),)
    denial = decide([(limit, 2, 7)])
    [outcome] = denial.limits
    assert (outcome.used, outcome.remaining, outcome.deficit) == (700, 300, 150)
    assert denial.retry_after == 1
    assert decide([(limit.cost(401), 1, 6)]).denied_by == (limit.cost(401),)


def test_supposing_never_turns_a_denial_or_a_missing_reading_into_a_grant():
    reading = decide([(API.cost(0), 0, 4)])
    assert reading.supposing([API.cost(6)]).limits == (LimitOutcome(API.cost(6), 0, 4),)
    assert not reading.supposing([API, DAILY])
    assert decide([(API.cost(0), 1, 0)]).supposing([API]).denied_by == (API,)
    assert decide([(API.cost(0), 0, 0)], [(DATABASE, 50)]).supposing([API]).denied_by == (DATABASE,)


def test_a_timeout_says_whether_the_request_was_sent():
    sent, unsent = (
        Complete(1, core.RCLIENT_ERR_TIMEOUT, None, each).error() for each in (True, False)
    )
    assert (sent.may_have_charged, "DNS" in str(sent)) == (True, False)
    assert (unsent.may_have_charged, "DNS" in str(unsent)) == (False, True)
