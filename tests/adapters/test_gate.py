import asyncio
import functools
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import formatdate

import anyio
import gevent
import pytest
import trio
import trio.testing

from ratelimitly import HeldBack
from ratelimitly._lock import STRATEGY_LOCK
from ratelimitly.embedding import AsyncRuntime, SyncRuntime
from ratelimitly.flow import AsyncGate, Gate
from ratelimitly_core import flow
from tests.adapters.test_flow import one_at_a_time
from tests.adapters.virtual import in_virtual_time
from tests.support.programs import run_forked

PATIENCE = 30


class Recorder:
    """A user's strategy, with Flink's four methods and a plain counter."""

    def __init__(self, most=1):
        self.most, self.in_flight, self.outcomes, self.latencies = most, 0, [], []

    def register_in_flight_request(self, request, now_ms):
        self.in_flight += 1

    def register_completed_request(self, result, now_ms):
        outcome = "failed" if result.failed_messages else "succeeded"
        self.outcomes.append("abandoned" if result.abandoned else outcome)
        self.latencies.append(result.latency_ms(now_ms))
        self.in_flight -= 1

    def should_block(self, request, now_ms):
        return self.in_flight >= self.most

    def get_max_batch_size(self, now_ms):
        return 1


def use(gate, timeout=PATIENCE):
    with gate.slot(timeout):
        return True


def until_waiting(gate, count):
    deadline = time.monotonic() + PATIENCE
    while len(gate._shared.wakers) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


# What counts as a failure


@pytest.mark.parametrize(
    ("rule", "error", "outcome"),
    [
        (Exception, KeyError(), "failed"),
        (Exception, KeyboardInterrupt(), "abandoned"),
        (Exception, gevent.GreenletExit(), "abandoned"),
        (OSError, KeyError(), "succeeded"),
        ((OSError, LookupError), KeyError(), "failed"),
        ([OSError], ExceptionGroup("", [KeyError(), TimeoutError()]), "failed"),
        (lambda error: error.args[0] >= 500, KeyError(503), "failed"),
        (lambda error: error.args[0] >= 500, KeyError(404), "succeeded"),
    ],
)
def test_the_user_says_which_exceptions_are_failures(rule, error, outcome):
    strategy = Recorder()
    with pytest.raises(type(error)), Gate(strategy, failed_if_raises=rule).slot():
        raise error
    assert strategy.outcomes == [outcome]


def test_a_decorator_judges_results_and_a_broken_predicate_frees_the_slot():
    strategy = Recorder()

    @Gate(strategy, failed_if_returns=lambda status: status >= 500).slot(timeout=0)
    def call(status):
        return status

    assert (call(200), call(status=503), call.__name__) == (200, 503, "call")
    with pytest.raises(TypeError):
        call(None)
    assert strategy.outcomes == ["succeeded", "failed", "abandoned"]


def test_what_the_block_says_outranks_how_it_ends():
    strategy = Recorder()
    gate = Gate(strategy)
    with gate.slot() as slot:
        slot.failed()
    with suppress(KeyError), gate.slot() as slot:
        slot.abandon()
        raise KeyError
    assert strategy.outcomes == ["failed", "abandoned"]


def test_predicates_and_listeners_run_outside_the_lock():
    answers = []

    def from_another_thread(*_):
        answers.append(other.submit(STRATEGY_LOCK.run, bool).result(PATIENCE))
        return True

    breaker = flow.CircuitBreakerRateLimitingStrategy(2, 1, 1, on_transition=from_another_thread)
    gate = Gate(
        breaker, failed_if_raises=from_another_thread, failed_if_returns=from_another_thread
    )
    with ThreadPoolExecutor(1) as other:
        gate.slot()(int)("1")
        with pytest.raises(ValueError, match="literal"):
            gate.slot()(int)("x")
    assert answers == [False] * 3


def test_mistakes_are_named():
    async def coroutine():
        pass

    def generator():
        yield

    gate = Gate(Recorder())
    with gate.slot() as used:
        pass
    for kind, message, mistake in [
        (TypeError, "strategy", lambda: Gate(flow.NoOpRateLimitingStrategy)),
        (TypeError, "failed_if_raises", lambda: Gate(Recorder(), failed_if_raises=KeyError())),
        (TypeError, "cancellation", lambda: Gate(Recorder(), failed_if_raises=BaseException)),
        (TypeError, "failed_if_returns", lambda: Gate(Recorder(), failed_if_returns=coroutine)),
        (ValueError, "max_retry_after", lambda: Gate(Recorder(), max_retry_after=-1)),
        (ValueError, "runtime", lambda: Gate(Recorder(), runtime="asyncio")),
        (ValueError, "timeout", lambda: gate.slot(-1)),
        (TypeError, r"@gate\.slot\(\)", lambda: gate.slot(use)),
        (TypeError, "AsyncGate", lambda: gate.slot()(coroutine)),
        (TypeError, "generator", lambda: gate.slot()(generator)),
        (TypeError, "async def", lambda: AsyncGate(Recorder()).slot()(use)),
        (RuntimeError, "anew", used.__enter__),
        (RuntimeError, "not held", used.failed),
    ]:
        with pytest.raises(kind, match=message):
            mistake()


def test_a_context_manager_is_refused_but_a_generator_that_has_run_is_not():
    def generator():
        yield 1

    async def async_generator():
        yield 1

    strategy = Recorder()
    gate = Gate(strategy)
    for manager in (contextmanager(generator), asynccontextmanager(async_generator)):
        with pytest.raises(TypeError, match="context manager"):
            gate.slot()(manager)()
    assert gate.slot()(functools.wraps(generator)(lambda: list(generator())))() == [1]
    assert strategy.outcomes == ["failed", "failed", "succeeded"]


# Threads and greenlets


def test_threads_wait_in_order():
    gate, order = Gate(one_at_a_time(), max_queued=5), []
    with ThreadPoolExecutor(6) as pool, gate.slot():
        for number in range(5):
            pool.submit(gate.slot()(order.append), number)
            until_waiting(gate, number + 1)
        with pytest.raises(HeldBack, match="full"):
            pool.submit(use, gate).result()
    assert order == [0, 1, 2, 3, 4]


def test_a_thread_gives_up_at_its_timeout():
    gate, started = Gate(one_at_a_time()), time.monotonic()
    with ThreadPoolExecutor(1) as pool, gate.slot(), pytest.raises(HeldBack, match="timeout"):
        pool.submit(use, gate, 0.05).result()
    assert time.monotonic() - started >= 0.05


def test_busy_threads_never_exceed_the_limit():
    strategy, seen = Recorder(most=3), set()

    @Gate(strategy).slot(PATIENCE)
    def call(_):
        seen.add(strategy.in_flight)
        time.sleep(0.0005)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(300)))
    assert (max(seen), strategy.in_flight, len(strategy.outcomes)) == (3, 0, 300)


def greenlets_and_a_thread_share_a_gate():
    import gevent

    from ratelimitly.flow import Gate
    from ratelimitly_core import flow

    gate = Gate(flow.CongestionControlRateLimitingStrategy(1, 1, flow.AIMDScalingStrategy(1)))
    order = []

    @gate.slot()
    def call(name):
        order.append(name)
        gevent.sleep(0.01)

    greenlets = [gevent.spawn(call, name) for name in "abc"]
    gevent.sleep(0)
    greenlets[1].kill()
    call("main")
    with gate.slot():
        in_thread = gevent.get_hub().threadpool.spawn(call, "thread")
        while not gate._shared.wakers:
            gevent.sleep(0.001)
    call("last")
    in_thread.get()
    print(*order)


@pytest.mark.parametrize("patched", [False, True])
def test_greenlets_wait_in_order(patched):
    kind = "patched" if patched else "gevent"
    assert run_forked(greenlets_and_a_thread_share_a_gate, kind=kind) == "a c main thread last\n"


def test_a_nested_call_is_refused_where_it_would_deadlock():
    gate = Gate(one_at_a_time())
    with gate.slot() as slot:
        with pytest.raises(HeldBack, match="second one"):
            use(gate, None)
        slot.detach()
        with pytest.raises(HeldBack, match="timeout"):
            use(gate, 0.001)


def test_a_slot_that_is_dropped_comes_free():
    strategy = Recorder()
    gate = Gate(strategy)
    gate.slot().__enter__()
    assert use(gate, 0)
    assert strategy.outcomes == ["abandoned", "succeeded"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_back_the_slots_of_its_parent():
    def program():
        import os
        import warnings

        from ratelimitly.flow import Gate
        from ratelimitly_core import flow

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside the watchdog
        gate = Gate(flow.CongestionControlRateLimitingStrategy(1, 1, flow.AIMDScalingStrategy(1)))
        with gate.slot():
            if os.fork() == 0:
                with gate.slot(timeout=0):
                    os._exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]))

    assert run_forked(program) == "7\n"


# Event loops


@in_virtual_time
async def test_tasks_are_paced_in_order_on_trios_clock():
    gate, starts = AsyncGate(flow.TokenBucketRateLimitingStrategy(1, 0.1)), []

    @gate.slot(timeout=35)
    async def call(number):
        starts.append((number, round(trio.current_time())))

    async def try_call(number):
        try:
            await call(number)
        except HeldBack:
            starts.append(("held back", round(trio.current_time())))

    async with trio.open_nursery() as nursery:
        for number in range(5):
            nursery.start_soon(try_call, number)
            await trio.sleep(0.01)
    assert starts == [(0, 0), (1, 10), (2, 20), (3, 30), ("held back", 35)]


@pytest.mark.parametrize(
    ("retry_after", "seconds"),
    [
        (1.5, 1.5),
        (" 7 ", 7),
        (b"7", 7),
        (10**400, 60),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 60),
        (formatdate(0, usegmt=True), 0),
        (-3, 0),
        ("nan", 0),
        ("soon", 0),
        (None, 0),
    ],
    ids=lambda value: str(value)[:12],
)
@in_virtual_time
async def test_retry_after_holds_every_caller(retry_after, seconds):
    gate = AsyncGate(flow.NoOpRateLimitingStrategy())
    async with gate.slot() as slot:
        slot.failed(retry_after=retry_after)
    async with gate.slot():
        assert trio.current_time() == pytest.approx(seconds, abs=0.001)


@in_virtual_time
async def test_latency_leaves_out_the_wait_and_what_came_before_a_restart():
    strategy = Recorder()
    gate = AsyncGate(strategy)

    async def call():
        async with gate.slot() as slot:
            await trio.sleep(0.1)
            slot.restart()
            await trio.sleep(0.02)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        nursery.start_soon(call)
    assert strategy.latencies == pytest.approx([20, 20])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_call_is_no_sample_and_a_cancelled_waiter_leaves(backend):
    strategy = Recorder()
    gate = AsyncGate(strategy)

    async def main():
        with anyio.CancelScope() as scope:
            scope.cancel()
            async with gate.slot():
                pytest.fail("a cancelled scope took a slot")
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(gate.slot()(anyio.sleep_forever))
            while len(gate._shared.wakers) < 2:
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()
        async with gate.slot(timeout=0):
            pass

    anyio.run(main, backend=backend)
    assert set(strategy.outcomes[:-1]) == {"abandoned"} and strategy.in_flight == 0


def test_one_gate_serves_loops_in_turn_without_a_jump_in_time():
    gate = AsyncGate(flow.TokenBucketRateLimitingStrategy(1, 0.001))

    async def call():
        async with gate.slot(timeout=0):
            pass

    asyncio.run(call())
    for backend in ("trio", "trio", "asyncio"):
        with pytest.raises(HeldBack):
            anyio.run(call, backend=backend)

    async def wait_for_a_token():
        async with gate.slot():
            return trio.current_time()

    clock = trio.testing.MockClock(autojump_threshold=0)
    assert 1000 - PATIENCE < trio.run(wait_for_a_token, clock=clock) <= 1000


def test_one_gate_serves_loops_on_several_threads():
    gate, inside, together = AsyncGate(one_at_a_time()), [], threading.Barrier(2)

    async def calls():
        together.wait()
        for _ in range(20):
            async with gate.slot(PATIENCE):
                inside.append(1)
                await anyio.sleep(0.001)
                assert inside.pop() and not inside

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda backend: anyio.run(calls, backend=backend), ["asyncio", "trio"]))


def opens_at_three():
    return flow.CircuitBreakerRateLimitingStrategy(3, timeout_ms=600_000, half_open_max_requests=1)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_failures_inside_a_task_group_open_the_breaker(backend):
    gate, reached = AsyncGate(opens_at_three()), []

    async def fail(argument):
        del argument
        reached.append(True)
        raise OSError

    async def main():
        for _ in range(20):
            with suppress(ExceptionGroup, HeldBack):
                async with gate.slot(timeout=0), anyio.create_task_group() as group:
                    group.start_soon(fail, 1)

    anyio.run(main, backend=backend)
    assert len(reached) == 3


def test_a_gevent_timeout_inside_a_slot_is_a_failure():
    gate, reached = Gate(opens_at_three(), runtime="gevent"), 0
    for _ in range(20):
        with suppress(gevent.Timeout, HeldBack), gate.slot(timeout=0), gevent.Timeout(0.001):
            reached += 1
            gevent.sleep(PATIENCE)
    assert reached == 3


# A user's own runtime


class OwnLoop:
    """A loop in virtual time, as much of one as a gate needs."""

    watch = unwatch = set_timer = None
    time_ms = 0

    def now_ms(self):
        return self.time_ms

    def call_soon(self, callback):
        callback()

    def new_signal(self):
        return threading.Event()


def test_a_users_own_runtime_serves_a_gate():
    class Runtime(OwnLoop, SyncRuntime):
        def wait(self, signal, seconds):
            self.time_ms += seconds * 1000

    runtime = Runtime()
    gate = Gate(flow.TokenBucketRateLimitingStrategy(1, 0.01), runtime=lambda: runtime)
    assert use(gate) and use(gate, 101)
    with pytest.raises(HeldBack, match="timeout"):
        use(gate, 7)
    assert runtime.time_ms == pytest.approx(107_000, abs=5)


def test_a_users_own_runtime_serves_an_async_gate():
    class Runtime(OwnLoop, AsyncRuntime):
        @types.coroutine
        def wait(self, signal, seconds):
            while seconds and not signal.is_set():
                yield

    gate, order = AsyncGate(one_at_a_time(), runtime=Runtime), []

    @gate.slot()
    async def call(name):
        order.append(name)
        await types.coroutine(lambda: (yield))()
        order.append(name.upper())

    tasks = [call(name) for name in "abc"]
    for _ in range(3):
        for task in list(tasks):
            try:
                task.send(None)
            except StopIteration:
                tasks.remove(task)
    with pytest.raises(StopIteration):
        tasks.pop().send(None)
    assert "".join(order) == "aAbBcC" and not tasks
