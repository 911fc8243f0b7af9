"""What only the asyncio client faces: loops that come and go, and `Task.cancel`."""

import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from ratelimitly import ClientClosed, Guard, Limit, TimedOut
from ratelimitly.asyncio import Client
from tests.adapters.conformance.world import ORDERS, Resolver, Tap
from tests.support.programs import run_forked


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return request.param


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def test_pitfall_a_second_asyncio_run_with_one_client(run, settings):
    tap = Tap()
    client = Client(**settings, socket_factory=tap)
    for each_run in (run, asyncio.run, run):
        assert each_run(client.check(ORDERS))
        assert tap.open_count == 1
    assert client.statistics().lookups == 1
    client.close()
    assert tap.open_count == 0
    for _ in range(2):
        with pytest.raises(ClientClosed):
            run(client.check(ORDERS))


def test_a_lookup_that_outlives_its_loop_is_made_again(run, settings, cluster):
    resolver = Resolver(cluster.endpoints, hung=True)
    client = Client(**settings, resolver=resolver)
    with pytest.raises(TimedOut):
        run(client.check(ORDERS, timeout=0.01))
    resolver.hung = False
    assert run(client.check(ORDERS))
    client.close()


def test_a_batch_outlives_its_loop_and_leaves_on_close(run, settings):
    async def main():
        await client.warm_up()
        await client.report(Guard("database", 50), 1)

    tap = Tap()
    client = Client(**settings, report_delay_ms=60_000, socket_factory=tap)
    run(main())
    assert tap.sent == []
    client.close()
    assert (len(tap.sent), tap.open_count) == (3, 0)


def test_a_second_loop_is_refused_while_the_first_runs(run, settings):
    async def main():
        async with Client(**settings) as client:
            await client.warm_up()
            with pytest.raises(RuntimeError, match="another running event loop"):
                await asyncio.to_thread(run, client.check(ORDERS))
            assert await client.check(ORDERS)

    run(main())


def test_a_close_that_the_loop_stopped_too_soon_to_see_still_holds(settings):
    client = Client(**settings)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(client.warm_up())
    with ThreadPoolExecutor(1) as pool:
        loop.call_soon(lambda: (pool.submit(client.close).result(), loop.stop()))
        loop.run_forever()
    loop.close()
    with pytest.raises(ClientClosed):
        asyncio.run(client.check(ORDERS))


def test_cancelling_a_crowd_sends_nothing_for_those_still_queued(run, settings, muted):
    async def main():
        async with Client(**settings, max_in_flight=2, socket_factory=tap) as client:
            tasks = [asyncio.create_task(client.check(ORDERS)) for _ in range(50)]
            await until(lambda: tap.sent)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert client.statistics().cancelled == 50

    tap = Tap()
    run(main())
    assert len(tap.sent) == 6


def test_cancelling_at_every_step_of_a_call_leaves_nothing_behind(run, settings):
    async def main():
        async with Client(**settings) as client:
            for steps in range(60):
                task = asyncio.create_task(client.check(ORDERS))
                bystander = asyncio.create_task(client.check(ORDERS))
                for _ in range(steps % 20):
                    await asyncio.sleep(0)
                task.cancel()
                assert await bystander
                await asyncio.wait([task])
                assert task.cancelled() or task.result()
            assert (client.statistics().in_flight, client.statistics().queued) == (0, 0)

    run(main())


def test_a_call_that_ends_at_once_still_lets_other_tasks_run(run, settings):
    async def main():
        async with Client(**settings) as client:
            ran = []
            asyncio.get_running_loop().call_soon(ran.append, True)
            assert await client.check()
            assert ran

    run(main())


def test_no_thread_or_task_is_started_for_a_request(run, settings):
    async def main():
        async with Client(**settings, socket_factory=tap) as client:
            await client.warm_up()
            threads = set(threading.enumerate())
            tap.on_send = lambda sent: extras.extend(set(threading.enumerate()) - threads)
            assert await client.check(ORDERS)
            assert len(asyncio.all_tasks()) == 1

    tap, extras = Tap(), []
    run(main())
    assert extras == []


def test_the_first_callers_context_is_not_kept_alive(run, settings):
    class Request:
        pass

    async def handle(client):
        variable.set(Request())
        await client.check(ORDERS)
        return weakref.ref(variable.get())

    async def main():
        async with Client(**settings) as client:
            request = await asyncio.create_task(handle(client))
            await asyncio.sleep(0.01)
            gc.collect()
            assert request() is None

    variable = contextvars.ContextVar("request")
    run(main())


def test_a_dropped_client_closes_its_socket(run, settings):
    async def main():
        assert await Client(**settings, socket_factory=tap).check(ORDERS)
        gc.collect()
        await until(lambda: tap.open_count == 0)

    tap = Tap()
    run(main())


def interrupt_an_async_program(runtime_name):
    import signal

    from ratelimitly import Limit, default_request_policy
    from tests.adapters.conformance.runtimes import RUNTIMES
    from tests.adapters.conformance.world import Tap

    async def main():
        async with runtime.new_client(policy=policy, socket_factory=tap) as client:
            await client.warm_up()
            await client.check(Limit("orders", "1/s"))

    def is_interrupt(error):
        return isinstance(error, KeyboardInterrupt) or all(map(is_interrupt, error.exceptions))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    runtime, policy = RUNTIMES[runtime_name](), default_request_policy(unit_ms=600)
    tap = Tap(lambda sent: len(tap.sent) == 2 and signal.raise_signal(signal.SIGINT))
    try:
        runtime.run(main())
    except BaseException as error:
        print(is_interrupt(error), len(tap.sent), tap.open_count)


@pytest.mark.parametrize("runtime", ["asyncio", "uvloop", "trio", "anyio_asyncio", "anyio_trio"])
def test_sigint_in_the_middle_of_a_send_ends_the_program_cleanly(runtime, cluster, muted):
    printed = run_forked(interrupt_an_async_program, runtime, cluster=cluster, tears_down=True)
    assert printed == "True 3 0\n"


def test_closing_is_quiet_after_the_loop_was_closed_on_a_waiting_acquire(settings):
    tap, limit = Tap(), Limit("api", "1/hour")
    client, loop = Client(**settings, socket_factory=tap), asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # about the task that never ends
    loop.run_until_complete(client.check(limit))
    waiting = loop.create_task(client.acquire(limit))
    loop.run_until_complete(until(lambda: client.statistics().denied))
    loop.run_until_complete(asyncio.sleep(0.01))
    loop.close()
    client.close()
    assert (tap.open_count, waiting.done()) == (0, False)
