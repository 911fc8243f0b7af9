"""The waiting room, one step at a time."""

from collections import Counter
from dataclasses import replace
from math import inf

import pytest

from ratelimitly_core import Guard, Limit
from ratelimitly_core.waiting import Ask, GiveUp

from .bench import START, Crowd, Desk, reply

ONE = Limit("one", "1/second")
TEN = Limit("ten", "10/second")
MANY = Limit("many", "1000/10s")
USER = Limit("user", "1/minute")
DATABASE = Guard("database", 50, ttl_ms=3000)


@pytest.fixture
def desk():
    return Desk()


# Asking


@pytest.mark.parametrize(
    ("timeout_ms", "left_ms"), [(inf, None), (0, None), (500, 400), (1, 0.001)]
)
def test_a_lone_call_asks_at_once_with_what_is_left_of_its_time(desk, timeout_ms, left_ms):
    ticket = desk.enter(ONE, DATABASE, timeout_ms=timeout_ms)
    assert desk.at(100).step(ticket) == Ask(left_ms)
    assert not desk.room.is_empty
    desk.answer(ticket, (ONE, 1, 0), (DATABASE, 0))
    assert desk.room.is_empty


def test_no_more_ask_at_once_than_the_limit_could_grant(desk):
    tickets = [desk.enter(TEN.cost(2), TEN.cost(3)) for _ in range(3)]
    assert [desk.asks(each) for each in tickets] == [True, True, False]
    assert desk.sleeps_until(tickets[2]) == inf
    desk.room.leave(tickets[0])
    assert desk.woken() == [tickets[2]]
    assert desk.woken() == []
    assert desk.asks(tickets[2])


def test_a_cost_of_nothing_never_waits(desk):
    desk.try_once((ONE, 1, 1))
    assert desk.asks(desk.enter(ONE.cost(0), TEN))


@pytest.mark.parametrize("limits", [[TEN.cost(11)], [TEN.cost(6), ONE, TEN.cost(5)]])
def test_a_cost_above_the_limit_changes_nothing(desk, limits):
    message = r"^a cost of 11 is above the limit of Limit\('ten'.*lower the cost or raise the rate$"
    with pytest.raises(ValueError, match=message):
        desk.enter(*limits)
    assert desk.room.is_empty


def test_steps_out_of_order_and_bad_timeouts_are_refused(desk):
    with pytest.raises(ValueError, match=r"^timeout must be 0 or more"):
        desk.enter(ONE, timeout_ms=-1)
    ticket = desk.enter(ONE)
    with pytest.raises(RuntimeError, match=r"^this waiter was not told .* next_step\(\) first$"):
        desk.answer(ticket, (ONE, 1, 0))
    desk.step(ticket)
    with pytest.raises(RuntimeError, match=r"^this waiter is asking: .* leave\(\) first$"):
        desk.step(ticket)
    for _ in range(2):
        desk.room.leave(ticket)
    assert desk.room.is_empty


# When to try again


@pytest.mark.parametrize(("luck", "slack_ms"), [(0, 0), (255, 10)])
@pytest.mark.parametrize(("cost", "returns_ms"), [(3, 1000), (4, 1000), (5, 1200), (10, 1300)])
def test_a_waiter_wakes_when_its_own_tokens_return(cost, returns_ms, luck, slack_ms):
    desk = Desk(luck)
    for time, tokens, used in ((0, 4, 4), (200, 3, 7), (300, 3, 10)):
        desk.at(time).try_once((TEN.cost(tokens), used, 0))
    ticket = desk.at(400).try_once((TEN.cost(cost), 10, cost))
    assert desk.sleeps_until(ticket) == returns_ms + slack_ms
    assert not desk.at(returns_ms - 1).asks(ticket)
    assert desk.at(returns_ms).asks(ticket)


@pytest.mark.parametrize(("rate", "slack_ms"), [("1/minute", 10), ("100/second", 1)])
def test_the_slack_is_a_tenth_of_a_tokens_time_and_never_long(rate, slack_ms):
    desk, limit = Desk(255), Limit("api", rate)
    desk.try_once((limit.cost(limit.rate_limit), limit.rate_limit, 0))
    ticket = desk.try_once((limit, limit.rate_limit, 1))
    assert desk.sleeps_until(ticket) == limit.window_size_ms + slack_ms


def pauses(desk, ticket, entry, count):
    """The pauses after that many denials in a row."""
    found = []
    for _ in range(count):
        until = desk.sleeps_until(ticket)
        found.append(round(until - desk.time, 3))
        assert desk.at(until + 1e-6).asks(ticket)
        desk.answer(ticket, entry)
    return found


def test_tokens_that_others_hold_are_polled_for_with_a_back_off(desk):
    entry = (MANY.cost(40), 1000, 40)
    ticket = desk.try_once(entry)
    assert pauses(desk, ticket, entry, 5) == [400, 600, 900, 1000, 1000]


def test_a_pause_is_never_tiny_and_has_jitter():
    desk, entry = Desk(255), (Limit("fast", "10000/second"), 10_000, 1)
    assert pauses(desk, desk.try_once(entry), entry, 3) == [2.2, 3.3, 4.95]
    desk, entry = Desk(), (Limit("brief", "100/10ms"), 100, 1)
    assert pauses(desk, desk.try_once(entry), entry, 2) == [2, 2]


def test_entries_for_one_bucket_add_up_and_the_pause_covers_them_all(desk):
    ticket = desk.try_once((TEN.cost(3), 9, 2), (TEN.cost(4), 9, 4))
    assert desk.sleeps_until(ticket) == 600


def test_denials_that_overlap_back_off_once_and_a_grant_starts_over(desk):
    entry = (MANY, 1000, 1)
    first, second, third = (desk.enter(MANY) for _ in range(3))
    assert desk.asks(first) and desk.asks(second) and desk.asks(third)
    for ticket in (first, second, third):
        desk.answer(ticket, entry)
    assert pauses(desk, first, entry, 2) == [10, 15]
    assert desk.at(100).asks(first)
    desk.answer(first, (MANY, 1000, 0))
    assert pauses(desk, second, entry, 3) == [10, 10, 15]


def test_own_tokens_that_return_before_the_next_poll_are_taken(desk):
    desk.try_once((TEN.cost(9), 9, 0))
    assert desk.sleeps_until(desk.at(950).try_once((TEN, 10, 1))) == 1000
    other = Desk()
    other.try_once((TEN.cost(9), 9, 0))
    assert other.sleeps_until(other.at(500).try_once((TEN, 10, 1))) == 600


def test_a_denial_of_a_bucket_with_room_is_polled_too(desk):
    ticket = desk.try_once((TEN.cost(2), 0, 2))
    assert desk.sleeps_until(ticket) == 200
    cheaper = Desk()
    dear = cheaper.try_once((TEN.cost(5), 0, 2))
    small, large = cheaper.enter(TEN.cost(3)), cheaper.enter(TEN.cost(4))
    cheaper.room.leave(dear)
    assert not cheaper.asks(large) and cheaper.asks(small)


@pytest.mark.parametrize(("luck", "pause_ms"), [(0, 250), (255, 275)])
def test_a_denial_without_a_cause_holds_only_its_own_waiter(luck, pause_ms):
    desk = Desk(luck)
    ticket = desk.enter(TEN, DATABASE)
    desk.step(ticket)
    desk.answer(ticket)
    assert desk.sleeps_until(ticket) == pause_ms
    assert desk.asks(desk.enter(TEN, DATABASE))
    assert desk.at(pause_ms + 0.001).asks(ticket)


@pytest.mark.parametrize(
    ("luck", "ttl_ms", "pause_ms"), [(0, 3000, 300), (255, 3000, 330), (0, 5, 2)]
)
def test_a_failed_guard_is_tried_ten_times_in_the_life_of_its_samples(luck, ttl_ms, pause_ms):
    desk, guard = Desk(luck), Guard("database", 50, ttl_ms=ttl_ms)
    ticket = desk.try_once((Guard("other", 90), 0), (guard, 50))
    assert desk.sleeps_until(ticket) == pause_ms
    assert not desk.asks(desk.enter(guard, guard, TEN))
    assert desk.asks(desk.enter(Guard("database", 51, ttl_ms=ttl_ms)))


def test_a_guard_that_passes_lets_twice_as_many_ask_each_time(desk):
    first = desk.try_once((DATABASE, 80))
    tickets = [desk.enter(DATABASE) for _ in range(4)]
    assert not any(desk.asks(each) for each in tickets)
    assert desk.at(300).asks(first)
    assert not desk.asks(tickets[0])
    desk.answer(first, (DATABASE, 49))
    assert [desk.asks(each) for each in tickets] == [True, True, False, False]


def test_a_guard_that_passes_early_is_not_waited_for(desk):
    first, second = desk.enter(DATABASE), desk.enter(DATABASE, ONE)
    assert desk.asks(first) and desk.asks(second)
    desk.answer(first, (DATABASE, 80))
    desk.answer(second, (DATABASE, 1), (ONE, 1, 1))
    assert desk.asks(first)
    assert desk.sleeps_until(second) == 1000


# Order


def test_only_the_first_in_a_line_watches_the_clock_and_each_wakes_the_next(desk):
    first = desk.try_once((TEN, 10, 1))
    second, third = desk.enter(TEN), desk.enter(TEN)
    assert [desk.sleeps_until(each) for each in (third, second, first)] == [inf, inf, 100]
    desk.woken()
    desk.room.leave(second)
    assert desk.woken() == []
    desk.room.leave(first)
    assert desk.woken() == [third]
    assert desk.sleeps_until(third) == 100


def test_a_denied_waiter_gets_its_place_back(desk):
    first = desk.try_once((TEN, 10, 1))
    second = desk.enter(TEN)
    desk.step(second)
    assert desk.at(100).asks(first)
    assert desk.woken() == [second]
    assert not desk.asks(second)
    desk.answer(first, (TEN, 10, 1))
    assert not desk.at(200).asks(second)
    assert desk.asks(first)


def test_tries_overlap_only_as_far_as_the_tokens_left_cover_them(desk):
    first = desk.try_once((TEN, 10, 1))
    tickets = [desk.enter(TEN.cost(cost)) for cost in (1, 2, 3, 3, 1)]
    for ticket in tickets:
        desk.step(ticket)
    desk.at(100).step(first)
    desk.answer(first, (TEN, 3, 0))
    assert [desk.asks(each) for each in tickets] == [True, True, False, False, False]
    desk.answer(tickets[0], (TEN, 4, 0))
    assert [desk.asks(each) for each in tickets[2:]] == [True, False, False]


def test_a_line_without_a_denial_gets_one_and_then_waits(desk):
    first, second = desk.enter(ONE), desk.enter(ONE)
    assert desk.asks(first) and not desk.asks(second)
    desk.answer(first, (ONE, 1, 0))
    assert desk.asks(second)
    desk.answer(second, (ONE, 1, 1))
    assert desk.sleeps_until(second) == 1000


def test_a_denied_call_waits_in_the_line_that_holds_it_longest():
    for order in (1, -1):
        desk = Desk()
        held = desk.try_once(*[(TEN, 10, 1), (USER.per("a"), 1, 1)][::order])
        assert desk.sleeps_until(held) == 60_000
        assert desk.sleeps_until(desk.enter(TEN, USER.per("b"))) == 100
        assert desk.sleeps_until(desk.enter(*[TEN, USER.per("a")][::order])) == inf


def test_a_waiter_keeps_its_ticket_when_it_moves(desk):
    early = desk.try_once((MANY, 5, 0), (ONE, 1, 1))
    late = desk.at(995).try_once((MANY, 1000, 1))
    assert desk.sleeps_until(late) == 1005
    behind_early = desk.enter(ONE)
    desk.step(behind_early)
    desk.woken()
    assert desk.at(1000).sleeps_until(early) == 1005
    assert desk.woken() == [behind_early]
    assert not desk.at(1005).asks(late)
    assert desk.asks(early)


def test_silence_lets_the_line_find_out(desk):
    first = desk.try_once((ONE, 1, 1), (DATABASE, 80))
    tickets = [desk.enter(ONE, DATABASE) for _ in range(3)]
    for ticket in tickets:
        desk.step(ticket)
    assert desk.at(1000).asks(first)
    desk.room.leave(first, no_decision=True)
    assert [desk.asks(each) for each in tickets] == [True, True, False]


def test_silence_ends_the_wait_for_a_guard_but_a_cancellation_does_not(desk):
    first = desk.try_once((DATABASE, 80))
    second, third = desk.enter(DATABASE), desk.enter(DATABASE)
    desk.room.leave(first)
    assert desk.sleeps_until(second) == 300
    desk.room.leave(second, no_decision=True)
    assert desk.asks(third)


# Timeouts


@pytest.mark.parametrize(
    ("timeout_ms", "rtt_ms", "margin_ms"),
    [(2000, 1, 60), (200, 1, 50), (2000, 30, 90), (2000, 500, 180)],
)
def test_the_last_try_leaves_time_for_its_answer(desk, timeout_ms, rtt_ms, margin_ms):
    ticket = desk.enter(USER, timeout_ms=timeout_ms)
    desk.step(ticket)
    desk.at(rtt_ms).answer(ticket, (USER, 1, 1))
    assert desk.sleeps_until(ticket) == timeout_ms - margin_ms
    assert desk.at(timeout_ms - margin_ms).step(ticket) == Ask(margin_ms)


def test_after_its_last_try_a_waiter_makes_way_and_is_denied_at_its_deadline(desk):
    ticket = desk.try_once((TEN, 5, 0), (USER, 1, 1), timeout_ms=2000)
    behind = desk.enter(USER)
    desk.step(behind)
    assert desk.at(1940).asks(ticket)
    desk.answer(ticket, (TEN, 7, 0), (USER, 1, 1))
    assert desk.sleeps_until(ticket) == 1970
    desk.woken()
    assert desk.at(1970).sleeps_until(ticket) == 2000
    assert desk.woken() == [behind]
    step = desk.at(2000).step(ticket)
    assert isinstance(step, GiveUp)
    assert (step.denial.denied_by, step.denial.limits[0].used) == ((USER,), 7)
    desk.room.leave(behind)
    assert desk.room.is_empty


def test_an_ordinary_try_does_not_use_up_the_last(desk):
    ticket = desk.try_once((ONE, 1, 1), timeout_ms=1500)
    assert desk.at(1000).asks(ticket)
    desk.answer(ticket, (ONE, 1, 1))
    assert desk.sleeps_until(ticket) == 1440


def test_a_waiter_that_never_asked_is_denied_in_its_own_terms(desk):
    desk.try_once((ONE, 1, 1), (USER.per("a"), 0, 0), (DATABASE, 1))
    ticket = desk.enter(ONE, USER.per("b"), DATABASE, timeout_ms=300)
    assert desk.sleeps_until(ticket) == 300
    assert desk.at(250).sleeps_until(ticket) == 300
    denial = desk.at(300).step(ticket).denial
    assert [each.limit for each in denial.limits] == [ONE]
    assert [each.guard for each in denial.guards] == [DATABASE]
    assert isinstance(desk.step(desk.enter(ONE, timeout_ms=0)), GiveUp)


def test_a_waiter_behind_a_guard_is_denied_by_it(desk):
    desk.try_once((DATABASE, 80))
    assert desk.step(desk.enter(DATABASE, timeout_ms=0)).denial.denied_by == (DATABASE,)


def test_without_any_denial_a_waiter_asks_out_of_turn_rather_than_be_denied(desk):
    desk.step(desk.enter(ONE))
    ticket = desk.enter(ONE, timeout_ms=1000)
    assert desk.sleeps_until(ticket) == 940
    assert desk.at(940).asks(ticket)
    assert desk.asks(desk.enter(ONE, timeout_ms=0))


def test_a_line_that_has_cleared_forgets_its_denial(desk):
    first = desk.try_once((ONE, 1, 1))
    bystander = desk.enter(ONE)
    desk.at(1000).step(first)
    desk.answer(first, (ONE, 1, 0))
    assert desk.asks(desk.enter(ONE, timeout_ms=0))
    desk.room.leave(bystander)


# Crowds


def test_a_shared_limit_is_shared_fairly_among_users():
    crowd, shared = Crowd(), Limit("shared", "10/minute")
    for user in range(10):
        crowd.keep_acquiring(user, shared, Limit("user", "100/minute").per(user))
    crowd.run(400_000)
    assert Counter(crowd.granted()) == dict.fromkeys(range(10), 7)


def test_a_caller_that_needs_two_busy_buckets_is_not_starved():
    crowd, left, right = Crowd(), Limit("left", "1/second"), Limit("right", "1/second")
    for _ in range(3):
        crowd.keep_acquiring("left", left)
        crowd.keep_acquiring("right", right, at=500)
    crowd.acquire("both", left, right, at=700)
    crowd.run(20_000)
    [at_ms] = [at_ms for at_ms, name, _ in crowd.ends if name == "both"]
    assert 4000 < at_ms < 7000
    assert len(crowd.granted()) >= 38


@pytest.mark.parametrize(("rate", "keeps"), [("1/second", True), ("1/400ms", False)])
def test_after_three_moves_a_waiter_keeps_its_place_through_a_short_wait(desk, rate, keeps):
    left, right = Limit("left", rate), Limit("right", "1/second")
    waiter = desk.try_once((left, 1, 1), (right, 0, 0))
    desk.step(waiter)
    kept = []
    for limit, other in [(right, left), (left, right)] * 2:
        # Just before the wait ends, a later call finds the other bucket empty for a while.
        ends = desk.sleeps_until(waiter)
        desk.room.leave(desk.at(ends - 100).try_once((limit, 1, 1), timeout_ms=0))
        desk.at(ends).step(waiter)
        probe = desk.enter(other)
        kept.append(not desk.asks(probe))
        desk.room.leave(probe)
        if len(kept) == 3:
            break
    assert kept == [False, False, keeps]


# Calls that stay outside


def test_a_cancelled_try_leaves_the_others_tokens_counted(desk):
    first, second = desk.enter(TEN.cost(2)), desk.enter(TEN.cost(7))
    assert desk.asks(first) and desk.asks(second)
    desk.room.leave(first)
    assert not desk.asks(desk.enter(TEN.cost(4)))


def test_a_waiter_is_given_its_own_denial_rather_than_its_lines(desk):
    ticket = desk.try_once((TEN, 10, 1), (USER, 1, 1), timeout_ms=1000)
    desk.room._reserve(USER)
    desk.room._note_payment(USER, reply((USER, 1, 1)), now_ms=START)
    assert desk.at(1000).step(ticket).denial.denied_by == (TEN, USER)


def test_a_debt_shares_its_line_with_a_waiter_that_came_first(desk):
    ticket = desk.enter(TEN)
    desk.room._reserve(TEN)
    desk.room._release(TEN)
    desk.room.leave(ticket)
    assert desk.room.is_empty


@pytest.mark.parametrize("entries", [[], [(TEN, 0, 0)]])
def test_a_line_that_did_not_deny_does_not_explain_a_denial(desk, entries):
    ticket = desk.enter(TEN, DATABASE)
    assert desk.asks(ticket)
    desk.room.decided(ticket, replace(reply(*entries), success=False), now_ms=START)
    assert desk.sleeps_until(ticket) == 250
