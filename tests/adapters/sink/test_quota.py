"""The quota on real clients. Its arithmetic is tested in the core."""

import importlib

import anyio
import pytest
import trio

from ratelimitly import ClientClosed, Limit
from ratelimitly import asyncio as on_asyncio
from ratelimitly.blocking import Client
from ratelimitly.sink import AsyncSinkWriter, Quota, SinkError, SinkWriter, undelivered_records
from ratelimitly_core.testing import Crash
from tests.adapters.virtual import in_virtual_time, trio_client
from tests.core.flow.helpers import configuration
from tests.support.redis_server import RedisServer

LIMIT = Limit("sink", "1000/hour")


@pytest.mark.parametrize(("per", "used"), [("record", 3 * 12), ("request", 3 * 2)])
def test_retries_are_charged_too(per, used):
    answers = [None, [1, 2]]
    with Client("memory://") as client:
        quota = Quota(client, LIMIT.per(per).cost(3), on_no_decision="fail", per=per)
        config = configuration(retry_backoff_ms=1)
        with SinkWriter(lambda batch: answers.pop(), config, lambda _: 1, quota=quota) as writer:
            writer.restore(range(10))
        assert client.peek(LIMIT.per(per)).limits[0].used == used


@in_virtual_time
async def test_it_sends_what_fits_and_waits_for_the_rest():
    batches = []

    async def send(batch):
        batches.append((len(batch), trio.current_time()))

    async with trio_client() as client:
        quota = Quota(client, Limit("sink", "14/minute"), on_no_decision="fail")
        async with AsyncSinkWriter(send, configuration(), lambda _: 1, quota=quota) as writer:
            writer.restore(range(20))
    sizes, times = zip(*batches, strict=True)
    assert (sizes, times[1] < 1, 60 <= times[2] < 70) == ((10, 4, 6), True, True)


@pytest.mark.parametrize(("choice", "waits"), [("wait", True), ("send", False)])
@in_virtual_time
async def test_no_decision_waits_or_sends_and_warns_once(choice, waits, caplog):
    times = []

    async def send(batch):
        times.append(trio.current_time())

    async with trio_client(Crash(for_ms=20_000)) as client:
        quota = Quota(client, LIMIT, on_no_decision=choice)
        async with AsyncSinkWriter(send, configuration(), lambda _: 1, quota=quota) as writer:
            writer.restore(range(20))
    assert [time >= 20 for time in times] == [waits] * 2
    assert caplog.text.count("no quota decision") == 1


def test_a_failed_check_hands_the_records_back():
    client = Client("memory://")
    client.close()
    with (
        pytest.raises(SinkError, match="quota check") as caught,
        SinkWriter(print, quota=Quota(client, LIMIT, on_no_decision="wait")) as writer,
    ):
        writer.write(1)
    assert (type(caught.value.__cause__), caught.value.undelivered_records) == (ClientClosed, [1])


def test_bad_arguments_are_refused_by_name():
    good = {"client": Client("memory://"), "limit": LIMIT, "on_no_decision": "wait"}
    for field, value in [("client", "memory://"), ("limit", "5/second"), ("per", "byte")]:
        with pytest.raises((TypeError, ValueError), match=field):
            Quota(**good | {field: value})
    with pytest.raises(TypeError, match="blocking client"):
        AsyncSinkWriter(print, quota=Quota(**good))
    with pytest.raises(TypeError, match="async client"):
        SinkWriter(print, quota=Quota(**good | {"client": on_asyncio.Client("memory://")}))


@pytest.mark.parametrize("runtime", ["blocking", "gevent", "asyncio", "trio"])
def test_on_redis_a_writer_gets_only_what_another_client_has_left(runtime, redis_url):
    batches, limit = [], Limit("sink", "25/hour")
    config = configuration(close_timeout_ms=50)

    async def send(batch):
        batches.append(batch)

    async def write_async():
        async with client, AsyncSinkWriter(send, config, lambda _: 1, quota=quota) as writer:
            writer.restore(range(30))
            while writer.statistics().delivered < 14:
                await anyio.sleep(0.005)
            raise KeyError

    def write_blocking():
        kind = "gevent" if runtime == "gevent" else "threads"
        with (
            client,
            SinkWriter(batches.append, config, lambda _: 1, quota=quota, runtime=kind) as writer,
        ):
            writer.restore(range(30))
            while writer.statistics().delivered < 14:
                with pytest.raises(TimeoutError):
                    writer.flush(timeout=0.005)
            raise KeyError

    with Client(redis_url) as other:
        assert other.check(limit.cost(11))
    client = importlib.import_module(f"ratelimitly.{runtime}").Client(redis_url)
    quota = Quota(client, limit, on_no_decision="fail")
    with pytest.raises(KeyError) as caught:
        is_async = runtime in ("asyncio", "trio")
        anyio.run(write_async, backend=runtime) if is_async else write_blocking()
    assert batches == [list(range(10)), list(range(10, 14))]
    assert undelivered_records(caught.value) == list(range(14, 30))


def test_on_redis_a_writer_waits_for_a_server_that_is_not_up_yet():
    delivered, server = [], RedisServer()
    with Client(server.url) as client:
        quota = Quota(client, LIMIT, on_no_decision="wait")
        config = configuration(max_retry_backoff_ms=100)
        with SinkWriter(delivered.extend, config, lambda _: 1, quota=quota) as writer:
            writer.restore(range(15))
            with pytest.raises(TimeoutError):
                writer.flush(timeout=0.05)
            with server:
                writer.flush(timeout=60)
    assert delivered == list(range(15))
