"""10,000 callers at once, on each runtime, under the default 60 ms policy."""

import asyncio
import errno
import gc
import logging
import socket
import time
from collections import Counter
from contextlib import contextmanager
from statistics import median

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
REQUESTS = [[Limit("burst", "1000000/second").per(number)] for number in range(CALLERS)]


class RefusesLargerBuffer(socket.socket):
    def setsockopt(self, level, option, value):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_RCVBUF):
            raise OSError(errno.ENOBUFS, "refused")
        super().setsockopt(level, option, value)


class Burst:
    def __init__(self):
        gc.collect()
        self.statuses = Counter()
        self._arrivals = 0
        self._began = time.perf_counter()
        self._cpu_before = time.process_time()

    def arrive(self):
        """Returns whether this is the last caller to start."""
        self._arrivals += 1
        self._all_started = time.perf_counter()
        return self._arrivals == CALLERS

    def end(self):
        now = time.perf_counter()
        self.total_ms = (now - self._began) * 1000
        self.after_start_ms = (now - self._all_started) * 1000
        self.idle_ms = max(0, self.total_ms - (time.process_time() - self._cpu_before) * 1000)
        return self


async def burst_of_tasks(client, open_group, event_class, idle):
    all_waiting = event_class()

    async def caller(request):
        if burst.arrive():
            all_waiting.set()
        if idle:
            await all_waiting.wait()
        else:
            burst.statuses[(await client.check_rate_limit(request))[0]] += 1

    async with client:
        await client.warm_up()
        burst = Burst()
        async with open_group() as group:
            for request in REQUESTS:
                if hasattr(group, "start_soon"):
                    group.start_soon(caller, request)
                else:
                    group.create_task(caller(request))
        return burst.end()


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
    all_waiting = gevent.event.Event()

    def caller(request):
        if burst.arrive():
            all_waiting.set()
        if idle:
            all_waiting.wait()
        else:
            burst.statuses[client.check_rate_limit(request)[0]] += 1

    with ratelimitly.gevent.Client(**options) as client:
        client.warm_up()
        burst = Burst()
        gevent.joinall([gevent.spawn(caller, request) for request in REQUESTS], raise_error=True)
        return burst.end()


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
        print("| replicas | runtime | fewest decided | ms in all | after the last start | idle |")
        print("|---|---|---|---|---|---|")
        for scenario, options in scenarios.items():
            for name, run in RUNTIMES.items():
                print_row(scenario, name, [run(options, idle=False) for _ in range(repeats)])
        # The runtime's own time to start and wake as many callers, which ask nothing.
        for name, run in RUNTIMES.items():
            print_row("no calls", name, [run(healthy, idle=True) for _ in range(repeats)])


def print_row(scenario, runtime, bursts):
    decided = min(burst.statuses[RCLIENT_OK] for burst in bursts)
    total_ms = median(burst.total_ms for burst in bursts)
    after_start_ms = median(burst.after_start_ms for burst in bursts)
    idle_ms = median(burst.idle_ms for burst in bursts)
    times = f"{total_ms:.0f} | {after_start_ms:.0f} | {idle_ms:.0f}"
    print(f"| {scenario} | {runtime} | {decided:,} | {times} |")


if __name__ == "__main__":
    main()
