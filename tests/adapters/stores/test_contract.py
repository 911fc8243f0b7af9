"""What every store does alike, through the client's documented methods."""

import pickle

import pytest

from ratelimitly import (
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_OK,
    ClientClosed,
    Denied,
    Guard,
    Limit,
    ResourceRequest,
)

ORDERS = Limit("orders", "5/hour")
TOKENS = Limit("tokens", "1000/hour")
DATABASE = Guard("database", 50, ttl_ms=600_000, min_sample_threshold=2)


def used(rig, limit):
    return rig.client.peek(limit).limits[0].used


def about(rig, seconds):
    return pytest.approx(seconds, abs=rig.slack)


def test_a_bucket_grants_its_limit_and_each_token_returns_a_window_later(rig):
    assert rig.client.check(ORDERS.cost(2))
    rig.advance(1000)
    assert [bool(rig.client.check(ORDERS)) for _ in range(4)] == [True, True, True, False]
    rig.advance(2590)
    assert used(rig, ORDERS) == 5
    rig.advance(20)
    assert used(rig, ORDERS) == 3


def test_a_request_is_all_or_nothing(rig):
    denial = rig.client.check(TOKENS, ORDERS.cost(6))
    assert denial.denied_by == (ORDERS.cost(6),) and denial.limits[1].deficit == 1
    assert used(rig, TOKENS) == used(rig, ORDERS) == 0


def test_entries_for_one_bucket_add_up(rig):
    assert not rig.client.check(ORDERS.cost(3), ORDERS.cost(3))
    assert rig.client.check(ORDERS.cost(3), ORDERS.cost(2)).limits[0].used == 5


def test_each_user_has_a_bucket(rig):
    assert rig.client.check(ORDERS.per("ann").cost(5))
    assert rig.client.check(ORDERS.per("bob")) and not rig.client.check(ORDERS.per("ann"))


def test_an_empty_request_is_granted(rig):
    assert rig.client.check() and rig.client.peek() and rig.client.spend()


def test_peek_foresees_and_spends_nothing(rig):
    rig.client.check(ORDERS.cost(4))
    assert rig.client.peek(ORDERS) and not rig.client.peek(ORDERS.cost(2))
    assert rig.client.peek(ORDERS.cost(2)).retry_after == about(rig, 3600)
    assert used(rig, ORDERS) == 4


def test_after_a_burst_the_wait_is_a_window(rig):
    burst = Limit("burst", "100/minute")
    assert all(rig.client.check(burst) for _ in range(100))
    assert rig.client.check(burst).retry_after == pytest.approx(60, abs=max(1, rig.slack))


def test_the_wait_ends_when_the_oldest_grant_returns(rig):
    pair = Limit("pair", "2/minute")
    for _ in range(2):
        assert rig.client.check(pair)
        rig.advance(10)
    denial = rig.client.check(pair)
    assert denial.retry_after == about(rig, 40)
    assert denial.limits[0].reset_after == about(rig, 40)
    assert rig.client.check(pair.cost(2)).retry_after == about(rig, 50)
    rig.advance(denial.retry_after)
    assert rig.client.check(pair)


def test_no_wait_is_given_where_waiting_cannot_help(rig):
    assert rig.client.check(ORDERS).retry_after is None
    assert rig.client.check(ORDERS.cost(6)).retry_after is None
    assert rig.client.check(Limit("closed", "0/hour")).retry_after is None


def test_a_grant_says_when_its_next_token_returns(rig):
    assert rig.client.peek(ORDERS).limits[0].reset_after == 0
    rig.client.check(ORDERS)
    rig.advance(600)
    assert rig.client.check(ORDERS).limits[0].reset_after == about(rig, 3000)


def test_a_copy_of_a_decision_keeps_its_waits(rig):
    rig.client.check(ORDERS.cost(5))
    denial = rig.client.check(ORDERS)
    copy = pickle.loads(pickle.dumps(denial))
    assert (copy.retry_after, copy.limits) == (denial.retry_after, denial.limits)


def test_a_guard_follows_the_least_of_its_samples_until_they_expire(rig):
    rig.client.report(DATABASE, 90)
    assert rig.client.check(DATABASE), "one sample is too few"
    rig.client.report(DATABASE, 70)
    denial = rig.client.check(ORDERS, DATABASE)
    assert denial.denied_by == (DATABASE,) and denial.guards[0].latency_ms == 70
    assert used(rig, ORDERS) == 0
    assert denial.retry_after == about(rig, 600)
    rig.advance(denial.retry_after + 0.01)
    assert rig.client.check(ORDERS, DATABASE)


def test_admit_reports_its_work(rig):
    guard = Guard("work", 50, ttl_ms=600_000, min_sample_threshold=1)
    rig.client.report(guard, 49)
    with rig.client.admit(ORDERS, guard) as decision:
        assert decision.guards[0].latency_ms == 49
    rig.advance(1)
    assert rig.client.check(guard).guards[0].latency_ms < 49


def test_acquire_waits_for_a_token_or_gives_up(rig):
    quick = Limit("quick", "2/200ms")
    assert all(rig.client.acquire(quick, timeout=30) for _ in range(5))
    rig.client.check(ORDERS.cost(5))
    with pytest.raises(Denied) as denied:
        rig.client.acquire(ORDERS, timeout=0.05)
    assert denied.value.decision.retry_after == about(rig, 3600)


def test_what_is_spent_beyond_the_limit_is_charged_as_tokens_return(rig):
    assert rig.client.spend(TOKENS.cost(600))
    assert not rig.client.spend(TOKENS.cost(700))
    rig.advance(1)
    assert used(rig, TOKENS) == 1000
    rig.advance(3700)
    assert used(rig, TOKENS) == 300


def test_a_debt_is_gone_after_an_idle_time(rig):
    rig.client.spend(ORDERS.cost(10))
    rig.advance(10 * 3600)
    assert rig.client.check(ORDERS.cost(5))


def test_settle_spends_a_cost_above_the_estimate_once(rig):
    grant = rig.client.check(TOKENS.cost(100))
    assert rig.client.settle(grant, TOKENS.cost(250)) and rig.client.settle(grant, TOKENS.cost(250))
    assert used(rig, TOKENS) == 250


def test_settle_and_reset_say_whether_they_did(rig):
    grant = rig.client.check(TOKENS.cost(100))
    assert rig.client.settle(grant, TOKENS.cost(30)) is rig.can_refund
    assert used(rig, TOKENS) == (30 if rig.can_refund else 100)
    assert rig.client.reset(TOKENS) is rig.can_refund
    assert used(rig, TOKENS) == (0 if rig.can_refund else 100)


def test_settle_refuses_what_holds_no_tokens(rig):
    grant = rig.client.check(ORDERS)
    copy = pickle.loads(pickle.dumps(grant))
    for decision in (rig.client.peek(ORDERS), rig.client.check(ORDERS.cost(9)), copy):
        with pytest.raises(ValueError, match="holds no tokens"):
            rig.client.settle(decision, ORDERS.cost(0))
    with pytest.raises(ValueError, match="not among this grant's buckets"):
        rig.client.settle(grant, TOKENS)


def test_a_refund_returns_only_its_own_tokens_and_only_once(refunding):
    client = refunding.client
    first = client.check(TOKENS.cost(100))
    refunding.advance(600)
    client.check(TOKENS.cost(200))
    assert client.settle(first, TOKENS.cost(0)) and client.settle(first, TOKENS.cost(0))
    outcome = client.peek(TOKENS).limits[0]
    assert (outcome.used, outcome.reset_after) == (200, about(refunding, 3600))


@pytest.mark.parametrize("ending", ["expiry", "reset"])
def test_a_late_refund_takes_nothing_from_later_grants(refunding, ending):
    client = refunding.client
    old = client.check(TOKENS.cost(100))
    refunding.advance(3601) if ending == "expiry" else client.reset(TOKENS)
    client.check(TOKENS.cost(200))
    client.settle(old, TOKENS.cost(0))
    assert used(refunding, TOKENS) == 200


def test_a_refund_pays_a_debt_first(refunding):
    client = refunding.client
    grant = client.check(TOKENS.cost(1000))
    client.spend(TOKENS.cost(300))
    client.settle(grant, TOKENS.cost(200))
    assert used(refunding, TOKENS) == 500


def test_reset_empties_only_the_buckets_named_and_their_debts(refunding):
    client = refunding.client
    client.spend(ORDERS.per("ann").cost(9), ORDERS.per("bob"))
    assert client.reset(ORDERS.per("ann"))
    assert client.check(ORDERS.per("ann").cost(5)) and used(refunding, ORDERS.per("bob")) == 1
    refunding.advance(3601)
    assert used(refunding, ORDERS.per("ann")) == 0


def test_the_official_call_shares_the_buckets(rig):
    request = ResourceRequest(ORDERS.bucket_id, ORDERS.window_size_ms, ORDERS.rate_limit, 4)
    status, result = rig.client.check_rate_limit([request])
    assert (status, result.success, used(rig, ORDERS)) == (RCLIENT_OK, True, 4)
    assert rig.client.check_rate_limit([object()]) == (RCLIENT_ERR_PROTOCOL, None)


def test_arguments_are_refused_alike(rig):
    assert rig.client.check(*[ORDERS.per(number) for number in range(39)])
    with pytest.raises(ValueError):
        rig.client.check(*[ORDERS.per(number) for number in range(60)])
    with pytest.raises(TypeError, match="Limit or a Guard"):
        rig.client.check("5/hour")
    with pytest.raises(ValueError, match="timeout"):
        rig.client.check(ORDERS, timeout=-1)


def test_decisions_are_counted(rig):
    rig.client.warm_up()
    for _ in range(7):
        rig.client.check(ORDERS)
    counts = rig.client.statistics()
    assert (counts.requests, counts.granted, counts.denied, counts.in_flight) == (7, 5, 2, 0)


def test_a_closed_client_decides_nothing(rig):
    grant = rig.client.check(ORDERS)
    rig.client.close()
    for method in (rig.client.check, rig.client.peek, rig.client.acquire):
        with pytest.raises(ClientClosed):
            method(ORDERS)
    assert not rig.client.spend(ORDERS) and not rig.client.reset(ORDERS)
    assert not rig.client.settle(grant, ORDERS.cost(0))
