"""`Bill` and `Debts`, against a ledger that plays the server."""

from math import inf

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_TIMEOUT,
    Complete,
    Guard,
    Limit,
    RateLimitResult,
)
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.waiting import Ask, Bill, Debts, GiveUp, Sleep, WaitingRoom

TOKENS = Limit("tokens", "100/10s")
OTHER = Limit("other", "50/10s")
UNSENT = Complete(0, RCLIENT_ERR_DNS, None)
UNANSWERED = Complete(0, RCLIENT_ERR_TIMEOUT, None, may_have_charged=True)
UNEXPLAINED = Complete(0, 0, RateLimitResult(False, 1, True, (), ()))


class Rig:
    def __init__(self, *used):
        self.server = Ledger(10)
        self.server.charge(used, now_ms=0)
        self.room = WaitingRoom(random_bytes=bytes)
        self.debts = Debts(self.room)

    def ask(self, limits, now_ms=0):
        return Complete(0, 0, self.server.decide(limits, now_ms=now_ms))

    def pay(self, bill):
        """The costs in each of the bill's requests."""
        requests = []
        while payment := bill.next_payment():
            requests.append([each.tokens for each in payment])
            bill.settle(self.ask(payment))
        return requests

    def collect(self, outcome=None):
        """Make the next payment. Returns its time and its cost."""
        now_ms = self.debts.due_ms
        [payment] = self.debts.take_payments(now_ms=now_ms)
        self.debts.settle(payment, outcome or self.ask([payment], now_ms), now_ms=now_ms)
        return now_ms, payment.tokens

    def collect_all(self):
        tries = []
        while self.debts.due_ms < inf:
            tries.append(self.collect())
            assert len(tries) < 100
        return tries

    def wait(self, limit, now_ms=0, **options):
        ticket = self.room.enter([limit], now_ms=now_ms, horizon_ms=60, **options)
        return ticket, self.room.next_step(ticket, now_ms=now_ms)


def owing(tokens, *used, limit=TOKENS):
    rig = Rig(*used)
    rig.debts.add(limit, tokens, now_ms=0)
    return rig


def test_a_bill_that_fits_is_one_request_with_one_entry_for_each_bucket():
    bill = Bill([TOKENS.cost(30), OTHER.cost(5), TOKENS.cost(40), OTHER.per("a").cost(0)])
    assert not bill.is_paid
    assert Rig().pay(bill) == [[70, 5]]
    assert (bill.is_paid, bill.unpaid) == (True, [])


def test_a_bill_of_nothing_is_paid_without_asking():
    bill = Bill([TOKENS.cost(0)])
    assert Rig().pay(bill) == []
    assert bill.is_paid is True


def test_a_bill_charges_what_fits_in_each_bucket():
    third = Limit("third", "5/s")
    bill = Bill([TOKENS.cost(30), OTHER.cost(5), third.cost(2)])
    assert Rig(TOKENS.cost(99), third.cost(5)).pay(bill) == [[30, 5, 2], [1, 5]]
    assert (bill.is_paid, bill.unpaid) == (False, [(TOKENS.cost(30), 29), (third.cost(2), 2)])


def test_a_bill_asks_for_no_more_than_the_rate_or_the_wire_holds():
    wide = Limit("wide", "1,000,000/s").cost(40_000)
    bill = Bill([TOKENS.cost(250), wide, wide])
    assert Rig().pay(bill) == [[100, 65_535]]
    assert [tokens for _, tokens in bill.unpaid] == [150, 14_465]


def test_a_bill_counts_in_its_limits_unit():
    limit = Limit("llm", "1000/s", unit=100)
    bill = Bill([limit.cost(450)])
    assert Rig(limit.cost(800)).pay(bill) == [[500], [200]]
    assert bill.unpaid == [(limit.cost(450), 3)]


def test_a_bill_that_others_keep_beating_stops_after_three_tries():
    rig, bill, costs = Rig(TOKENS.cost(90)), Bill([TOKENS.cost(30)]), []
    while payment := bill.next_payment():
        costs.append(payment[0].tokens)
        bill.settle(rig.ask(payment))
        rig.ask([TOKENS])
    assert costs == [30, 10, 9]
    assert bill.unpaid == [(TOKENS.cost(30), 30)]


@pytest.mark.parametrize(("outcome", "owed"), [(UNSENT, [7]), (UNEXPLAINED, [7]), (UNANSWERED, [])])
def test_a_bill_owes_only_what_is_certain_not_to_have_been_charged(outcome, owed):
    bill = Bill([TOKENS.cost(7)])
    bill.next_payment()
    assert bill.unpaid == []  # which is what an interrupted call leaves
    bill.settle(outcome)
    assert bill.next_payment() == []
    assert (bill.is_paid, [tokens for _, tokens in bill.unpaid]) == (False, owed)


def test_a_bill_takes_only_limits():
    with pytest.raises(TypeError, match=r"^spend\(\) takes only limits, not Guard: .*report\(\)$"):
        Bill([TOKENS, Guard("database", 50)])


def test_a_debt_that_fits_is_paid_at_once_and_leaves_nothing_behind():
    rig = owing(30)
    rig.debts.add(TOKENS, 5, now_ms=1)
    assert rig.debts.take_payments(now_ms=-1) == []
    assert rig.collect_all() == [(0, 35)]
    assert rig.room.is_empty
    assert rig.debts.take_forgiven() == rig.debts.take_all() == []


def test_a_debt_takes_what_fits_and_then_tries_ten_times_a_window():
    rig = owing(30, TOKENS.cost(90))
    polls = [(100 + 1000 * number, 20) for number in range(10)]
    assert rig.collect_all() == [(0, 30), (0, 10), *polls, (10_000, 20)]
    assert rig.server.used(TOKENS, now_ms=10_000) == 20


def test_a_debt_is_paid_as_soon_as_the_rooms_own_tokens_return():
    rig = Rig()
    ticket, _ = rig.wait(TOKENS.cost(100))
    rig.room.decided(ticket, rig.ask([TOKENS.cost(100)]).result, now_ms=0)
    rig.debts.add(TOKENS, 60, now_ms=9700)
    assert rig.collect_all() == [(9700, 60), (10_000, 60)]


def test_a_debts_own_payments_count_among_those_tokens():
    tries = owing(130).collect_all()
    assert [*tries[:2], tries[-1]] == [(0, 100), (5, 30), (10_000, 30)]


def test_a_debt_holds_the_waiters_for_its_bucket_alone_until_it_is_paid():
    rig = owing(30)
    ticket, step = rig.wait(TOKENS)
    assert step == Sleep(inf)
    assert rig.wait(OTHER)[1] == rig.wait(TOKENS.per("a"))[1] == Ask(None)
    rig.collect()
    assert rig.room.take_woken() == [ticket]
    assert rig.room.next_step(ticket, now_ms=0) == Ask(None)


def test_a_debt_goes_before_waiters_that_came_earlier():
    rig = Rig(TOKENS.cost(100))
    ticket, _ = rig.wait(TOKENS)
    rig.room.decided(ticket, rig.ask([TOKENS]).result, now_ms=0)
    rig.debts.add(TOKENS, 30, now_ms=10_000)
    assert rig.room.next_step(ticket, now_ms=10_000) == Sleep(inf)


def test_a_waiter_whose_time_runs_out_gets_the_debts_denial():
    rig = owing(30, TOKENS.cost(100))
    rig.collect()
    _, step = rig.wait(TOKENS, timeout_ms=0)
    assert isinstance(step, GiveUp)
    assert step.denial.denied_by == (TOKENS,)


def test_an_unanswered_payment_is_not_repeated():
    rig = owing(130)
    assert rig.collect(UNANSWERED) == (0, 100)
    assert rig.collect(UNANSWERED) == (250, 30)
    assert rig.debts.due_ms == inf
    assert rig.room.is_empty


def test_an_unsent_payment_is_tried_again_and_meanwhile_lets_waiters_meet_the_outage():
    rig = owing(30)
    ticket, _ = rig.wait(TOKENS)
    rig.collect(UNSENT)
    assert rig.room.take_woken() == [ticket]
    assert rig.room.next_step(ticket, now_ms=0) == Ask(None)
    rig.room.leave(ticket, no_decision=True)
    assert rig.debts.due_ms == 250
    assert rig.debts.take_payments(now_ms=250) == [TOKENS.cost(30)]
    assert rig.wait(TOKENS, 250)[1] == Sleep(inf)


def test_a_denial_without_a_cause_is_tried_again_after_a_pause():
    rig = owing(30)
    assert [rig.collect(UNEXPLAINED), *rig.collect_all()] == [(0, 30), (250, 30)]


def test_settling_again_changes_nothing():
    rig = owing(30)
    [payment] = rig.debts.take_payments(now_ms=0)
    for _ in range(2):
        rig.debts.settle(payment, UNSENT, now_ms=0)
    assert rig.collect_all() == [(250, 30)]
    rig.debts.settle(payment, UNSENT, now_ms=250)
    assert rig.debts.due_ms == inf


def test_a_bucket_is_owed_at_most_two_windows_counting_the_payment_under_way():
    rig = owing(150)
    [payment] = rig.debts.take_payments(now_ms=0)
    rig.debts.add(TOKENS, 50, now_ms=0)
    assert rig.debts.take_payments(now_ms=0) == rig.debts.take_forgiven() == []
    rig.debts.add(TOKENS, 1, now_ms=0)
    assert rig.debts.take_forgiven() == ["tokens"]
    assert rig.debts.take_forgiven() == []
    rig.debts.settle(payment, UNSENT, now_ms=0)
    assert rig.debts.take_all() == [(TOKENS, 200)]
    assert rig.debts.take_all() == []


def test_at_most_4096_buckets_are_owed():
    rig = Rig()
    for user in range(4096):
        rig.debts.add(TOKENS.per(user), 1, now_ms=0)
    rig.debts.add(TOKENS.per(0), 1, now_ms=0)
    rig.debts.add(OTHER, 1, now_ms=0)
    assert rig.debts.take_forgiven() == ["other"]
    assert sum(each.tokens for each in rig.debts.take_payments(now_ms=0)) == 4097


def test_a_rate_of_zero_is_never_owed():
    rig = owing(1, limit=Limit("closed", "0/s"))
    assert (rig.debts.take_forgiven(), rig.debts.due_ms) == (["closed"], inf)
    assert rig.room.is_empty


@pytest.mark.parametrize(("rate", "life_ms"), [("100/10s", 100_000), ("100/s", 60_000)])
def test_a_debt_lapses_ten_windows_or_a_minute_after_it_last_grew(rate, life_ms):
    limit = Limit("tokens", rate)
    for now_ms, payments, forgiven in [(life_ms + 6, 1, []), (life_ms + 7, 0, ["tokens"])]:
        rig = owing(1, limit=limit)
        rig.debts.add(limit, 1, now_ms=7)
        assert len(rig.debts.take_payments(now_ms=now_ms)) == payments
        assert rig.debts.take_forgiven() == forgiven
        assert rig.room.is_empty == (not payments)


def test_paying_two_debts_wakes_the_first_waiter_of_each_and_leaves_their_lines():
    rig = Rig(TOKENS.cost(100), OTHER.cost(50))
    tickets = []
    for limit in (TOKENS, OTHER):
        ticket, _ = rig.wait(limit)
        rig.room.decided(ticket, rig.ask([limit]).result, now_ms=0)
        rig.wait(limit)
        rig.debts.add(limit, 1, now_ms=10_000)
        tickets.append(ticket)
    rig.room.take_woken()
    for payment in rig.debts.take_payments(now_ms=10_000):
        rig.debts.settle(payment, rig.ask([payment], 10_000), now_ms=10_000)
    assert sorted(rig.room.take_woken()) == tickets
    for ticket in range(1, 5):
        rig.room.leave(ticket)
    assert rig.room.is_empty


def test_a_debt_takes_even_one_token_as_it_returns():
    rig = Rig()
    for cost, now_ms in [(1, 0), (99, 5000)]:
        ticket, _ = rig.wait(TOKENS.cost(cost), now_ms)
        rig.room.decided(ticket, rig.ask([TOKENS.cost(cost)], now_ms).result, now_ms=now_ms)
    rig.debts.add(TOKENS, 200, now_ms=9700)
    assert rig.debts.take_forgiven() == []
    assert [rig.collect() for _ in range(3)] == [(9700, 100), (10_000, 100), (10_000, 1)]
