"""What only gevent brings: killed greenlets, late patching and one hub for each thread."""

import sys

import pytest

from tests.support.programs import run_alone, run_forked

patched_or_not = pytest.mark.parametrize(
    "kind", ["gevent", "patched"], ids=["unpatched", "patched"]
)


def kill_greenlets():
    import gevent

    from ratelimitly.gevent import Client
    from tests.adapters.conformance.world import ORDERS, PATIENT, Tap

    tap = Tap(lambda sent: "lose")
    with Client(policy=PATIENT, max_in_flight=2, socket_factory=tap) as client:
        client.warm_up()
        crowd = [gevent.spawn(client.check, ORDERS) for _ in range(50)]
        while client.statistics().requests < 50:
            gevent.sleep(0.001)
        gevent.sleep(0.01)
        gevent.killall(crowd)
        assert client.statistics().cancelled == 50
        assert len(tap.sent) == 6

        tap.on_send = lambda sent: None
        for steps in range(50):
            victim, bystander = (gevent.spawn(client.check, ORDERS) for _ in range(2))
            gevent.sleep(steps % 10 * 0.0001)
            victim.kill()
            assert bystander.get()
        assert (client.statistics().in_flight, client.statistics().queued) == (0, 0)
    assert gevent.wait(timeout=1), "a timer or a watcher outlived the client"


@patched_or_not
def test_a_killed_greenlet_sends_no_more_and_disturbs_no_other(cluster, kind):
    run_forked(kill_greenlets, cluster=cluster, kind=kind)


def patch_late(module, used_before):
    import importlib
    import warnings

    from tests.adapters.conformance.world import ORDERS, PATIENT

    client = importlib.import_module(module).Client(policy=PATIENT)
    if used_before:
        assert client.check(ORDERS)

    import gevent
    from gevent import monkey

    with warnings.catch_warnings(action="ignore"):  # about ssl, which dnspython has imported
        monkey.patch_all()
    callers = [gevent.spawn(client.check, ORDERS) for _ in range(20)]
    most_in_flight = 0
    while not all(caller.ready() for caller in callers):
        gevent.sleep(0.001)
        most_in_flight = max(most_in_flight, client.statistics().in_flight)
    assert all(caller.get() for caller in callers)
    assert most_in_flight > 1, "the hub was blocked, or the calls ran one after another"


@pytest.mark.parametrize("used_before", [False, True], ids=["unused", "used"])
@pytest.mark.parametrize("module", ["ratelimitly.blocking", "ratelimitly.gevent"])
def test_pitfall_gevent_patches_after_the_client_was_made(cluster, module, used_before):
    cluster.replicas[0].delay(250)
    run_forked(patch_late, module, used_before, cluster=cluster)


def use_from_two_threads():
    from concurrent.futures import ThreadPoolExecutor

    from ratelimitly.gevent import Client
    from tests.adapters.conformance.world import ORDERS, PATIENT

    with ThreadPoolExecutor(1) as pool:
        with Client(policy=PATIENT) as client:
            assert client.check(ORDERS)
            print(pool.submit(client.check, ORDERS).exception())
            assert client.check(ORDERS)
        print(pool.submit(client.check_rate_limit, [ORDERS]).result())
        print(client.check_rate_limit([ORDERS]))


def test_a_second_threads_hub_is_refused(cluster):
    refusal, *after_close = run_forked(
        use_from_two_threads, cluster=cluster, kind="gevent"
    ).splitlines()
    assert "another thread's hub" in refusal
    assert after_close == ["(-6, None)"] * 2


def look_up_with_a_busy_thread_pool():
    import os

    import gevent

    from ratelimitly.gevent import Client
    from tests.adapters.conformance.world import ORDERS, PATIENT, native_sleep

    pool = gevent.get_hub().threadpool
    for _ in range(pool.maxsize):
        pool.spawn(native_sleep, 30)
    descriptors = []
    for _ in range(12):
        with Client(policy=PATIENT) as client:
            assert client.check(ORDERS)
        descriptors.append(len(os.listdir("/dev/fd")))
    assert descriptors[-1] < descriptors[0] + 6, descriptors


@patched_or_not
def test_lookups_neither_wait_for_the_hubs_thread_pool_nor_leak(cluster, kind):
    run_forked(look_up_with_a_busy_thread_pool, cluster=cluster, kind=kind)


def interrupt_at_random(interrupts):
    import logging
    import os
    import random
    import signal
    import sys
    import threading
    import time

    import gevent

    from ratelimitly import default_request_policy
    from ratelimitly.gevent import Client
    from tests.adapters.conformance.world import ORDERS

    def keep_calling():
        while not stop:
            statuses.add(client.check_rate_limit([ORDERS])[0])

    def send_signals():
        while armed.acquire():
            time.sleep(random.uniform(0, 0.002))
            os.kill(os.getpid(), signal.SIGINT)

    logging.disable()
    sys.setswitchinterval(0.0001)
    gevent.get_hub().exception_stream = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    client = Client(policy=default_request_policy(unit_ms=600))
    client.warm_up()
    stop, statuses, armed, callers = False, set(), threading.Semaphore(0), []
    threading.Thread(target=send_signals, daemon=True).start()
    for _ in range(interrupts):
        callers = [caller for caller in callers if not caller.dead]
        callers += [gevent.spawn(keep_calling) for _ in range(4 - len(callers))]
        try:
            gevent.sleep(0.005)
            armed.release()
            gevent.sleep(1)
        except KeyboardInterrupt:
            pass
    stop = True
    gevent.joinall(callers, timeout=5)
    assert all(caller.dead for caller in callers), "a caller hangs"
    assert statuses <= {0, -2}
    assert client.check(ORDERS)


def test_sigint_at_random_moments_hangs_no_greenlet(cluster):
    run_forked(interrupt_at_random, 60, cluster=cluster, kind="gevent")


def wait_for_ever_for_a_lookup():
    from math import inf

    from ratelimitly.discovery import discover_server_endpoints
    from ratelimitly.gevent import Client
    from tests.adapters.conformance.world import ORDERS, PATIENT, native_sleep

    def slowly(name):
        native_sleep(0.2)
        return discover_server_endpoints(name)

    with Client(policy=PATIENT, resolver=slowly, dns_wait_ms=inf) as client:
        print(client.check(ORDERS).granted)


def test_the_hub_waits_for_a_lookup_that_has_no_time_limit(cluster):
    assert run_forked(wait_for_ever_for_a_lookup, cluster=cluster, kind="gevent") == "True\n"


def exit_around_a_lookup(patched, moment):
    from gevent import monkey

    if patched:
        monkey.patch_all()
    import atexit
    import logging
    import sys

    import gevent.hub

    # Registered first, so that it runs after the library's handler.
    atexit.register(lambda: print(sum(map(is_in_a_hub, sys._current_frames().values()))))

    from ratelimitly import Guard
    from ratelimitly.gevent import Client

    native_sleep = monkey.get_original("time", "sleep")

    def is_in_a_hub(frame):
        return frame is not None and (
            frame.f_code.co_qualname.endswith(("Hub.run", "Hub.destroy"))
            or is_in_a_hub(frame.f_back)
        )

    class SlowHub(gevent.hub.Hub):
        def destroy(self):
            reached.append("after")
            native_sleep(0.05)
            super().destroy()

    def resolver(_):
        reached.append("during")
        gevent.sleep(30 if moment == "during" else 0)
        return []

    logging.disable()  # the warning that there are no servers
    reached = []
    gevent.get_hub()
    gevent.hub.set_default_hub_class(SlowHub)
    client = Client(resolver=resolver)
    client.report(Guard("database", 50), 1)
    while moment not in reached:
        native_sleep(0.001)


@patched_or_not
@pytest.mark.parametrize("moment", ["during", "after"])
def test_no_lookup_is_left_in_its_hub_at_exit(cluster, kind, moment):
    """CPython would unwind that thread through greenlet's code, which crashes now and then."""
    assert run_alone(exit_around_a_lookup, kind == "patched", moment, cluster=cluster) == "0\n"


def check_from_a_late_exit_handler():
    from gevent import monkey

    monkey.patch_all()
    import atexit

    atexit.register(lambda: print(bool(Client(policy=PATIENT).check(ORDERS))))

    from ratelimitly.gevent import Client
    from tests.adapters.conformance.world import ORDERS, PATIENT


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="no thread starts at exit")
def test_an_exit_handler_that_runs_after_ours_can_still_look_servers_up(cluster):
    assert run_alone(check_from_a_late_exit_handler, cluster=cluster) == "True\n"
