"""Many threads on one blocking client."""

import copy
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimitly import Shed, TimedOut
from ratelimitly.blocking import Client
from tests.adapters.conformance.world import ORDERS, Resolver, Stopwatch, Tap
from tests.adapters.runtimes.faults import descriptors, settle


def outcome_of(call):
    try:
        return call()
    except (Shed, TimedOut) as error:
        return type(error)


def test_500_threads_share_few_descriptors_one_lookup_and_one_count(settings, cluster):
    def call(number):
        start.wait()
        decision = client.check(ORDERS.per(number).cost(number + 1))
        most.append(descriptors())
        return decision.limits[0].used

    cluster.replicas[0].delay(100)
    before, most, start = descriptors(), [], threading.Barrier(500)
    resolver = Resolver(cluster.endpoints)
    options = {"resolver": resolver, "dns_wait_ms": 30_000, "max_queue_ms": 30_000}
    with Client(**settings, **options) as client, ThreadPoolExecutor(500) as pool:
        assert list(pool.map(call, range(500))) == list(range(1, 501))
        totals = client.statistics()
    assert (totals.requests, totals.granted, totals.in_flight, totals.queued) == (500, 500, 0, 0)
    assert (totals.lookups, resolver.calls) == (1, 1)
    # Each count can also see the listings that other threads have open.
    assert sorted(most)[250] - before < 64
    settle(lambda: descriptors() <= before)


def test_the_limits_on_flight_and_queue_hold_across_lanes(settings, muted):
    with (
        Client(**settings, max_in_flight=8, max_queued=5) as client,
        ThreadPoolExecutor(20) as pool,
    ):
        client.warm_up()
        calls = [pool.submit(outcome_of, lambda: client.check(ORDERS)) for _ in range(20)]
        settle(lambda: client.statistics().shed == 7)
        totals = client.statistics()
        assert (totals.in_flight, totals.queued, totals.window) == (8, 5, 8)
        assert [call.result() for call in calls].count(TimedOut) == 13


def test_a_thread_that_is_held_up_in_a_send_holds_up_no_other(settings, muted):
    """Beside threads that compute, every system call is such a hold-up."""
    is_sending, may_go_on = threading.Event(), threading.Event()

    def hold_the_first(sent):
        if not is_sending.is_set():
            is_sending.set()
            may_go_on.wait(3)

    with Client(**settings, socket_factory=Tap(hold_the_first)) as client:
        client.warm_up()
        held = threading.Thread(target=outcome_of, args=[lambda: client.check(ORDERS, timeout=0.1)])
        held.start()
        is_sending.wait()
        watch = Stopwatch()
        with pytest.raises(TimedOut):
            client.check(ORDERS, timeout=0.1)
        assert watch.seconds < 1.5
        may_go_on.set()
        held.join()


def test_the_background_thread_ends_when_it_has_nothing_to_do(settings):
    def keepers():
        return [each for each in threading.enumerate() if each.name == "ratelimitly-queue"]

    settle(lambda: not keepers())
    with Client(**settings, max_in_flight=1) as client:
        assert client.check(ORDERS)
        assert keepers()
        settle(lambda: not keepers())
        assert client.check(ORDERS)


def test_without_threads_a_call_is_made_by_its_caller(settings, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("ratelimitly._stores.service.background._LINGER_MS", 10)
    with Client(**settings, report_delay_ms=60_000, max_in_flight=1) as client:
        client.warm_up()
        settle(lambda: not client._store()._link._background_thread().is_at_work(), time.sleep)
        monkeypatch.setattr("_thread.start_new_thread", refuse)
        assert client.check(ORDERS)
        assert client.statistics().granted == 1


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_says_to_make_a_client_in_each_process(settings, duplicate):
    with pytest.raises(TypeError, match="make one in each process"):
        duplicate(Client(**settings))


@pytest.mark.parametrize(("seconds_for_each_send", "joins"), [(0, True), (0.01, False)])
def test_a_caller_joins_the_background_threads_crowd_only_while_it_keeps_up(
    settings, muted, monkeypatch, seconds_for_each_send, joins
):
    def note(sent):
        senders.append(threading.current_thread())
        time.sleep(seconds_for_each_send)

    if joins:  # a busy test machine must not count as a thread that computes
        monkeypatch.setattr("ratelimitly._stores.service.background._SLOW_JOB_MS", 60_000)
    monkeypatch.setattr("ratelimitly._stores.service.pool._MAX_LANES", 1)
    senders = []
    with Client(**settings, socket_factory=Tap(note)) as client, ThreadPoolExecutor(20) as pool:
        client.warm_up()
        [lane] = client._store()._link._lanes
        lane.loan["borrower"] = "somebody"
        for _ in range(20):
            pool.submit(outcome_of, lambda: client.check(ORDERS))
        settle(lambda: len(senders) >= 20)
        lane.loan.clear()
        assert outcome_of(lambda: client.check(ORDERS, timeout=0.2)) is TimedOut
        assert (threading.current_thread() not in senders) is joins
        client.close()  # or the others would wait out their horizon
