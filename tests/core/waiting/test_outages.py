"""Waiters that outlast outages, and tokens that come back early."""

from math import inf

import pytest

from ratelimitly_core import Guard, Limit

from .bench import HORIZON_MS, START, Desk

API, SHARED = Limit("api", "10/10s"), Limit("shared", "100/10s")


@pytest.fixture
def desk():
    return Desk()


def meet_outage(desk, ticket):
    assert desk.asks(ticket)
    return desk.room.undecided(ticket, now_ms=START + desk.time)


def patient(desk, *items, **options):
    return desk.enter(*items, outlasts_outages=True, **options)


def test_one_waiter_at_a_time_probes_an_outage_and_an_answer_ends_it(desk):
    first, second, third = (patient(desk, API) for _ in range(3))
    assert meet_outage(desk, first)
    assert [desk.sleeps_until(each) for each in (second, first, third)] == [inf, 250, inf]
    assert desk.at(250).asks(first) and not desk.asks(second)
    desk.answer(first, (API, 1, 0))
    assert second in desk.woken() and desk.asks(second) and desk.asks(third)


def test_waiters_with_limits_of_their_own_stay_in_order_behind_the_one_they_share(desk):
    first, second = (patient(desk, API.per(user), SHARED) for user in "ab")
    assert meet_outage(desk, first)
    assert not desk.at(250).asks(second) and desk.asks(first)


def test_a_waiter_without_a_line_pauses_by_itself(desk):
    ticket = patient(desk, API.cost(0))
    assert meet_outage(desk, ticket) and desk.sleeps_until(ticket) == 250


def test_an_outage_wakes_the_whole_line_once_so_that_the_impatient_can_fail(desk):
    first = desk.try_once((API, 10, 1), outlasts_outages=True)
    second, impatient = patient(desk, API), desk.enter(API)
    assert not desk.asks(second) and not desk.asks(impatient)
    assert meet_outage(desk.at(1000), first)
    assert desk.woken() == [second, impatient] and desk.asks(impatient)
    desk.room.leave(impatient, no_decision=True)
    third = patient(desk, API)
    assert not desk.asks(third)
    assert meet_outage(desk.at(1250), first) and third not in desk.woken()


def test_a_denial_from_before_an_outage_never_ends_a_wait(desk):
    first = desk.try_once((API, 10, 1), outlasts_outages=True, timeout_ms=2000)
    second = patient(desk, API, timeout_ms=1100)
    assert not desk.asks(second) and meet_outage(desk.at(1000), first)
    assert desk.at(1100).asks(second)


@pytest.mark.parametrize(("early_ms", "goes_on"), [(1, True), (0, False)])
def test_a_waiter_without_time_for_another_try_leaves_and_the_next_asks(desk, early_ms, goes_on):
    first, second = desk.try_once((API, 10, 1), timeout_ms=500), desk.enter(API)
    assert desk.at(500 - HORIZON_MS).asks(first)
    assert desk.room.undecided(first, now_ms=START + desk.time - early_ms) is goes_on
    assert desk.asks(second)
    desk.room.leave(second)
    assert desk.room.is_empty is not goes_on


def test_tokens_that_return_early_wake_the_first_in_their_line(desk):
    database = Guard("database", 50)
    firsts = [desk.try_once(each) for each in ((API, 10, 1), (SHARED, 100, 1), (database, 60))]
    assert not desk.asks(desk.enter(API))
    desk.woken()
    desk.room.tokens_returned([API, API.per("nobody")])
    assert desk.woken() == firsts[:1] and not desk.asks(firsts[1])
    desk.room.tokens_returned()
    assert desk.woken() == firsts and all(desk.asks(each) for each in firsts)


def test_a_waiter_that_gives_up_knows_how_long_its_own_tokens_are_away(desk):
    desk.try_once((API.cost(10), 10, 0))
    ticket = desk.at(4000).try_once((API, 10, 1), timeout_ms=0)
    assert desk.step(ticket).denial.retry_after == 6
