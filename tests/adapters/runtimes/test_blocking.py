"""What only the blocking client faces: threads, signals and finalizers."""

import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimitly import Guard, Limit, TimedOut
from ratelimitly.blocking import Client
from tests.adapters.conformance.world import ORDERS, Tap
from tests.support.programs import run_alone, run_forked


def test_threads_drain_one_bucket_exactly(settings):
    limit = Limit("orders", "400/hour")
    with Client(**settings) as client, ThreadPoolExecutor(16) as pool:
        decisions = list(pool.map(lambda _: client.check(limit), range(600)))
    assert sorted(each.limits[0].used for each in decisions if each) == list(range(1, 401))


def test_a_lone_caller_needs_no_thread(settings):
    with Client(**settings) as client:
        client.warm_up()
        for thread in threading.enumerate():
            if thread.name == "ratelimitly-lookup":
                thread.join(5)
        before = set(threading.enumerate())
        assert client.check(ORDERS)
        assert set(threading.enumerate()) <= before


def interrupt_at_random(signal_name, bystander_count):
    import collections
    import logging
    import os
    import random
    import signal
    import sys
    import threading
    import time

    from ratelimitly import Guard, Limit, default_request_policy
    from ratelimitly.blocking import Client

    def stand_by():
        while not stop:
            statuses[client.check_rate_limit([limit])[0]] += 1

    def send_signals():
        while armed.acquire() and not stop:
            time.sleep(random.uniform(0, 0.001))
            os.kill(os.getpid(), getattr(signal, signal_name))

    logging.disable()
    sys.setswitchinterval(0.0001)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    limit, guard = Limit("orders", "10000000/minute"), Guard("database", 50)
    client = Client(policy=default_request_policy(unit_ms=600))
    client.warm_up()
    stop, statuses, armed = False, collections.Counter(), threading.Semaphore(0)
    threads = [threading.Thread(target=stand_by, daemon=True) for _ in range(bystander_count)]
    for thread in [*threads, threading.Thread(target=send_signals, daemon=True)]:
        thread.start()
    while bystander_count and statuses[0] < 50:
        client.check(limit)
    interrupts = 0
    while interrupts < 200:
        try:
            armed.release()
            while True:  # so a signal that is swallowed is a hang
                client.check_rate_limit([limit])
                client.report(guard, 1)
        except (KeyboardInterrupt, SystemExit):
            interrupts += 1
    stop = True
    for thread in threads:
        thread.join()
    assert client.check(limit)
    assert (client.statistics().in_flight, client.statistics().queued) == (0, 0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print(sorted(statuses))


def test_sigint_at_random_moments_leaves_a_lone_callers_client_sound(cluster):
    assert run_forked(interrupt_at_random, "SIGINT", 0, cluster=cluster) == "[]\n"


def test_a_sigterm_handler_that_exits_hangs_no_thread(cluster):
    printed = run_forked(interrupt_at_random, "SIGTERM", 3, cluster=cluster, tears_down=True)
    assert printed in ("[0]\n", "[-2, 0]\n")


def close_in_a_signal_handler():
    import signal

    from ratelimitly import RCLIENT_ERR_CONFIG, Limit, default_request_policy
    from ratelimitly.blocking import Client
    from tests.adapters.conformance.world import Tap

    def in_the_send(sent):
        signal.raise_signal(signal.SIGALRM)

    def in_the_wait(sent):
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    signal.signal(signal.SIGALRM, lambda *_: client.close())
    for on_send in (in_the_send, in_the_wait):
        client = Client(policy=default_request_policy(unit_ms=600), socket_factory=Tap(on_send))
        client.warm_up()
        assert client.check_rate_limit([Limit("orders", "1/s")])[0] == RCLIENT_ERR_CONFIG


def test_a_signal_handler_can_close_the_client_under_its_own_threads_call(cluster, muted):
    run_forked(close_in_a_signal_handler, cluster=cluster)


@pytest.mark.timeout(20)
def test_a_log_handler_may_use_the_client(settings, muted):
    """As one does that limits the rate of its own alerts."""
    decisions = []
    handler = logging.Handler()
    handler.emit = lambda record: decisions.append(client.check())
    logger = logging.getLogger("ratelimitly")
    logger.addHandler(handler)
    try:
        with Client(**settings) as client, pytest.raises(TimedOut):
            client.check(ORDERS, timeout=0.05)
    finally:
        logger.removeHandler(handler)
    assert [each.granted for each in decisions] == [True]


def run_out_of_descriptors():
    import logging
    import resource

    from ratelimitly import RCLIENT_ERR_IO, Guard, Limit, SendFailed, default_request_policy
    from ratelimitly.blocking import Client

    logging.disable()
    limit, guard = Limit("orders", "9/s"), Guard("database", 50)
    client = Client(policy=default_request_policy(unit_ms=600))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    assert client.check_rate_limit([limit]) == (RCLIENT_ERR_IO, None)
    assert client.report_latency([guard.sample(1)]) == RCLIENT_ERR_IO
    assert client.report(guard, 1) is False
    try:
        client.check(limit)
    except SendFailed:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        print(client.check(limit).granted)


def test_running_out_of_descriptors_is_an_io_error_that_passes(cluster):
    assert run_alone(run_out_of_descriptors, cluster=cluster) == "True\n"


def test_a_dropped_client_closes_its_socket(settings):
    tap = Tap()
    assert Client(**settings, socket_factory=tap).check(ORDERS)
    gc.collect()
    give_up = time.monotonic() + 5
    while tap.open_count and time.monotonic() < give_up:
        time.sleep(0.01)
    assert tap.open_count == 0


def test_batching_reports_starts_no_thread_for_each_call(settings, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self), start(self)))
    with Client(**settings, report_delay_ms=60_000) as client:
        client.report(Guard("database", 50), 1)
        assert all(client.check(ORDERS) for _ in range(50))
    assert sorted(each.name for each in started) == ["ratelimitly-lookup", "ratelimitly-reports"]
