"""The callback client, and the docs' runtimes. `conformance/` runs the scenarios on them."""

import asyncio
import gc
import inspect
import re
import threading
import typing
from concurrent import futures
from math import inf

import pytest

from ratelimitly import AsyncClient, ClientClosed, Decision, Denied, Guard, Limit, TimedOut
from ratelimitly._runtimes.callbacks import AwaitedCallbackRuntime
from ratelimitly.embedding import BaseAsyncClient, BaseCallbackClient, BaseSyncClient
from ratelimitly.local import LocalCluster, memory
from tests.adapters.conformance.runtimes import Selectors
from tests.adapters.conformance.test_conformance import needs_qt
from tests.adapters.conformance.world import HOURLY, ORDERS, PATIENT, Tap
from tests.support.programs import ROOT, run_forked, run_script

EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture
def harness():
    memory.reset()
    yield (harness := Selectors())
    harness.close()


@pytest.fixture
def finish(harness):
    return lambda future: harness.run(lambda: future)


@pytest.fixture
def cluster():
    with LocalCluster(1) as cluster:
        yield cluster


@pytest.fixture
def on_service(harness, cluster):
    def make(**options):
        options |= {"policy": PATIENT, "resolver": lambda _: cluster.endpoints}
        return harness.new_client(cluster.auth_key, **options)

    return make


@pytest.fixture
def client(harness):
    yield (client := harness.new_client("memory://"))
    client.close()


@pytest.fixture(params=["memory", "service", "redis"])
def on_any_store(request, harness):
    if request.param == "service":
        client = request.getfixturevalue("on_service")()
    elif request.param == "redis":
        client = harness.new_client(request.getfixturevalue("redis_url"))
    else:
        client = harness.new_client("memory://")
    yield client
    client.close()


def test_every_method_works(on_any_store, finish):
    client, limit = on_any_store, Limit("tokens", "10/hour")
    guard = Guard("database", 50, min_sample_threshold=1)
    assert finish(client.warm_up()) is None
    grant = finish(client.acquire(limit.cost(4)))
    assert finish(client.settle(grant, limit.cost(5))) and finish(client.spend(limit.cost(4)))
    assert finish(client.peek(limit)) and finish(client.check_rate_limit([limit]))[1].success
    assert finish(client.check(limit)).retry_after > 3500
    with pytest.raises(Denied):
        finish(client.acquire(limit, timeout=0))
    assert finish(client.reset(limit)) == bool(finish(client.check(limit)))
    assert finish(client.report(guard, 80))
    assert finish(client.report_latency([guard.sample(80)])) == 0
    assert finish(client.check(guard)).denied_by == (guard,)
    finish(client.aclose())
    with pytest.raises(ClientClosed):
        finish(client.check(limit))


def test_it_has_every_call_of_the_async_client():
    for name, method in inspect.getmembers(AsyncClient, inspect.iscoroutinefunction):
        if not name.startswith("_"):
            ours = inspect.signature(getattr(BaseCallbackClient, name))
            assert ours.parameters == inspect.signature(method).parameters


def test_the_type_hints_show_futures():
    assert typing.get_type_hints(BaseCallbackClient.check)["return"] == futures.Future[Decision]
    assert typing.get_type_hints(AsyncClient.check)["return"] is Decision


def test_a_future_is_not_taken_for_a_grant(client):
    with pytest.raises(TypeError, match="add_done_callback"):
        bool(client.check(ORDERS))


def test_the_standard_library_takes_the_futures(client, finish):
    async def wrapped():
        return await asyncio.wrap_future(call)

    call = client.check(ORDERS)
    with futures.ThreadPoolExecutor(3) as pool:
        waited = pool.submit(futures.wait, [call], 10)
        completed = pool.submit(list, futures.as_completed([call], 10))
        awaited = pool.submit(asyncio.run, wrapped())
        assert finish(call) is awaited.result()
        assert waited.result().done == {call} and completed.result() == [call]


def test_callbacks_run_on_the_loop_whichever_thread_cancels(client, finish, caplog):
    finish(client.check(HOURLY))
    call, threads = client.acquire(HOURLY), []
    call.add_done_callback(lambda _: 1 / 0)
    call.add_done_callback(lambda _: threads.append(threading.current_thread()))
    with futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(call.cancel).result()
    finish(client.check(ORDERS))
    assert threads == [threading.current_thread()] and "ZeroDivisionError" in caplog.text


def test_cancelling_gives_up_the_place_in_line_and_closing_ends_the_rest(on_any_store, finish):
    client, limit = on_any_store, Limit("pair", "2/hour")
    finish(client.check(limit))
    first, second, third = [client.acquire(limit.cost(cost)) for cost in (2, 1, 1)]
    finish(client.check(ORDERS))
    canceller = threading.Thread(target=first.cancel)
    canceller.start()
    assert finish(second) and not third.done()
    canceller.join()
    client.close()
    with pytest.raises(ClientClosed):
        finish(third)
    assert first.cancelled() and not futures.wait([first], timeout=0).not_done


def test_a_call_cancelled_before_it_was_sent_is_never_sent(on_service, finish):
    client = on_service(socket_factory=(tap := Tap()))
    assert client.check(HOURLY).cancel()
    assert finish(client.check(HOURLY))
    finish(client.aclose())
    assert len({each.request_id for each in tap.sent}) == 1


def test_a_future_is_never_done_before_its_call_returns(client, finish):
    calls = [client.check(HOURLY), client.acquire(HOURLY, timeout=0)]
    client.close()
    calls += [client.acquire(HOURLY), client.check(HOURLY), client.aclose()]
    assert not any(call.done() for call in calls)
    finish(calls[-1])


def test_a_chain_of_calls_starves_no_timer(client, harness, finish):
    def again(_):
        if not waiter.done():
            client.check(ORDERS).add_done_callback(again)

    brief = Limit("brief", "1/20ms")
    client.check(brief)
    waiter = client.acquire(brief)
    again(None)
    assert finish(waiter)


def test_wrong_arguments_are_raised_by_the_call(on_any_store):
    with pytest.raises(TypeError, match="limits"):
        on_any_store.check([ORDERS])
    with pytest.raises(ValueError, match="timeout"):
        on_any_store.acquire(ORDERS, timeout=-1)


def test_only_another_thread_may_block_on_a_future_and_it_may_not_call(client, finish):
    call = client.check(ORDERS)
    for block in (call.result, call.exception):
        with pytest.raises(RuntimeError, match="add_done_callback"):
            block()
    with futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="hand the call to that loop"):
            pool.submit(client.check, ORDERS).result()
        elsewhere = pool.submit(call.result)
        assert finish(call) is elsewhere.result()


def test_clients_share_a_runtime_and_leave_its_timer_clear(harness, finish):
    clients = [harness.new_client("memory://") for _ in range(2)]
    limits = [Limit("slow", "1/60ms"), Limit("quick", "1/20ms")]
    calls = [each.acquire(limit) for each, limit in zip(clients * 2, limits * 2, strict=True)]
    assert all(finish(call) for call in calls) and harness.loop.due_ms == inf


def test_the_loop_gets_no_timer_that_is_over_an_hour_away(harness):
    loop, fired = harness.loop, []
    AwaitedCallbackRuntime(loop).set_timer(loop.now_ms() + 2**32, lambda: fired.append(True))
    loop.on_due()  # too early
    assert not fired and 3_500_000 < loop.due_ms - loop.now_ms() <= 3_600_000


def test_a_call_outlives_the_last_reference_to_its_client(harness, finish):
    brief = Limit("brief", "1/20ms")
    calls = [harness.new_client("memory://").acquire(brief) for _ in range(2)]
    gc.collect()
    assert all(finish(call) for call in calls)


def test_a_call_from_inside_the_clients_own_work_gets_its_answer(on_service, finish):
    nested = []  # as from a signal handler
    client = on_service(socket_factory=Tap(lambda _: nested or nested.append(client.check(ORDERS))))
    finish(client.warm_up())
    assert finish(client.check(ORDERS)) and finish(nested[0])
    client.close()


def test_an_interrupt_in_a_timer_reaches_the_loop_and_the_call_goes_on(on_service, finish):
    def interrupt():
        tap.on_recv = lambda: None
        raise KeyboardInterrupt

    client = on_service(socket_factory=(tap := Tap(lambda _: "lose")))
    tap.on_recv = interrupt
    call = client.check(ORDERS, timeout=0.2)
    with pytest.raises(KeyboardInterrupt):
        finish(call)
    with pytest.raises(TimedOut):
        finish(call)
    tap.on_send = lambda _: None
    assert finish(client.check(ORDERS))
    client.close()


def test_it_has_metrics(client, finish):
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from ratelimitly.metrics import instrument

    reader = InMemoryMetricReader()
    instrument(client, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    finish(client.acquire(ORDERS))
    assert '"outcome": "granted"' in reader.get_metrics_data().to_json()


@pytest.mark.parametrize(
    ("base", "kind"),
    [
        (BaseAsyncClient, "an AsyncRuntime"),
        (BaseSyncClient, "a SyncRuntime"),
        (BaseCallbackClient, "a CallbackRuntime"),
    ],
)
def test_a_wrong_runtime_is_named(base, kind):
    with pytest.raises(TypeError, match=f"must return {kind}, not object"):
        asyncio.run(type("Client", (base,), {"new_runtime": object})("memory://").check())
    with pytest.raises(TypeError, match="new_runtime"):
        base("memory://")


WAITED = ["cancelled"] + ["<Decision granted>"] * 3
FIVE_OF_EIGHT = ["<Decision granted>"] * 5 + [
    "<Decision denied by Limit('orders', '5/minute')>"
] * 3


@pytest.mark.parametrize(
    ("loop", "printed"),
    [("selectors", WAITED), pytest.param("qt", WAITED, marks=needs_qt), ("twisted", FIVE_OF_EIGHT)],
)
def test_the_example_runs_on_public_names(loop, printed, cluster, monkeypatch):
    monkeypatch.setenv("RATELIMITLY_UNIT_MS", "600")
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    example = EXAMPLES / f"runtime_{loop}.py"
    assert run_script(example, cluster=cluster).splitlines() == printed
    assert not re.search(r"\._[a-z]", example.read_text())


def use_a_gate_and_a_writer():
    from ratelimitly.flow import AsyncGate
    from ratelimitly.sink import AsyncSinkWriter
    from ratelimitly_core.flow import AsyncSinkWriterConfiguration, NoOpRateLimitingStrategy
    from tests.adapters.conformance.runtimes import example

    names = example("runtime_twisted.py")
    runtime, task = names["TwistedRuntime"], names["task"]

    async def main(reactor):
        gate = AsyncGate(NoOpRateLimitingStrategy(), runtime=runtime)

        async def send(batch):
            async with gate.slot():
                await task.deferLater(reactor, 0.001, print, *batch)

        async with AsyncSinkWriter(
            send, AsyncSinkWriterConfiguration(1, 100, 1, 10, 5, 100), runtime=runtime
        ) as writer:
            await writer.write("a")
            await writer.write("b")

    task.react(main)


def test_a_users_runtime_serves_a_gate_and_a_writer():
    assert run_forked(use_a_gate_and_a_writer).split() == ["a", "b"]
