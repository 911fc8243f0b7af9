"""Fork, and the interpreter's exit."""

import sysconfig

import pytest

from tests.adapters.conformance.world import Stopwatch
from tests.support.programs import kind_for, run_forked


def fork_and_share_a_client(runtime_name, with_hooks):
    import ctypes
    import os
    import signal
    import traceback
    import warnings
    from contextlib import suppress

    from ratelimitly import RCLIENT_ERR_CONFIG, Guard
    from tests.adapters.conformance.runtimes import RUNTIMES
    from tests.adapters.conformance.world import ORDERS, PATIENT, Tap, native_sleep

    async def use(name, count):
        for used in range(1, count + 1):
            assert (await client.check(ORDERS.per(name))).limits[0].used == used
        return tap.sent[-1].source_port

    def fork(child):
        # uWSGI forks from C, and need not tell Python.
        pid = os.fork() if with_hooks else ctypes.PyDLL(None).fork()
        if pid == 0:
            signal.alarm(20)
            try:
                child()
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        return pid

    def work():
        assert client.statistics().requests == 0
        assert runtime.run(use(os.getpid(), 20)) != parents_port
        runtime.run(client.aclose())
        print("worked", flush=True)

    def only_close():
        client.statistics()
        client.close()
        assert runtime.run(client.check_rate_limit([ORDERS])) == (RCLIENT_ERR_CONFIG, None)

    warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
    runtime, tap = RUNTIMES[runtime_name](), Tap()
    client = runtime.new_client(policy=PATIENT, socket_factory=tap, report_delay_ms=60_000)
    parents_port = runtime.run(use("before", 1))
    runtime.run(client.report(Guard("database", 50), 1))
    native_sleep(0.1)  # a fork without hooks is safe only while no other thread wants the GIL
    children = [fork(child) for child in (work, work, only_close)]
    runtime.run(use("during", 20))
    for pid in children:
        with suppress(ChildProcessError):  # gevent reaps a child that it wasn't told of
            assert os.waitpid(pid, 0)[1] == 0
    runtime.run(use("after", 5))
    runtime.run(client.aclose())


@pytest.mark.parametrize("with_hooks", [True, False], ids=["hooks", "no_hooks"])
@pytest.mark.parametrize("runtime", ["blocking", "asyncio", "gevent", "gevent_patched"])
def test_pitfall_a_client_made_before_fork(cluster, runtime, with_hooks):
    if not with_hooks and sysconfig.get_config_var("Py_GIL_DISABLED"):
        pytest.skip("free-threaded CPython itself crashes after a fork that it isn't told of")
    kind = kind_for(runtime)
    printed = run_forked(fork_and_share_a_client, runtime, with_hooks, cluster=cluster, kind=kind)
    assert printed.count("worked") == 2
    assert cluster.replicas[0].statistics().samples == 1  # the parent's batch left only once


def fork_while_threads_call():
    import os
    import signal
    import threading
    import warnings

    from ratelimitly.blocking import Client
    from tests.adapters.conformance.world import ORDERS, PATIENT

    def keep_calling():
        while not stop:
            assert client.check(ORDERS)

    warnings.simplefilter("ignore", DeprecationWarning)
    client, stop = Client(policy=PATIENT), False
    client.warm_up()
    threads = [threading.Thread(target=keep_calling) for _ in range(3)]
    for thread in threads:
        thread.start()
    statuses = set()
    for _ in range(15):
        if (pid := os.fork()) == 0:
            signal.alarm(10)
            os._exit(-client.check_rate_limit([ORDERS])[0])
        statuses.add(os.waitpid(pid, 0)[1])
    stop = True
    print(statuses)


def test_a_fork_amid_other_threads_calls_inherits_no_held_lock(cluster):
    assert run_forked(fork_while_threads_call, cluster=cluster) == "{0}\n"


def start_after_fork(runtime_name):
    import os
    import warnings

    from tests.adapters.conformance.runtimes import RUNTIMES
    from tests.adapters.conformance.world import ORDERS, PATIENT

    async def main():
        async with client:
            print((await client.check(ORDERS)).limits[0].used, flush=True)

    runtime = RUNTIMES[runtime_name]()
    client = runtime.new_client(policy=PATIENT)
    warnings.simplefilter("ignore", DeprecationWarning)
    if pid := os.fork():
        os.waitpid(pid, 0)
    runtime.run(main())
    if not pid:
        os._exit(0)


@pytest.mark.parametrize("runtime", ["trio", "anyio_asyncio"])
def test_pitfall_a_client_made_before_fork_starts_in_each_process(cluster, runtime):
    assert run_forked(start_after_fork, runtime, cluster=cluster) == "1\n2\n"


def exit_with_a_lookup_hanging(runtime_name):
    import time

    from tests.adapters.conformance.runtimes import RUNTIMES

    async def main():
        async with runtime.new_client(resolver=lambda _: time.sleep(50)) as client:
            assert await runtime.cancel_after(0.1, client.warm_up())

    runtime = RUNTIMES[runtime_name]()
    runtime.run(main())


@pytest.mark.parametrize("runtime", ["blocking", "asyncio", "trio", "gevent", "gevent_patched"])
def test_a_hung_lookup_holds_up_neither_close_nor_exit(cluster, runtime):
    watch = Stopwatch()
    run_forked(
        exit_with_a_lookup_hanging,
        runtime,
        cluster=cluster,
        kind=kind_for(runtime),
        tears_down=True,
    )
    assert watch.seconds < 40


def fork_during_the_first_lookup():
    import os
    import threading
    import time
    import warnings

    from ratelimitly import Guard, Limit, default_request_policy
    from ratelimitly.blocking import Client
    from ratelimitly.discovery import discover_server_endpoints

    def hang_once(name):
        if not has_begun.is_set():
            has_begun.set()
            time.sleep(50)
        return discover_server_endpoints(name)

    warnings.simplefilter("ignore", DeprecationWarning)
    has_begun = threading.Event()
    client = Client(policy=default_request_policy(600), resolver=hang_once, report_delay_ms=60_000)
    client.report(Guard("database", 50), 1)  # returns at once, with the lookup under way
    has_begun.wait()
    if (pid := os.fork()) == 0:
        os._exit(-client.check_rate_limit([Limit("orders", "9/s")])[0])
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def test_a_fork_during_the_first_lookup_leaves_the_child_able_to_look_up(cluster):
    assert run_forked(fork_during_the_first_lookup, cluster=cluster) == "0\n"
