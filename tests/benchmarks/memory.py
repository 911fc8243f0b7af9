"""`memory://` beside the in-memory moving window of `limits`: `python -m tests.benchmarks.memory`.

The two take turns, and each figure is the median of the turns' ratios of CPU time.
"""

import gc
import logging
import statistics
import time
import tracemalloc

import limits

from ratelimitly import Limit
from ratelimitly.blocking import Client
from ratelimitly.local import memory

TURNS, CALLS, BUCKETS = 41, 2000, 100_000


def cpu_us(call):
    started = time.process_time()
    for number in range(CALLS):
        assert call(number)
    return (time.process_time() - started) / CALLS * 1e6


def compare(title, ours, theirs, reset):
    turns = []
    for _ in range(TURNS):
        memory.reset()
        reset()
        turns.append((cpu_us(ours), cpu_us(theirs)))
    our_us, their_us = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(mine / other for mine, other in turns)
    print(f"{title}: ours {our_us:.1f} us, limits {their_us:.1f} us, ratio {ratio:.2f}")


def main():
    logging.disable()
    client, limit = Client("memory://"), Limit("api", "100000/minute")
    storage = limits.storage.MemoryStorage()
    hit = limits.strategies.MovingWindowRateLimiter(storage).hit
    item = limits.parse("100000/minute")
    compare("one bucket", lambda _: client.check(limit), lambda _: hit(item, "api"), storage.reset)
    users = [str(number % 200) for number in range(CALLS)]
    compare(
        "200 users",
        lambda number: client.check(limit.per(users[number])),
        lambda number: hit(item, "api", users[number]),
        storage.reset,
    )

    memory.reset()
    tracemalloc.start()
    for user in range(BUCKETS):
        client.check(limit.per(user))
    gc.collect()
    print(f"a bucket with one grant: {tracemalloc.get_traced_memory()[0] / BUCKETS:.0f} bytes")


if __name__ == "__main__":
    main()
