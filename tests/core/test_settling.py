"""`settle` and the rule for no decision, with a store that does as each test says."""

from copy import copy

import pytest

from ratelimitly._client.runners import run
from ratelimitly_core import ClientClosed, Limit, TimedOut
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.no_decision import require_choice, what_follows
from ratelimitly_core.settling import settle

INPUT, OUTPUT = Limit("input", "100/minute"), Limit("output", "100/minute")


class Grant:
    """Of 10 tokens of each limit. `changes` has what the store was asked to add or take off."""

    def __init__(self, spent="charged", refunds=True):
        self.decision = Ledger(10).take([INPUT.cost(10), OUTPUT.cost(10)], now_ms=0)
        self.changes = []
        self._spent, self._refunds = spent, refunds

    def settle(self, *limits):
        return run(settle(self.decision, limits, self._spend, self._refund))

    def _spend(self, amounts):
        yield lambda: self.changes.extend((limit.name, tokens) for limit, tokens in amounts)
        if isinstance(self._spent, Exception):
            raise self._spent
        return self._spent

    def _refund(self, decision, amounts):
        assert decision is self.decision
        yield lambda: self.changes.extend((limit.name, -tokens) for limit, tokens in amounts)
        return self._refunds


@pytest.mark.parametrize(
    ("costs", "changes"),
    [
        ((10, 10), []),
        ((11, 10), [("input", 1)]),
        ((10, 9), [("output", -1)]),
        ((0, 500), [("output", 490), ("input", -10)]),
    ],
)
def test_the_store_is_told_the_difference_once(costs, changes):
    grant, limits = Grant(), (INPUT.cost(costs[0]), OUTPUT.cost(costs[1]))
    assert grant.settle(*limits) is True
    assert grant.settle(*limits) is True
    assert grant.settle(INPUT.cost(50)) is False
    assert grant.changes == changes


def test_each_bucket_can_be_settled_by_itself_and_its_costs_add_up():
    grant = Grant()
    assert grant.settle(INPUT.cost(8), INPUT.cost(7)) and grant.settle(OUTPUT.cost(4))
    assert grant.changes == [("input", 5), ("output", -6)]


@pytest.mark.parametrize(
    ("spent", "refunds", "held"),
    [
        ("carried", True, [True, True]),
        ("unpaid", True, [False, True]),
        ("charged", False, [True, False]),
    ],
)
def test_a_cost_counts_as_held_only_if_the_store_took_it(spent, refunds, held):
    grant, limits = Grant(spent, refunds), (INPUT.cost(20), OUTPUT.cost(5))
    assert grant.settle(*limits) is all(held)
    assert [grant.settle(each) for each in limits] == held
    assert len(grant.changes) == 2


def test_a_settlement_that_may_have_arrived_is_not_sent_again():
    grant = Grant(TimedOut())
    with pytest.raises(TimedOut):
        grant.settle(INPUT.cost(20))
    assert not grant.settle(INPUT.cost(20))
    assert grant.changes == [("input", 10)]


def test_a_limit_that_was_not_granted_is_refused_before_anything_changes():
    grant = Grant()
    with pytest.raises(ValueError, match="input"):
        grant.settle(OUTPUT.cost(1), INPUT.per("someone"))
    with pytest.raises(TypeError, match="settle"):
        grant.settle(5)
    assert grant.settle(OUTPUT.cost(2)) and grant.changes == [("output", -8)]


def test_only_a_grant_that_took_tokens_can_be_settled():
    grant, ledger = Grant(), Ledger(10)
    denial = ledger.take([INPUT.cost(101)], now_ms=0)
    peek = ledger.take([INPUT], now_ms=0, spends=False)
    for decision in (copy(grant.decision), denial, peek):
        grant.decision = decision
        with pytest.raises(ValueError, match="no tokens"):
            grant.settle(INPUT.cost(0))
    grant.decision = INPUT
    with pytest.raises(TypeError, match="not Limit"):
        grant.settle(INPUT)


@pytest.mark.parametrize("choice", ["wait", "send", "fail"])
def test_a_callers_choice_applies_to_an_outage_and_to_nothing_else(choice):
    require_choice(choice)
    assert what_follows(TimedOut(), choice) == choice
    assert what_follows(ClientClosed(), choice) == what_follows(OSError(), choice) == "fail"


def test_a_choice_that_is_not_on_offer_is_refused_with_those_that_are():
    with pytest.raises(ValueError, match="'wait', 'send' or 'fail', not 'allow'"):
        require_choice("allow")
    with pytest.raises(ValueError, match="'wait' or 'fail', not 'send'"):
        require_choice("send", ("wait", "fail"))
