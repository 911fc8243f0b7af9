"""The Redis store beside the fixed window of `limits`: `python -m tests.benchmarks.redis_store`.

Both use one server, cycle through 4,096 buckets, and take turns. A ratio is the median of the
turns' ratios of this process's CPU time. The server's own time comes from its statistics.
"""

import asyncio
import statistics
import sys
import time
from itertools import cycle

import limits
import limits.aio.storage
import limits.aio.strategies

from ratelimitly import Limit
from ratelimitly.asyncio import Client as AsyncClient
from ratelimitly.blocking import Client
from tests.support.redis_server import RedisServer

TURNS, CALLS, CROWD = 41, 1024, 256
RATE = "100000000/minute"
LIMIT, ITEM = Limit("api", RATE), limits.parse(RATE)
USERS = cycle([str(number) for number in range(4096)])
BUCKETS = cycle([LIMIT.per(number) for number in range(4096)])


def cpu_us(work):
    started = time.process_time()
    work()
    return (time.process_time() - started) / CALLS * 1e6


def compare(title, ours, theirs):
    ours(), theirs()  # connections and scripts
    turns = [(cpu_us(ours), cpu_us(theirs)) for _ in range(TURNS)]
    our_us, their_us = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(other / mine for mine, other in turns)
    print(f"{title}: ours {our_us:.0f} us, limits {their_us:.0f} us, ratio {ratio:.2f}", flush=True)


def compare_blocking(server):
    storage = limits.storage.storage_from_string(f"redis://{server.address}")
    hit = limits.strategies.FixedWindowRateLimiter(storage).hit
    with Client(server.url) as client:
        compare(
            "a lone blocking call",
            lambda: [client.check(next(BUCKETS)) for _ in range(CALLS)],
            lambda: [hit(ITEM, "api", next(USERS)) for _ in range(CALLS)],
        )


def compare_on_asyncio(server):
    storage = limits.aio.storage.RedisStorage(
        f"async+redis://{server.address}", implementation="redispy"
    )
    hit = limits.aio.strategies.FixedWindowRateLimiter(storage).hit

    async def crowd(call, callers):
        async def keep_calling():
            for _ in range(CALLS // callers):
                assert await call()

        await asyncio.gather(*[keep_calling() for _ in range(callers)])

    client = AsyncClient(server.url)
    with asyncio.Runner() as runner:
        for title, callers in (("a lone asyncio call", 1), (f"{CROWD} asyncio callers", CROWD)):
            compare(
                title,
                lambda n=callers: runner.run(crowd(lambda: client.check(next(BUCKETS)), n)),
                lambda n=callers: runner.run(crowd(lambda: hit(ITEM, "api", next(USERS)), n)),
            )
        runner.run(client.aclose())


def server_us(server, work):
    server.admin.config_resetstat()
    work()
    return server.admin.info("commandstats")["cmdstat_evalsha"]["usec_per_call"]


def measure_the_server(server):
    hourly, count = Limit("users", "1000/hour"), 0
    storage = limits.storage.storage_from_string(f"redis://{server.address}")
    hit = limits.strategies.FixedWindowRateLimiter(storage).hit
    hit(ITEM, "api")

    with Client(server.url) as client:
        busy = server_us(server, lambda: [client.check(LIMIT) for _ in range(5000)])
        print(f"the server's time for a bucket with many grants: {busy:.1f} us")
        server.admin.flushall()
        for buckets in (100_000, 1_000_000):
            for first in range(count, buckets, 25):
                client.check(*[hourly.per(user) for user in range(first, first + 25)])
            count, users = buckets, iter(range(0, buckets, buckets // 20_000))
            # The rival's one key is a yardstick for the machine's speed just now.
            turns = [
                (
                    server_us(
                        server,
                        lambda u=users: [client.check(hourly.per(next(u))) for _ in range(1000)],
                    ),
                    server_us(server, lambda: [hit(ITEM, "api") for _ in range(1000)]),
                )
                for _ in range(15)
            ]
            ours, ratio = (
                statistics.median(a for a, _ in turns),
                statistics.median(a / b for a, b in turns),
            )
            each = server.admin.info("memory")["used_memory"] / buckets
            print(
                f"{buckets:,} buckets of {each:.0f} bytes: {ours:.1f} us, "
                f"{ratio:.2f} times the fixed window's"
            )


if __name__ == "__main__":
    with RedisServer(program=sys.argv[1] if sys.argv[1:] else None) as server:
        compare_blocking(server)
        compare_on_asyncio(server)
        measure_the_server(server)
