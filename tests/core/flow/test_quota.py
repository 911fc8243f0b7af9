import pytest

from ratelimitly_core import (
    ClientClosed,
    Decision,
    Limit,
    RateLimitResult,
    ResourceResult,
    TimedOut,
)
from ratelimitly_core.flow import AskQuota, QuotaPolicy, SendBatch, SinkWriterMachine

from .helpers import configuration

LIMIT = Limit("sink", "100/second")
NOW_MS = 5000
SENT = [SendBatch(0, list(range(10)))]


def asking(limit=LIMIT, on_no_decision="wait", **options):
    """A policy, and a machine without jitter that has asked it about ten records."""
    policy = QuotaPolicy(limit, on_no_decision=on_no_decision, **options)
    machine = SinkWriterMachine(
        configuration(), random=lambda: 0, size_of=lambda _: 1, quota_records=policy.max_records
    )
    machine.restore(range(10), now_ms=NOW_MS)
    assert machine.events(now_ms=NOW_MS) == [AskQuota(10)]
    return policy, machine


def decide(policy, machine, deficit):
    limit = policy.charge_for(10)
    resources = (ResourceResult(limit.bucket_id, deficit, 0),)
    decision = Decision(RateLimitResult(not deficit, 1, False, (), resources), [limit])
    policy.decided(machine, 10, decision, now_ms=NOW_MS)
    return machine.events(now_ms=NOW_MS)


@pytest.mark.parametrize(
    ("rate", "cost", "most"),
    [("100/s", 1, 100), ("100/s", 7, 14), ("100/s", 100, 1), ("900000/hour", 1, 65_535)],
)
def test_a_batch_fits_the_rate_and_the_wire(rate, cost, most):
    policy = QuotaPolicy(Limit("sink", rate).cost(cost), on_no_decision="wait")
    assert policy.max_records == most
    assert policy.charge_for(most).tokens_requested == most * cost


def test_per_request_any_batch_costs_the_same():
    limit = LIMIT.cost(3)
    policy = QuotaPolicy(limit, on_no_decision="wait", per="request")
    assert policy.max_records > 10**9
    assert policy.charge_for(500) is limit


def test_a_grant_sends_the_batch():
    assert decide(*asking(), deficit=0) == SENT


@pytest.mark.parametrize(("deficit", "fits"), [(1, 9), (3, 9), (4, 8), (27, 1)])
def test_a_denial_shrinks_the_batch_to_whole_records(deficit, fits):
    assert decide(*asking(LIMIT.cost(3)), deficit) == [AskQuota(fits)]


@pytest.mark.parametrize(("per", "deficit"), [("record", 28), ("request", 2)])
def test_when_nothing_fits_it_asks_again_after_a_tenth_of_the_window(per, deficit):
    policy, machine = asking(LIMIT.cost(3), per=per)
    assert decide(policy, machine, deficit) == []
    assert machine.deadline_ms == pytest.approx(NOW_MS + LIMIT.window_size_ms / 10, abs=1e-6)


def test_a_denial_without_details_backs_off():
    policy, machine = asking()
    denial = Decision(RateLimitResult(False, 1, False, (), ()), [LIMIT])
    policy.decided(machine, 10, denial, now_ms=NOW_MS)
    assert (machine.events(now_ms=NOW_MS), machine.deadline_ms) == ([], NOW_MS + 50)


@pytest.mark.parametrize(
    ("choice", "events", "wait_ms"), [("wait", [], 50), ("send", SENT, 30_000)]
)
def test_without_a_decision_it_waits_or_sends(choice, events, wait_ms):
    policy, machine = asking(on_no_decision=choice)
    error = TimedOut()
    warning = policy.failed(machine, error, now_ms=NOW_MS)
    assert warning == f"no quota decision (on_no_decision='{choice}'): {error}"
    assert (machine.events(now_ms=NOW_MS), machine.deadline_ms) == (events, NOW_MS + wait_ms)


@pytest.mark.parametrize("deficit", [0, 10])
def test_each_outage_warns_once(deficit):
    policy, machine = asking()
    for _ in range(2):
        warnings = [policy.failed(machine, TimedOut(), now_ms=NOW_MS) for _ in range(3)]
        assert warnings[0] and warnings[1:] == [None, None]
        decide(policy, machine, deficit)


@pytest.mark.parametrize(
    ("choice", "error"),
    [("fail", TimedOut()), ("wait", ClientClosed()), ("send", ValueError("bad"))],
)
def test_an_error_that_will_not_pass_stops_the_writer(choice, error):
    policy, machine = asking(on_no_decision=choice)
    assert policy.failed(machine, error, now_ms=NOW_MS) is None
    assert str(machine.error) == f"the quota check raised {type(error).__name__}: {error}"
    assert (machine.error.__cause__, machine.error.undelivered_records) == (error, list(range(10)))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"limit": "5/s"}, TypeError, "limit must be a Limit, not str"),
        ({"limit": LIMIT.cost(0)}, ValueError, "limit must cost from 1 to its rate (100), not 0"),
        (
            {"limit": LIMIT.cost(101)},
            ValueError,
            "limit must cost from 1 to its rate (100), not 101",
        ),
        (
            {"on_no_decision": "allow"},
            ValueError,
            "on_no_decision must be 'wait', 'send' or 'fail', not 'allow'",
        ),
        ({"per": "byte"}, ValueError, "per must be 'record' or 'request', not 'byte'"),
    ],
)
def test_bad_arguments_are_refused(change, kind, message):
    with pytest.raises(kind) as caught:
        QuotaPolicy(**{"limit": LIMIT, "on_no_decision": "wait"} | change)
    assert str(caught.value) == message


def test_under_a_unit_a_batch_is_rounded_once_and_shrinks_to_what_fits():
    policy, machine = asking(Limit("sink", "1000/second", unit=100).cost(35))
    assert policy.max_records == 28
    assert policy.charge_for(10).tokens_requested == 4
    assert decide(policy, machine, deficit=2) == [AskQuota(5)]
