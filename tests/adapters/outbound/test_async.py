"""The async transports in virtual time."""

import asyncio
import time
from email.utils import formatdate

import httpx
import httpx2
import pytest
import trio

import ratelimitly.asyncio
import ratelimitly.outbound.httpx
import ratelimitly.outbound.httpx2
from ratelimitly import Limit, TimedOut, default_request_policy
from ratelimitly.flow import AsyncGate
from ratelimitly.local import LocalCluster
from ratelimitly_core.testing import Partition
from tests.adapters.outbound.test_sockets import serving
from tests.adapters.test_gate import Recorder
from tests.adapters.virtual import in_virtual_time, trio_client

pytestmark = pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])
URL = "http://127.0.0.1/"


def transport_of(library, **options):
    return getattr(ratelimitly.outbound, library.__name__).AsyncTransport(**options)


def mocked(library, client, *answers, work=0, **options):
    """A session whose requests get these answers, and then 200s, and the times they arrived."""
    arrivals, answers = [], list(answers)

    async def answer(request):
        arrivals.append(trio.current_time())
        await trio.sleep(work)
        return answers.pop(0) if answers else library.Response(200)

    options = {"limits": [], "on_no_decision": "fail", **options}
    inner = library.MockTransport(answer)
    transport = transport_of(library, client=client, transport=inner, **options)
    return library.AsyncClient(transport=transport, timeout=None), arrivals


@in_virtual_time
async def test_the_wait_for_a_grant_is_no_part_of_the_latency(library):
    strategy = Recorder(most=5)
    async with trio_client() as client, trio.open_nursery() as nursery:
        limit = Limit("api", "1 per 10 s")
        session, arrivals = mocked(library, client, work=1, limits=limit, gate=AsyncGate(strategy))
        for _ in range(3):
            nursery.start_soon(session.get, URL)
    assert arrivals == pytest.approx([0, 10, 20], abs=0.5)
    assert strategy.latencies == pytest.approx([1000] * 3)


@pytest.mark.parametrize(("ahead", "seconds"), [(40, 40), (9999, 45), (-5, 0)])
@in_virtual_time
async def test_a_date_holds_the_origin_up_to_the_cap(library, ahead, seconds):
    headers = {"Retry-After": formatdate(time.time() + ahead, usegmt=True)}
    async with trio_client() as client:
        busy = library.Response(429, headers=headers)
        session, arrivals = mocked(library, client, busy, max_retry_after=45)
        await session.get(URL)
        await session.get("http://127.0.0.1:80/other")
    assert arrivals[1] == pytest.approx(seconds, abs=4.5)


@in_virtual_time
async def test_a_hold_also_stops_those_who_were_waiting_and_they_leave_at_the_limits_pace(library):
    busy = library.Response(429, headers={"Retry-After": "35"})
    async with trio_client() as client, trio.open_nursery() as nursery:
        session, arrivals = mocked(library, client, busy, work=1, limits=Limit("api", "1 per 10 s"))
        for _ in range(3):
            nursery.start_soon(session.get, URL)
    assert arrivals == pytest.approx([0, 36, 46], abs=0.5)


@in_virtual_time
async def test_one_timeout_covers_the_hold_and_the_grant(library):
    busy = library.Response(429, headers={"Retry-After": "3"})
    async with trio_client() as client:
        session, _ = mocked(library, client, busy, limits=Limit("api", "1 per 6 s"))
        await session.get(URL)
        with pytest.raises(library.PoolTimeout):
            await session.get(URL, timeout=library.Timeout(99, pool=4))
    assert 3 <= trio.current_time() < 4.1


@in_virtual_time
async def test_wait_outlasts_an_outage_but_not_the_timeout(library):
    async with trio_client(Partition(for_ms=3000)) as client:
        options = {"limits": Limit("api", "9/s"), "on_no_decision": "wait"}
        session, arrivals = mocked(library, client, **options)
        with pytest.raises(library.PoolTimeout) as caught:
            await session.get(URL, timeout=1)
        assert isinstance(caught.value.__cause__, TimedOut)
        await session.get(URL)
    assert len(arrivals) == 1 and 3 <= arrivals[0] < 3.5


@in_virtual_time
async def test_a_timeout_shorter_than_the_round_trip_is_no_way_past_the_limit(library):
    async with trio_client(rtt_ms=10) as client:
        options = {"limits": Limit("api", "1/hour"), "on_no_decision": "send"}
        assert await client.check(options["limits"])
        session, arrivals = mocked(library, client, **options)
        for timeout in (0, 0.001, 0.0037):
            with pytest.raises(library.PoolTimeout):
                await session.get(URL, timeout=timeout)
    assert arrivals == []


@in_virtual_time
async def test_a_cancelled_request_or_read_is_no_sample(library):
    class Endless(library.AsyncByteStream):
        async def __aiter__(self):
            yield b"first"
            await trio.sleep_forever()

    strategy = Recorder()
    async with trio_client() as client:
        slow = library.Response(200, stream=Endless())
        session, _ = mocked(library, client, slow, work=1, gate=AsyncGate(strategy))
        for seconds in (0.5, 5):
            with trio.move_on_after(seconds):
                await session.get(URL)
    assert (strategy.outcomes, strategy.in_flight) == (["abandoned"] * 2, 0)


@in_virtual_time
async def test_a_cancellation_between_two_reads_is_no_sample_but_stopping_early_is(library):
    class Endless(library.AsyncByteStream):
        async def __aiter__(self):
            await trio.sleep_forever()
            yield b""

    strategy = Recorder()
    async with trio_client() as client:
        answers = [library.Response(200, stream=Endless()) for _ in range(2)]
        session, _ = mocked(library, client, *answers, gate=AsyncGate(strategy))
        for seconds_of_work in (9, 0):
            with trio.move_on_after(1):
                async with session.stream("GET", URL):
                    await trio.sleep(seconds_of_work)
    assert strategy.outcomes == ["abandoned", "succeeded"]


@in_virtual_time
async def test_a_close_that_is_cancelled_is_no_sample(library):
    class SlowToClose(library.AsyncByteStream):
        async def aclose(self):
            await trio.sleep_forever()

    strategy = Recorder()
    async with trio_client() as client:
        answer = library.Response(200, stream=SlowToClose())
        session, _ = mocked(library, client, answer, gate=AsyncGate(strategy))
        with trio.move_on_after(1):
            async with session.stream("GET", URL):
                pass
    assert strategy.outcomes == ["abandoned"]


@in_virtual_time
async def test_a_request_without_a_decision_holds_up_no_other(library):
    def limits(request):
        return [] if request.url.path == "/free" else [Limit("api", "9/s")]

    async with trio_client(Partition(for_ms=3000)) as client, trio.open_nursery() as nursery:
        session, arrivals = mocked(library, client, limits=limits, on_no_decision="wait")
        nursery.start_soon(session.get, URL)
        for _ in range(10):
            await trio.sleep(0.1)
            await session.get(URL + "free", timeout=0)
    assert len(arrivals) == 11


@in_virtual_time
async def test_the_origin_held_longest_ago_is_forgotten_first(library, monkeypatch):
    monkeypatch.setattr("ratelimitly_core.outbound._MAX_HELD_ORIGINS", 2)
    answers = [library.Response(429, headers={"Retry-After": "9"}) for _ in range(4)]
    async with trio_client() as client:
        session, _ = mocked(library, client, *answers)
        for port in (1, 2, 1, 3):
            await session.get(f"http://127.0.0.1:{port}/")
        with pytest.raises(library.PoolTimeout):
            await session.get("http://127.0.0.1:1/", timeout=1)


@in_virtual_time
async def test_a_client_of_the_other_library_is_refused_before_anything_is_sent(library):
    other = httpx2 if library is httpx else httpx
    async with trio_client() as client:
        session, arrivals = mocked(library, client)
        with pytest.raises(TypeError, match=f"from ratelimitly.outbound.{other.__name__}$"):
            await other.AsyncClient(transport=session._transport).get(URL)
    assert arrivals == []


def test_on_asyncio_and_real_sockets_a_stream_holds_its_slot(library):
    strategy = Recorder()

    async def main():
        async with ratelimitly.asyncio.Client(
            cluster.environ["RATELIMITLY_AUTH_KEY"],
            dns_server=cluster.environ["RCLIENT_DNS_SERVER"],
            policy=default_request_policy(600),
        ) as client:
            options = {"limits": Limit("api", "9/s"), "on_no_decision": "fail"}
            transport = transport_of(library, client=client, gate=AsyncGate(strategy), **options)
            async with library.AsyncClient(transport=transport, timeout=30) as session:
                async with session.stream("GET", server.url):
                    assert strategy.in_flight == 1
                return (await session.get(server.url)).text

    with LocalCluster(replicas=1) as cluster, serving() as server:
        assert asyncio.run(main()) == "hello"
    assert strategy.outcomes == ["succeeded"] * 2
