"""Signal handlers and finalizers, which can raise or call the client between any two lines."""

import pytest

from ratelimitly.local import LocalCluster
from tests.support.programs import kind_for, run_forked

LANE, KEEPER, BATCHED = {}, {"max_in_flight": 2}, {"report_delay_ms": 5}
MEMORY = {"auth_key": "memory://"}


@pytest.fixture
def cluster():
    with LocalCluster(replicas=1) as cluster:
        yield cluster


def call_in_faults(program, *arguments):
    from tests.adapters.runtimes import faults

    getattr(faults, program)(*arguments)


def run(program, *arguments, cluster):
    kind = "gevent" if "gevent" in arguments else "plain"
    printed = run_forked(call_in_faults, program, *arguments, cluster=cluster, kind=kind)
    return list(map(int, printed.split()))


SYNC_CLIENTS = [
    ("blocking", LANE),
    ("blocking", KEEPER),
    ("blocking", MEMORY),
    ("gevent", LANE),
    ("gevent", MEMORY),
]


@pytest.mark.parametrize(("runtime", "options"), SYNC_CLIENTS, ids=str)
def test_a_handlers_exception_reaches_the_caller(cluster, runtime, options):
    assert run("interrupt_at_random", runtime, 200, options, cluster=cluster) == [50] * 4


@pytest.mark.parametrize(("runtime", "options"), SYNC_CLIENTS, ids=str)
def test_a_handlers_call_never_hangs_and_no_count_is_lost(cluster, runtime, options):
    [answered] = run("call_at_random", runtime, 200, options, cluster=cluster)
    assert answered > 10


@pytest.mark.parametrize("runtime", ["blocking", "gevent"])
def test_on_redis_too(cluster, runtime, redis_url):
    options = {"auth_key": redis_url}
    assert run("call_at_random", runtime, 200, options, cluster=cluster)[0] > 10
    assert run("interrupt_at_random", runtime, 200, options, cluster=cluster) == [50] * 4


def test_time_limits_cost_the_stand_in_none_of_its_counts(cluster):
    [served] = run("time_out_a_stand_in", 300, cluster=cluster)
    assert 1 <= served <= 5  # a grant may be interrupted on its way to the caller


def collect_garbage_that_calls(runtime):
    import gc

    from tests.adapters.runtimes.faults import ROOMY, new_client, settle

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            answers.append(client.check_rate_limit([ROOMY])[1])

    client, answers = new_client(runtime), []
    gc.set_threshold(17)
    for _ in range(300):
        Garbage()
        assert client.check(ROOMY)
    # Another thread may be collecting still.
    settle(lambda: gc.collect() + 1 and len(answers) == 300)
    print(len(answers), sum(map(bool, answers)) > 150)  # the rest landed in critical sections


@pytest.mark.parametrize("runtime", ["blocking", "gevent"])
def test_a_finalizers_call_never_hangs(cluster, runtime):
    assert (
        run_forked(collect_garbage_that_calls, runtime, cluster=cluster, kind=kind_for(runtime))
        == "300 True\n"
    )


def call_from_an_argument(runtime):
    from tests.adapters.runtimes.faults import ROOMY, new_client

    def resources():
        yield from [ROOMY] * client.check(ROOMY).granted

    client = new_client(runtime)
    print(client.check_rate_limit(resources())[1].resources[0].actual_rate)


@pytest.mark.parametrize("runtime", ["blocking", "gevent"])
def test_a_generator_among_the_arguments_may_call_the_client(cluster, runtime):
    assert (
        run_forked(call_from_an_argument, runtime, cluster=cluster, kind=kind_for(runtime)) == "2\n"
    )


def acquire_in_a_handler(runtime):
    import signal

    from ratelimitly import Limit
    from tests.adapters.runtimes.faults import new_client

    client, limit = new_client(runtime), Limit("api", "1/300ms")
    client.check(limit)
    signal.signal(signal.SIGALRM, lambda *_: print("inner", client.acquire(limit).granted))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    print("outer", client.acquire(limit, timeout=20).granted)


@pytest.mark.parametrize("runtime", ["blocking", "gevent"])
def test_a_handler_does_not_wait_behind_the_acquire_that_it_interrupts(cluster, runtime):
    printed = run_forked(acquire_in_a_handler, runtime, cluster=cluster, kind=kind_for(runtime))
    assert sorted(printed.splitlines()) == ["inner True", "outer True"]


def call_from_the_first_lookup():
    from tests.adapters.runtimes.faults import ROOMY, known_endpoints, new_client

    def resolver(name):
        if not answers:
            answers.append(None)
            answers.append(client.check(ROOMY))  # as a finalizer on this thread might
        return endpoints

    answers, endpoints = [], known_endpoints()
    client = new_client("blocking", resolver=resolver, dns_wait_ms=30_000)
    print(client.check(ROOMY).granted, answers[1].granted, client.statistics().granted)


def test_a_call_on_the_lookups_own_thread_does_not_wait_for_that_lookup(cluster):
    assert run_forked(call_from_the_first_lookup, cluster=cluster) == "True True 2\n"


def report_at_exit(options):
    import sys
    import time

    from tests.adapters.runtimes.faults import DATABASE, new_client

    class Reporter:
        def __del__(self, write=sys.stdout.write, guard=DATABASE):
            write(str(self.client.report(guard, 1)))

    reporter = sys.modules["__main__"].reporter = Reporter()
    reporter.client = new_client("blocking", dns_refresh_interval_ms=1, **options)
    reporter.client.warm_up()
    time.sleep(0.05)


@pytest.mark.parametrize("options", [LANE, KEEPER, BATCHED], ids=str)
def test_a_report_from_a_finalizer_at_exit_lets_the_process_end(cluster, options):
    assert run_forked(report_at_exit, options, cluster=cluster, tears_down=True) == "True"
