"""Virtual time beside anyio's worker threads."""

import asyncio
import threading
import time

import anyio.from_thread
import anyio.to_thread
import httpx
import pytest
from fastapi import Depends, FastAPI, HTTPException

from ratelimitly import Limit
from ratelimitly.testing import _virtual_loop
from ratelimitly.testing.asyncio import SimulatedClient, run

LIMIT = Limit("api", "2/second")


def beside_a_heartbeat(work):
    """The result of `work(client)`, and the virtual seconds that it took."""

    async def heartbeat():
        while True:
            await asyncio.sleep(0.5)

    async def main():
        beating = asyncio.create_task(heartbeat())
        async with SimulatedClient() as client:
            result = await work(client)
        beating.cancel()
        return result, asyncio.get_running_loop().time()

    return run(main())


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(_virtual_loop, "_THREAD_PATIENCE_SECONDS", 30)  # for a busy machine


def test_time_waits_for_a_plain_route_and_both_halves_of_its_dependency():
    def database():
        time.sleep(0.01)
        yield
        time.sleep(0.01)  # FastAPI runs this half under a limiter of its own

    async def four_requests(client):
        async def limited():
            if not await client.check(LIMIT):
                raise HTTPException(429)

        app = FastAPI(dependencies=[Depends(limited), Depends(database)])
        app.get("/")(lambda: time.sleep(0.01))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return [(await http.get("http://localhost/")).status_code for _ in range(4)]

    run_sync = anyio.to_thread.run_sync
    assert beside_a_heartbeat(four_requests) == ([200, 200, 429, 429], pytest.approx(0.008))
    assert anyio.to_thread.run_sync is run_sync


def test_time_passes_while_every_worker_waits_for_the_loop():
    hourly = Limit("export", "1/hour")

    async def main():
        def export():
            anyio.from_thread.run(client.acquire, hourly)
            time.sleep(0.01)
            return anyio.from_thread.run_sync(asyncio_loop.time)

        asyncio_loop, limiter = asyncio.get_running_loop(), anyio.CapacityLimiter(2)
        async with SimulatedClient() as client:
            jobs = [anyio.to_thread.run_sync(export, limiter=limiter) for _ in range(4)]
            return await asyncio.gather(*jobs)

    assert [seconds // 3600 for seconds in sorted(run(main()))] == [0, 1, 2, 3]


def test_a_worker_that_waits_for_a_sleeping_task_gets_real_time(monkeypatch):
    monkeypatch.setattr(_virtual_loop, "_THREAD_PATIENCE_SECONDS", 0.01)

    async def work(client):
        event = threading.Event()
        asyncio.get_running_loop().call_later(0.05, event.set)
        return await anyio.to_thread.run_sync(event.wait, 30)

    started = time.monotonic()
    was_set, seconds = beside_a_heartbeat(work)
    assert was_set and 0.05 <= seconds <= time.monotonic() - started
