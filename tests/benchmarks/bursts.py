"""10,000 callers at once, on each runtime, under the default 60 ms policy."""

import asyncio
import logging
import socket
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count

import anyio
import click
import gevent
import trio

import ratelimitly.anyio
import ratelimitly.asyncio
import ratelimitly.gevent
import ratelimitly.trio
from ratelimitly import RCLIENT_OK, Limit
from ratelimitly.discovery import ServerEndpoint
from tests.benchmarks import servers

CALLERS = 10_000
LIMIT = Limit("burst", "1000000/second")


class RefusesLargerBuffer(socket.socket):
    def setsockopt(self, level, option, value):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_RCVBUF):
            raise OSError("refused")
        super().setsockopt(level, option, value)


async def burst_of_tasks(client, open_group, event_class, idle):
    statuses = Counter()
    all_waiting = event_class()
    arrivals = count(1)

    async def caller(number):
        if idle:
            if next(arrivals) == CALLERS:
                all_waiting.set()
            await all_waiting.wait()
        else:
            statuses[(await client.check_rate_limit([LIMIT.per(number)]))[0]] += 1

    async with client:
        await client.warm_up()
        started = time.perf_counter()
        async with open_group() as group:
            for number in range(CALLERS):
                if hasattr(group, "start_soon"):
                    group.start_soon(caller, number)
                else:
                    group.create_task(caller(number))
        return statuses, time.perf_counter() - started


def on_asyncio(options, idle):
    client = ratelimitly.asyncio.Client(**options)
    return asyncio.run(burst_of_tasks(client, asyncio.TaskGroup, asyncio.Event, idle))


def on_trio(options, idle):
    client = ratelimitly.trio.Client(**options)
    return trio.run(burst_of_tasks, client, trio.open_nursery, trio.Event, idle)


def on_anyio(options, idle):
    client = ratelimitly.anyio.Client(**options)
    return anyio.run(burst_of_tasks, client, anyio.create_task_group, anyio.Event, idle)


def on_gevent(options, idle):
    statuses = Counter()
    all_waiting = gevent.event.Event()

    def caller(number):
        if idle:
            if number == CALLERS - 1:
                all_waiting.set()
            all_waiting.wait()
        else:
            statuses[client.check_rate_limit([LIMIT.per(number)])[0]] += 1

    with ratelimitly.gevent.Client(**options) as client:
        client.warm_up()
        started = time.perf_counter()
        gevent.joinall([gevent.spawn(caller, n) for n in range(CALLERS)], raise_error=True)
        return statuses, time.perf_counter() - started


RUNTIMES = {"asyncio": on_asyncio, "trio": on_trio, "anyio": on_anyio, "gevent": on_gevent}


def options_for(ports):
    endpoints = [
        ServerEndpoint(socket.AF_INET, ("127.0.0.1", port), server_id, "s")
        for server_id, port in enumerate(ports, 1)
    ]
    return {"auth_key": servers.KEY, "resolver": lambda _: endpoints}


@contextmanager
def silent_port():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


@click.command(help=__doc__)
@click.option("--repeats", default=5, help="Bursts for each row.")
def main(repeats):
    logging.getLogger("ratelimitly").setLevel(logging.ERROR)
    with servers.responder(3) as fast, servers.serve(3) as environ, silent_port() as silent:
        healthy = options_for(fast.ports)
        small_buffer = {"socket_factory": RefusesLargerBuffer}
        oldest_dead = options_for([silent, *fast.ports[1:]])
        scenarios = {
            "healthy": healthy,
            "larger buffer refused": {**healthy, **small_buffer},
            "oldest dead": oldest_dead,
            "ratelimitly serve": {
                "auth_key": environ["RATELIMITLY_AUTH_KEY"],
                "dns_server": environ["RCLIENT_DNS_SERVER"],
            },
            "all silent": options_for([silent] * 3),
        }
        print("| replicas | runtime | fewest decided | slowest burst, ms | callers alone, ms |")
        print("|---|---|---|---|---|")
        for scenario, options in scenarios.items():
            for name, run in RUNTIMES.items():
                bursts = [run(options, idle=False) for _ in range(repeats)]
                # The runtime's own time to start and wake as many callers that ask nothing.
                alone = max(run(options, idle=True)[1] for _ in range(repeats))
                decided = min(statuses[RCLIENT_OK] for statuses, _ in bursts)
                slowest = max(seconds for _, seconds in bursts)
                times = f"{slowest * 1000:.0f} | {alone * 1000:.0f}"
                print(f"| {scenario} | {name} | {decided:,} | {times} |")


if __name__ == "__main__":
    main()
