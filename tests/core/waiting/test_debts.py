"""`pay_what_fits` and `Debts`, against a ledger that plays the server."""

from math import inf

import pytest

from ratelimitly._client.runners import run
from ratelimitly_core import Decision, Limit, RateLimitResult, TimedOut
from ratelimitly_core.arguments import amounts_of
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.waiting import Ask, GiveUp, Sleep, WaitingRoom
from ratelimitly_core.waiting.debts import Debts, pay_what_fits

TOKENS = Limit("tokens", "100/10s")
OTHER = Limit("other", "50/10s")
UNANSWERED = "no answer"
UNEXPLAINED = RateLimitResult(False, 1, True, (), ())


class Rig:
    def __init__(self, *used):
        self.server = Ledger(10)
        self.server.charge(used, now_ms=0)
        self.room = WaitingRoom(random_bytes=bytes)
        self.debts = Debts(self.room)

    def ask(self, limits, now_ms=0):
        return self.server.decide(limits, now_ms=now_ms)

    def pay(self, *limits, answer=None):
        """The costs in each of one `spend`'s requests, its result, and the tokens left owing."""
        requests, owed = [], []

        def take(query):
            requests.append([each.tokens for each in query[0]])
            return Decision((answer or self.ask)(query[0]))

        steps = pay_what_fits(amounts_of(limits, "spend").values(), take, owed.extend)
        try:
            spent = run(steps)
        except (TimedOut, KeyboardInterrupt) as error:
            spent = type(error)
        return requests, spent, [tokens for _, tokens in owed]

    def collect(self, outcome=None):
        """Make the next payment. Returns its time and its cost."""
        now_ms = self.debts.due_ms
        [payment] = self.debts.take_payments(now_ms=now_ms)
        result = None if outcome is UNANSWERED else outcome or self.ask([payment], now_ms)
        self.debts.settle(payment, result, now_ms=now_ms)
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


def test_what_fits_is_one_request_with_one_entry_for_each_bucket():
    limits = TOKENS.cost(30), OTHER.cost(5), TOKENS.cost(40), OTHER.per("a").cost(0)
    assert Rig().pay(*limits) == ([[70, 5]], "charged", [])
    assert Rig().pay(TOKENS.cost(0)) == ([], "charged", [])


def test_each_bucket_is_charged_what_fits():
    third = Limit("third", "5/10s")
    paid = Rig(TOKENS.cost(99), third.cost(5)).pay(TOKENS.cost(30), OTHER.cost(5), third.cost(2))
    assert paid == ([[30, 5, 2], [1, 5]], "unpaid", [29, 2])


def test_a_payment_is_no_more_than_the_rate_or_the_wire_holds():
    wide = Limit("wide", "1000000/s").cost(40_000)
    assert Rig().pay(TOKENS.cost(250), wide, wide) == ([[100, 65_535]], "unpaid", [150, 14_465])


def test_payments_count_in_their_limits_unit():
    limit = Limit("llm", "1000/s", unit=100)
    assert Rig(limit.cost(800)).pay(limit.cost(450)) == ([[500], [200]], "unpaid", [3])


def test_a_payment_that_others_keep_beating_stops_after_three_tries():
    def beaten(limits):
        result = rig.ask(limits)
        rig.ask([TOKENS])
        return result

    rig = Rig(TOKENS.cost(90))
    assert rig.pay(TOKENS.cost(30), answer=beaten) == ([[30], [10], [9]], "unpaid", [30])


@pytest.mark.parametrize(("error", "owed"), [(TimedOut, [7]), (KeyboardInterrupt, [])])
def test_an_unanswered_payment_is_owed_and_a_cancelled_one_counts_as_made(error, owed):
    def fail(limits):
        raise error

    assert Rig().pay(TOKENS.cost(7), answer=fail) == ([[7]], error, owed)
    assert Rig().pay(TOKENS.cost(7), answer=lambda _: UNEXPLAINED) == ([[7]], "unpaid", [7])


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
    rig.room.decided(ticket, rig.ask([TOKENS.cost(100)]), now_ms=0)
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
    rig.room.decided(ticket, rig.ask([TOKENS]), now_ms=0)
    rig.debts.add(TOKENS, 30, now_ms=10_000)
    assert rig.room.next_step(ticket, now_ms=10_000) == Sleep(inf)


def test_a_waiter_whose_time_runs_out_gets_the_debts_denial():
    rig = owing(30, TOKENS.cost(100))
    rig.collect()
    _, step = rig.wait(TOKENS, timeout_ms=0)
    assert isinstance(step, GiveUp)
    assert step.denial.denied_by == (TOKENS,)


def test_tries_without_an_answer_get_rarer_until_one_is_answered():
    rig = owing(130)
    times_ms = [rig.collect(UNANSWERED)[0] for _ in range(7)]
    assert times_ms == [0, 250, 750, 1750, 3750, 7750, 11_750]
    assert rig.collect() == (15_750, 100)
    assert rig.collect(UNANSWERED)[0] + 250 == rig.debts.due_ms


def test_a_closing_client_pays_what_fits_now_and_keeps_the_rest():
    rig = owing(30, TOKENS.cost(100))
    rig.collect()
    rig.server.reset(TOKENS)
    rig.server.charge([TOKENS.cost(90)], now_ms=0)
    rig.debts.pay_now(now_ms=1)
    assert rig.collect_all() == [(1, 30), (1, 10), (1, 20)]
    assert rig.debts.take_all() == [(TOKENS, 20)] and rig.room.is_empty


def test_debts_go_on_in_a_new_room_and_a_payment_that_was_never_sent_is_owed_again():
    rig = owing(30)
    rig.debts.add(OTHER, 5, now_ms=0)
    rig.debts.take_payments(now_ms=0)
    rig.room = WaitingRoom(random_bytes=bytes)
    rig.debts.recover(rig.room, {OTHER.bucket_id}, now_ms=7)
    assert rig.wait(TOKENS)[1] == rig.wait(OTHER)[1] == Sleep(inf)
    assert rig.collect_all() == [(7, 30)]


def test_an_unanswered_payment_is_tried_again_and_meanwhile_lets_waiters_meet_the_outage():
    rig = owing(30)
    ticket, _ = rig.wait(TOKENS)
    rig.collect(UNANSWERED)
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
        rig.debts.settle(payment, None, now_ms=0)
    assert rig.collect_all() == [(250, 30)]
    rig.debts.settle(payment, None, now_ms=250)
    assert rig.debts.due_ms == inf


def test_a_bucket_is_owed_at_most_two_windows_counting_the_payment_under_way():
    rig = owing(150)
    [payment] = rig.debts.take_payments(now_ms=0)
    rig.debts.add(TOKENS, 50, now_ms=0)
    assert rig.debts.take_payments(now_ms=0) == rig.debts.take_forgiven() == []
    rig.debts.add(TOKENS, 1, now_ms=0)
    assert rig.debts.take_forgiven() == ["tokens"]
    assert rig.debts.take_forgiven() == []
    rig.debts.settle(payment, None, now_ms=0)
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
        rig.room.decided(ticket, rig.ask([limit]), now_ms=0)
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
        rig.room.decided(ticket, rig.ask([TOKENS.cost(cost)], now_ms), now_ms=now_ms)
    rig.debts.add(TOKENS, 200, now_ms=9700)
    assert rig.debts.take_forgiven() == []
    assert [rig.collect() for _ in range(3)] == [(9700, 100), (10_000, 100), (10_000, 1)]


def test_giving_up_yields_all_that_is_owed_with_the_payment_under_way():
    rig = owing(150)
    rig.debts.take_payments(now_ms=0)
    rig.debts.add(OTHER, 5, now_ms=0)
    assert rig.debts.take_all() == [(TOKENS, 150), (OTHER, 5)]
    assert (len(rig.debts), rig.debts.due_ms, rig.room.is_empty) == (0, inf, True)
    rig.debts.add(OTHER, 1, now_ms=7)
    assert rig.collect_all() == [(7, 1)]
