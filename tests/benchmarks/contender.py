"""One contender, in a process of its own. The official ones run this file in their environment.

usage: contender.py NAME KEY CALLERS PORT...
Each line on standard input is a number of seconds to run for, answered by one line of JSON.
"""

import importlib
import json
import os
import select
import socket
import struct
import sys
import time
from itertools import cycle

import ratelimitly
from ratelimitly.discovery import ServerEndpoint

BUCKETS = 4096
RATE = 1_000_000
USERS = [f"user-{number}" for number in range(BUCKETS)]
name, key, callers, *ports = sys.argv[1:]
callers = int(callers)
endpoints = [
    ServerEndpoint(socket.AF_INET, ("127.0.0.1", int(port)), server_id, "s")
    for server_id, port in enumerate(ports, 1)
]
# Patient, so that a noisy machine causes no replays or timeouts.
options = {"policy": ratelimitly.default_request_policy(200), "resolver": lambda _: endpoints}


def resources_of(user):
    bucket_id = ratelimitly.r_client_derive_bucket_id(user, 1000, RATE)
    return [ratelimitly.ResourceRequest(bucket_id, 1000, RATE, 1)]


REQUESTS = [resources_of(user) for user in USERS]


def granted(answer):
    return answer[1] is not None and answer[1].success


class Slice:
    """Times calls until `seconds` have passed."""

    def __init__(self, seconds):
        self.latencies = []
        self.failures = 0
        self.cpu = time.process_time()
        self.started = time.perf_counter()
        self.ends = self.started + seconds

    def run(self, call, arguments, succeeded):
        clock, record, ends = time.perf_counter, self.latencies.append, self.ends
        before = clock()
        for argument in arguments:
            if not succeeded(call(argument)):
                self.failures += 1
            after = clock()
            record(after - before)
            if after > ends:
                return
            before = after

    async def run_async(self, call, arguments, succeeded):
        clock, record, ends = time.perf_counter, self.latencies.append, self.ends
        before = clock()
        for argument in arguments:
            if not succeeded(await call(argument)):
                self.failures += 1
            after = clock()
            record(after - before)
            if after > ends:
                return
            before = after

    def report(self):
        cpu, wall = time.process_time() - self.cpu, time.perf_counter() - self.started
        figures = {"cpu": cpu, "wall": wall, "failures": self.failures}
        print(json.dumps({**figures, "latencies": self.latencies}), flush=True)


def slices():
    for line in sys.stdin:
        current = Slice(float(line))
        yield current
        current.report()


def serve_sync(call, arguments=REQUESTS, succeeded=granted):
    arguments = cycle(arguments)
    for current in slices():
        current.run(call, arguments, succeeded)


async def serve_async(open_group, call, arguments=REQUESTS, succeeded=granted):
    arguments = cycle(arguments)
    for current in slices():
        async with open_group() as group:
            for _ in range(callers):
                if hasattr(group, "start_soon"):
                    group.start_soon(current.run_async, call, arguments, succeeded)
                else:
                    group.create_task(current.run_async(call, arguments, succeeded))


def run_floor():
    """No client at all: encrypt, send, receive, decrypt."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    info = ratelimitly.parse_auth_key(key)
    cipher = AESGCM(info.secret)
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    pack_start = struct.Struct("<HHQ16sQ4xHH12s").pack
    pack_pdu = struct.Struct("<HHIHH16sIIH2x").pack
    address = endpoints[0].address

    def call(resources):
        random = os.urandom(28)
        nonce = random[16:]
        unix_ms = time.time_ns() // 1_000_000
        start = pack_start(0x4C52, 40, info.key_id, random, unix_ms, 0x4541, 32, nonce)
        pdu = pack_pdu(0x5452, 40, 600, 0, 1, resources[0].bucket_id, 1000, RATE, 1)
        sealed = cipher.encrypt(nonce, pdu, start)
        sock.sendto(start + sealed[-16:] + sealed[:-16], address)
        poller.poll(600)
        reply = sock.recv(2048, socket.MSG_DONTWAIT)
        return not cipher.decrypt(reply[44:56], reply[72:] + reply[56:72], reply[:56])[36]

    serve_sync(call, succeeded=bool)


def run_blocking():
    serve_sync(ratelimitly.RateLimitlyClient(key, **options).check_rate_limit)


def run_check(method="check"):
    ask = getattr(ratelimitly.RateLimitlyClient(key, **options), method)
    limit = ratelimitly.Limit("api", f"{RATE}/second")
    serve_sync(lambda user: ask(limit.per(user)), USERS, bool)


def run_acquire():
    run_check("acquire")


def serve_on_chosen_loop(call, arguments):
    import asyncio

    run = importlib.import_module(os.environ.get("LOOP", "asyncio")).run
    run(serve_async(asyncio.TaskGroup, call, arguments, bool))


def run_check_async(method="check"):
    ask = getattr(ratelimitly.AsyncRateLimitlyClient(key, **options), method)
    limit = ratelimitly.Limit("api", f"{RATE}/second")
    serve_on_chosen_loop(lambda user: ask(limit.per(user)), USERS)


def run_acquire_async():
    run_check_async("acquire")


def run_derive():
    """What `check(limit.per(user))` does, written with the official surface."""
    client = ratelimitly.RateLimitlyClient(key, **options)
    serve_sync(lambda user: client.check_rate_limit(resources_of(user)), USERS)


def run_asyncio(run=None):
    import asyncio

    client = ratelimitly.AsyncRateLimitlyClient(key, **options)
    (run or asyncio.run)(serve_async(asyncio.TaskGroup, client.check_rate_limit))


def run_uvloop():
    import uvloop

    run_asyncio(uvloop.run)


async def serve_structured(client_class, open_group):
    async with client_class(key, **options) as client:
        await serve_async(open_group, client.check_rate_limit)


def run_trio():
    import trio

    from ratelimitly.trio import Client

    trio.run(serve_structured, Client, trio.open_nursery)


def run_anyio_asyncio(backend="asyncio"):
    import anyio

    from ratelimitly.anyio import Client

    anyio.run(serve_structured, Client, anyio.create_task_group, backend=backend)


def run_anyio_trio():
    run_anyio_asyncio("trio")


def run_gevent():
    import gevent

    from ratelimitly.gevent import Client

    work = (Client(key, **options).check_rate_limit, cycle(REQUESTS), granted)
    for current in slices():
        gevent.joinall([gevent.spawn(current.run, *work) for _ in range(callers)], raise_error=True)


def run_limits():
    """With the fixed window, which is the cheapest strategy of `limits`."""
    import limits

    storage = limits.storage.RedisStorage(f"redis://127.0.0.1:{ports[0]}")
    limiter = limits.strategies.FixedWindowRateLimiter(storage)
    limit = limits.RateLimitItemPerSecond(RATE)
    serve_sync(lambda user: limiter.hit(limit, user), USERS, bool)


def run_limits_async():
    import asyncio

    import limits

    storage = limits.aio.storage.RedisStorage(
        f"async+redis://127.0.0.1:{ports[0]}", implementation="redispy", max_connections=callers
    )
    limiter = limits.aio.strategies.FixedWindowRateLimiter(storage)
    limit = limits.RateLimitItemPerSecond(RATE)
    asyncio.run(serve_async(asyncio.TaskGroup, lambda user: limiter.hit(limit, user), USERS, bool))


if __name__ == "__main__":
    globals()[f"run_{name}"]()
