"""httpx's and httpx2's async clients, in virtual time."""

import asyncio
import importlib
import time
from contextlib import suppress
from email.utils import formatdate

import httpx
import httpx2
import pytest
import trio

import ratelimitly.asyncio
import ratelimitly.outbound.httpx
import ratelimitly.outbound.httpx2
from ratelimitly import Limit, TimedOut
from ratelimitly.flow import AsyncGate
from ratelimitly_core.testing import Partition
from tests.adapters.outbound.server import serving
from tests.adapters.test_gate import Recorder
from tests.adapters.virtual import in_virtual_time, trio_client

URL = "http://127.0.0.1/"
both_ways = pytest.mark.parametrize("way", ["attach", "transport"])
# For what the core decides, whichever library sends the request.
once = pytest.mark.parametrize("library", [httpx], ids=["httpx"])


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


def limited(library, client, inner, way="attach", **options):
    ours = getattr(ratelimitly.outbound, library.__name__)
    options = {"client": client, "limits": [], "on_no_decision": "fail", **options}
    if way == "attach":
        return ours.attach(library.AsyncClient(transport=inner, timeout=None), **options)
    transport = ours.AsyncTransport(transport=inner, **options)
    return library.AsyncClient(transport=transport, timeout=None)


def mocked(library, client, *answers, work=0, **options):
    """A session whose requests get these answers, and then 200s, and the times they arrived."""
    arrivals, answers = [], list(answers)

    async def answer(request):
        arrivals.append(trio.current_time())
        await trio.sleep(work() if callable(work) else work)
        return answers.pop(0) if answers else library.Response(200)

    return limited(library, client, library.MockTransport(answer), **options), arrivals


def most_within(seconds, arrivals):
    return max(sum(first <= each < first + seconds for each in arrivals) for first in arrivals)


@once
@in_virtual_time
async def test_the_wait_for_a_grant_is_no_part_of_the_latency(library):
    strategy = Recorder(most=5)
    async with trio_client() as client, trio.open_nursery() as nursery:
        limit = Limit("api", "1 per 10 s")
        session, arrivals = mocked(library, client, work=1, limits=limit, gate=AsyncGate(strategy))
        for _ in range(3):
            nursery.start_soon(session.get, URL)
    assert arrivals == pytest.approx([0, 10, 20], abs=0.5)
    ended = zip(strategy.outcomes, strategy.latencies, strict=True)
    assert [ms for outcome, ms in ended if outcome != "abandoned"] == pytest.approx([1000] * 3)


@pytest.mark.parametrize(("ahead", "seconds"), [(40, 40), (9999, 45), (-5, 0)])
@once
@in_virtual_time
async def test_a_date_holds_the_origin_up_to_the_cap(library, ahead, seconds):
    headers = {"Retry-After": formatdate(time.time() + ahead, usegmt=True)}
    async with trio_client() as client:
        busy = library.Response(429, headers=headers)
        session, arrivals = mocked(library, client, busy, max_retry_after=45)
        await session.get(URL)
        await session.get("http://127.0.0.1:80/other")
    assert arrivals[1] == pytest.approx(seconds, abs=4.5)


@once
@in_virtual_time
async def test_a_hold_also_stops_those_who_were_waiting_and_they_leave_at_the_limits_pace(library):
    busy = library.Response(429, headers={"Retry-After": "35"})
    async with trio_client() as client, trio.open_nursery() as nursery:
        session, arrivals = mocked(library, client, busy, work=1, limits=Limit("api", "1 per 10 s"))
        for _ in range(3):
            nursery.start_soon(session.get, URL)
    assert arrivals == pytest.approx([0, 36, 46], abs=0.5)


@once
@in_virtual_time
async def test_one_timeout_covers_the_hold_and_the_grant(library):
    busy = library.Response(429, headers={"Retry-After": "3"})
    async with trio_client() as client:
        session, _ = mocked(library, client, busy, limits=Limit("api", "1 per 6 s"))
        await session.get(URL)
        with pytest.raises(library.PoolTimeout):
            await session.get(URL, timeout=library.Timeout(99, pool=4))
    assert 3 <= trio.current_time() < 4.1


@once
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


@once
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


@both_ways
@in_virtual_time
async def test_a_cancelled_request_or_read_is_no_sample(library, way):
    class Endless(library.AsyncByteStream):
        async def __aiter__(self):
            yield b"first"
            await trio.sleep_forever()

    strategy = Recorder()
    async with trio_client() as client:
        slow = library.Response(200, stream=Endless())
        session, _ = mocked(library, client, slow, work=1, gate=AsyncGate(strategy), way=way)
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


@once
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


@once
@in_virtual_time
async def test_the_origin_held_longest_ago_is_forgotten_first(library, monkeypatch):
    monkeypatch.setattr("ratelimitly_core.outbound._MAX_HOLDS", 2)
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
        session, arrivals = mocked(library, client, way="transport")
        with pytest.raises(TypeError, match=f"from ratelimitly.outbound.{other.__name__}$"):
            await other.AsyncClient(transport=session._transport).get(URL)
    assert arrivals == []


@once
@in_virtual_time
async def test_a_host_that_is_out_of_tokens_leaves_the_slots_to_others(library):
    def limits(request):
        return Limit("host", "1/minute").per(request.url.port)

    async with trio_client() as client, trio.open_nursery() as nursery:
        gate = AsyncGate(Recorder(most=2))
        session, arrivals = mocked(library, client, work=1, limits=limits, gate=gate)
        for _ in range(6):
            nursery.start_soon(session.get, "http://127.0.0.1:1/")
        await trio.sleep(5)
        await session.get("http://127.0.0.1:2/")
    assert arrivals == pytest.approx([0, 5, 60, 120, 180, 240, 300], abs=0.5)


@once
@pytest.mark.parametrize("slots", [2, 50])
@in_virtual_time
async def test_no_grant_waits_for_a_slot_and_none_is_wasted(library, slots):
    def work():  # first the limit holds requests back, and then the gate does
        return 9 - trio.current_time() if 1.5 < trio.current_time() < 9 else 0.01

    daily = Limit("api", "1000/day")
    async with trio_client() as client:
        options = {"limits": [Limit("api", "20/s"), daily], "gate": AsyncGate(Recorder(slots))}
        session, arrivals = mocked(library, client, work=work, **options)
        async with trio.open_nursery() as nursery:
            for _ in range(150):
                nursery.start_soon(session.get, URL)
        assert (await client.peek(daily)).limits[0].used == len(arrivals) == 150
    assert most_within(0.99, arrivals) == 20 and arrivals[-1] < 15


@once
@in_virtual_time
async def test_a_stuck_gate_holds_up_nobody_else_who_needs_its_limit(library):
    limit = Limit("api", "2/s")
    async with trio_client() as client, trio.open_nursery() as nursery:
        session, _ = mocked(library, client, work=2, limits=limit, gate=AsyncGate(Recorder()))
        for _ in range(5):
            nursery.start_soon(session.get, URL)
        await trio.sleep(0.01)
        await client.acquire(limit)
        assert trio.current_time() < 1


@once
@pytest.mark.parametrize(("choice", "sent"), [("send", 5), ("wait", 5), ("fail", 0)])
@in_virtual_time
async def test_an_outage_behind_a_busy_gate_goes_as_told(library, choice, sent):
    async def get():
        with suppress(library.ConnectError):
            await session.get(URL)

    strategy = Recorder()
    async with trio_client(Partition(for_ms=20_000)) as client, trio.open_nursery() as nursery:
        options = {"limits": Limit("api", "9/s"), "on_no_decision": choice}
        session, arrivals = mocked(library, client, work=1, gate=AsyncGate(strategy), **options)
        for _ in range(5):
            nursery.start_soon(get)
    assert (len(arrivals), most_within(1, arrivals or [0]), strategy.in_flight) == (sent, 1, 0)
    assert all((each >= 20) == (choice == "wait") for each in arrivals)


def stalling(library, arrivals, *, connections, until):
    """The library's own transport and pool, on a network whose server stalls until then."""
    core = importlib.import_module(library.__name__.replace("httpx", "httpcore"))

    class Stream(core.AsyncMockStream):
        async def write(self, buffer, timeout=None):
            if buffer.startswith(b"GET"):
                arrivals.append(trio.current_time())

        async def read(self, max_bytes, timeout=None):
            await trio.sleep_until(until)
            return b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"

    class Network(core.AsyncMockBackend):
        async def connect_tcp(self, *arguments, **options):
            return Stream([])

    transport = library.AsyncHTTPTransport(verify=False)
    transport._pool = core.AsyncConnectionPool(
        max_connections=connections, network_backend=Network([])
    )
    return transport


@both_ways
@in_virtual_time
async def test_grants_do_not_pile_up_behind_a_full_pool(library, way):
    arrivals = []
    async with trio_client() as client, trio.open_nursery() as nursery:
        inner = stalling(library, arrivals, connections=10, until=9.5)
        session = limited(library, client, inner, way, limits=Limit("api", "5/s"))
        for _ in range(40):
            nursery.start_soon(session.get, URL)
    assert most_within(0.99, arrivals) == 5 and len(arrivals) == 40 and arrivals[-1] < 16


@in_virtual_time
async def test_a_request_that_gives_up_on_the_pool_holds_up_no_other(library):
    arrivals, strategy = [], Recorder(most=9)
    async with trio_client() as client, trio.open_nursery() as nursery:
        inner = stalling(library, arrivals, connections=1, until=5)
        options = {"limits": Limit("api", "5/s"), "gate": AsyncGate(strategy)}
        session = limited(library, client, inner, **options)
        nursery.start_soon(session.get, URL)
        await trio.sleep(1)
        with trio.move_on_after(1):
            await session.get(URL)
        with pytest.raises(library.PoolTimeout):
            await session.get(URL, timeout=1)
        await session.get(URL)
    assert arrivals == pytest.approx([0, 5], abs=0.1) and strategy.in_flight == 0


@both_ways
@in_virtual_time
async def test_a_stream_may_be_closed_while_another_task_reads_it(library, way):
    closed = trio.Event()

    class UntilClosed(library.AsyncByteStream):
        async def __aiter__(self):
            yield b"first"
            await closed.wait()
            raise library.ReadError("closed")

        async def aclose(self):
            closed.set()
            await trio.sleep(1)

    async def read():
        with pytest.raises(library.ReadError):
            await response.aread()

    strategy = Recorder()
    async with trio_client() as client, trio.open_nursery() as nursery:
        answer = library.Response(200, stream=UntilClosed())
        session, _ = mocked(library, client, answer, gate=AsyncGate(strategy), way=way)
        response = await session.send(session.build_request("GET", URL), stream=True)
        nursery.start_soon(read)
        await trio.sleep(1)
        await response.aclose()
    assert strategy.outcomes == ["succeeded"]


@both_ways
def test_on_asyncio_and_real_sockets_a_stream_holds_its_slot(library, way, monkeypatch):
    strategy = Recorder()

    async def main():
        inner = library.AsyncHTTPTransport(verify=False, proxy=proxy.url)
        options = {"limits": Limit("api", "99/s"), "gate": AsyncGate(strategy)}
        async with (
            ratelimitly.asyncio.Client("memory://") as client,
            limited(library, client, inner if way == "attach" else None, way, **options) as session,
        ):
            async with session.stream("GET", server.url):
                assert strategy.in_flight == 1
            return (await session.get(server.url)).text

    with serving() as proxy, serving() as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert asyncio.run(main()) == "hello"
    assert strategy.outcomes == ["succeeded"] * 2 and proxy.seen["GET"] == 2
