"""The steps of `acquire`, with each test as their runner, their store and their clock."""

from math import inf
from threading import Event

import pytest

from ratelimitly._lock import Lock
from ratelimitly_core import ClientClosed, Decision, Denied, Guard, Limit, TimedOut
from ratelimitly_core.waiting import WaitingRoom
from ratelimitly_core.waiting.acquire import AcquireCall, AcquireQueue

from .bench import HORIZON_MS, START, reply, split

API, DATABASE = Limit("api", "1/10s"), Guard("database", 50)
GRANT, DENIAL = (Decision(reply((API, 1, deficit)), [API]) for deficit in (0, 1))


class Client:
    def __init__(self):
        self.time = 0
        self.queue = AcquireQueue(
            lambda: WaitingRoom(random_bytes=bytes),
            Lock(),
            lambda: START + self.time,
            Event,
            Event.set,
        )

    def acquire(self, *items, timeout_ms=None, on_no_decision="fail", caller=None):
        query = (*split(items or [API]), "label", timeout_ms)
        call = AcquireCall(query, on_no_decision, caller, HORIZON_MS, START + self.time)
        return Waiter(self.queue, call)

    def break_a_step(self):
        with pytest.raises(ZeroDivisionError):
            self.queue.step(divmod, 1, 0)

    @property
    def is_idle(self):
        return self.queue.room.is_empty and not self.queue.callers


class Waiter:
    """It is asking `query`, or sleeping for `seconds` on `signal`, or it has its `result`."""

    def __init__(self, queue, call):
        self.steps = queue.acquire(call, self._take, self._sleep)
        self.resume()

    def resume(self, answer=None):
        self.query = self.signal = self.seconds = self.result = None
        try:
            step = self.steps.throw if isinstance(answer, Exception) else self.steps.send
            step(answer)()
        except StopIteration as end:
            self.result = end.value
        return self

    def _take(self, query):
        self.query = query

    def _sleep(self, signal, seconds):
        self.signal, self.seconds = signal, seconds


@pytest.fixture
def client():
    return Client()


@pytest.mark.parametrize(("timeout_ms", "left_ms"), [(None, None), (0, None), (500, 500)])
def test_a_lone_call_asks_at_once_and_leaves_nothing_behind(client, timeout_ms, left_ms):
    waiter = client.acquire(API, DATABASE, timeout_ms=timeout_ms, caller="thread")
    assert waiter.query == ([API], [DATABASE], "label", left_ms)
    assert client.queue.callers == {"thread"}
    assert waiter.resume(GRANT).result is GRANT
    assert client.is_idle


def test_a_denied_call_sleeps_until_the_token_returns(client):
    client.acquire().resume(GRANT)
    client.time = 4000
    waiter = client.acquire()
    client.time = 9999.5
    assert waiter.resume(DENIAL).seconds == 0.0005
    client.time = 10_000
    assert waiter.resume().query and waiter.resume(GRANT).result is GRANT


def test_a_call_whose_time_is_up_raises_the_last_denial(client):
    waiter = client.acquire(timeout_ms=500, caller="thread").resume(DENIAL)
    assert waiter.seconds == (500 - HORIZON_MS) / 1000, "it wakes in time for a last try"
    client.time = 500
    with pytest.raises(Denied) as raised:
        waiter.resume()
    assert raised.value.decision.denied_by == (API,)
    assert client.is_idle


def test_a_call_waits_behind_a_guard_that_denied_another(client):
    denial = Decision(reply((DATABASE, 60)))
    first = client.acquire(DATABASE).resume(denial)
    assert first.seconds < inf == client.acquire(DATABASE).seconds


def test_a_cancelled_call_wakes_the_next_alone(client):
    first, second, third = (client.acquire(caller=name) for name in "abc")
    assert (second.seconds, third.seconds) == (inf, inf)
    first.steps.close()
    assert second.signal.is_set() and not third.signal.is_set()
    assert client.queue.callers == {"b", "c"}
    assert second.resume().query


@pytest.mark.parametrize(("choice", "error"), [("fail", TimedOut), ("wait", ClientClosed)])
def test_no_decision_ends_a_call_and_lets_the_next_find_out_at_once(client, choice, error):
    first, second = client.acquire(on_no_decision=choice).resume(DENIAL), client.acquire()
    client.time = 10_000
    with pytest.raises(error):
        first.resume().resume(error())
    assert second.signal.is_set() and second.resume().query


def test_no_decision_outdates_a_denial_that_others_are_waiting_out(client):
    first, second = client.acquire(timeout_ms=500).resume(DENIAL), client.acquire()
    client.time = 500 - HORIZON_MS
    with pytest.raises(TimedOut):
        first.resume().resume(TimedOut())
    assert second.resume().query


def test_a_call_that_waits_out_an_outage_keeps_its_turn_while_it_has_time(client):
    first = client.acquire(timeout_ms=1000, on_no_decision="wait")
    second = client.acquire(on_no_decision="wait")
    assert first.resume(TimedOut()).seconds == 0.25
    client.time = 250
    assert second.resume().seconds == inf
    assert first.resume().query[3] == 750
    client.time = 1000
    with pytest.raises(TimedOut):
        first.resume(TimedOut())
    assert second.signal.is_set() and second.resume().query


def test_closing_wakes_every_sleeper_to_fail(client):
    asking, *sleepers = (client.acquire() for _ in range(3))
    assert client.queue.closed is False
    client.queue.close()
    assert all(each.signal.is_set() for each in sleepers)
    for each in sleepers:
        with pytest.raises(ClientClosed):
            each.resume()
    assert asking.resume(GRANT).result is GRANT


def test_a_cost_that_can_never_fit_disturbs_nobody(client):
    waiter, room = client.acquire().resume(DENIAL), client.queue.room
    with pytest.raises(ValueError, match="above the limit"):
        client.acquire(API.cost(2), caller="thread")
    assert client.queue.room is room and not waiter.signal.is_set()
    assert not client.queue.callers


def test_after_a_broken_step_calls_keep_their_order_and_their_deadlines_in_a_new_room(client):
    rooms = [client.queue.room]
    client.queue.on_new_room = lambda: rooms.append(client.queue.room)
    first = client.acquire(timeout_ms=5000, caller="a").resume(DENIAL)
    second = client.acquire()
    client.time = 100
    client.break_a_step()
    assert len(set(rooms)) == 2 and client.queue.callers == {"a"}
    assert first.signal.is_set() and second.signal.is_set()
    assert first.resume().query[3] == 4900
    assert second.resume().seconds == inf


@pytest.mark.parametrize("answer", [GRANT, DENIAL, TimedOut()], ids=["grant", "denial", "none"])
def test_a_call_that_asked_from_an_earlier_room_keeps_a_grant_and_else_asks_again(client, answer):
    waiter = client.acquire(on_no_decision="wait")
    client.break_a_step()
    if answer is not GRANT:
        assert waiter.resume(answer).query
    assert waiter.resume(GRANT).result is GRANT
    assert client.is_idle
