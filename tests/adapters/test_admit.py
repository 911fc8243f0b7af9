import functools
import inspect
from contextlib import contextmanager

import pytest
import trio

from ratelimitly import Denied, Guard, Limit, TimedOut
from ratelimitly_core.testing import FailSend, Partition
from tests.adapters.virtual import in_virtual_time, sync_client, trio_client

ONCE = Limit("once", "1/hour")
DATABASE = Guard("database", 50, min_sample_threshold=1)


def latency_ms(decision):
    [outcome] = decision.guards
    return outcome.latency_ms


def test_the_block_is_timed_without_the_wait_for_its_decision():
    with sync_client() as client:
        with client.admit(ONCE, DATABASE) as decision:
            client.sleep(0.0305)
        assert decision.granted
        assert latency_ms(client.check(DATABASE)) == 30


def test_denied_work_does_not_run_and_reports_nothing():
    with sync_client() as client:
        client.check(ONCE)
        with pytest.raises(Denied) as caught, client.admit(ONCE, DATABASE):
            pytest.fail("the work ran")
        assert caught.value.decision.retry_after == pytest.approx(3600, abs=0.01)
        assert client.statistics().reports_sent == 0


def test_no_decision_is_not_a_denial():
    with sync_client(Partition()) as client:
        with pytest.raises(TimedOut), client.admit(DATABASE):
            pytest.fail("the work ran")
        assert client.statistics().reports_sent == 0


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_failure_is_reported_only_to_guards_whose_threshold_it_passed(error):
    patient = Guard("patient", 500, min_sample_threshold=1)
    with sync_client() as client:
        with pytest.raises(error), client.admit(DATABASE, patient):
            client.sleep(0.0805)
            raise error
        assert latency_ms(client.check(DATABASE)) == 80
        assert latency_ms(client.check(patient)) == 0


def test_two_guards_on_one_tracker_make_one_sample():
    guards = [Guard("shared", threshold, min_sample_threshold=2) for threshold in (5, 6)]
    with sync_client() as client:
        with client.admit(*guards):
            client.sleep(1)
        assert client.check(*guards)


@pytest.mark.parametrize("trouble", ["send fails", "client closes"])
def test_a_failed_report_never_changes_the_outcome(trouble):
    client = sync_client(FailSend("report"))

    @client.admit(DATABASE)
    def work():
        if trouble == "client closes":
            client.close()
        return "result"

    assert work() == "result"
    assert client.statistics().reports_failed == 1


def test_the_decorator_asks_on_each_call_and_keeps_the_signature():
    with sync_client() as client:

        @client.admit(Limit("twice", "2/hour"))
        def double(number):
            return 2 * number

        assert (double(1), double(number=2)) == (2, 4)
        with pytest.raises(Denied):
            double(3)
        assert list(inspect.signature(double).parameters) == ["number"]


def test_misuse_is_named():
    async def coroutine(): ...

    def generator():
        yield

    with sync_client() as client:
        with pytest.raises(TypeError, match="async client"):
            client.admit(ONCE)(coroutine)
        with pytest.raises(TypeError, match="generator"):
            client.admit(ONCE)(generator)
        with pytest.raises(TypeError, match="Limit or a Guard"):
            client.admit([ONCE])
        block = client.admit(DATABASE)
        with block, pytest.raises(RuntimeError, match="anew"), block:
            pass
    with pytest.raises(TypeError, match="async def"):
        trio_client().admit(ONCE)(lambda: None)


@pytest.mark.parametrize(("cancel_after", "reported_ms"), [(0.0125, 0), (0.0925, 90)])
@in_virtual_time
async def test_a_cancelled_block_is_reported_only_when_slow(cancel_after, reported_ms):
    async with trio_client() as client:
        with trio.move_on_after(cancel_after):
            async with client.admit(DATABASE):
                await trio.sleep_forever()
        assert latency_ms(await client.check(DATABASE)) == reported_ms


@in_virtual_time
async def test_concurrent_calls_of_a_decorated_function_are_timed_apart():
    async with trio_client() as client:

        @client.admit(DATABASE)
        async def work():
            await trio.sleep(0.0405)

        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(work)
                await trio.sleep(0.02)
        assert client.statistics().reports_sent == 2
        assert latency_ms(await client.check(DATABASE)) == 40


def test_batched_samples_share_datagrams_and_leave_within_the_delay():
    guard = Guard("busy", 50, min_sample_threshold=100)
    with sync_client(report_delay_ms=100) as client:
        for _ in range(100):
            assert client.report(guard, 70)
        client.sleep(0.099)
        assert client.simulation.datagrams_sent == 2  # the two that are full
        client.sleep(0.002)
        assert client.simulation.datagrams_sent == 3
        assert not client.check(guard)


def test_with_wait_it_asks_as_acquire_does_and_times_only_the_work():
    limit = Limit("paced", "1/second")
    with sync_client() as client:
        work = client.admit(limit, DATABASE, wait=True)(lambda: client.sleep(0.0105))
        work()
        work()
        assert 1 <= client.monotonic() < 1.3
        assert latency_ms(client.check(DATABASE)) == 10
        with pytest.raises(Denied), client.admit(limit, wait=True, timeout=0.3):
            pytest.fail("the work ran")
        with pytest.raises(TypeError, match="give seconds as timeout="):
            client.admit(limit, wait=2.5)


@in_virtual_time
async def test_an_async_admit_waits_too():
    async with trio_client() as client:
        for _ in range(2):
            async with client.admit(ONCE, wait=True) as decision:
                assert decision.granted
        assert 3600 <= trio.current_time() < 3601


class AsyncView:
    async def __call__(self):
        pass


@pytest.mark.parametrize("view", [AsyncView(), functools.partial(AsyncView())])
def test_a_sync_client_refuses_an_object_whose_call_is_async(view):
    with sync_client() as client:
        with pytest.raises(TypeError, match="use an async client"):
            client.admit(Limit("api", "1/s"))(view)
        assert isinstance(client.admit(Limit("api", "1/s"))(AsyncView)(), AsyncView)


def test_above_contextmanager_it_is_refused_and_reports_nothing():
    guard = Guard("database", 50)
    with sync_client() as client:

        @client.admit(guard)
        @contextmanager
        def connection():
            yield

        with pytest.raises(TypeError, match="can't time a context manager"):
            connection()
        assert client.statistics().reports_sent == 0
