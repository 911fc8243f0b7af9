"""The sink writer's speed and memory: python -m tests.benchmarks.sink_writer

Exits with 1 if a runtime takes under 100,000 records a second, if a record costs over 1.3 times
as much with ten times the buffer, or if memory follows the records written and not the buffer.
"""

import asyncio
import sys
import time
import tracemalloc
from functools import partial

import trio

from ratelimitly.sink import AsyncSinkWriter, AsyncSinkWriterConfiguration, SinkWriter

RECORDS = 300_000
BUFFER = 10_000
REPEATS = 5


def records(count):
    return (b"%16d" % number for number in range(count))


def configuration(buffer):
    return AsyncSinkWriterConfiguration(500, 5_000_000, 4, buffer, 1_000, 1_000)


# An instant destination keeps the buffer nearly empty, where its size could not matter. So each
# run starts with it full.
async def write_async(count, buffer):
    async def send(batch):
        return None

    async with AsyncSinkWriter(send, configuration(buffer)) as writer:
        writer.restore(records(buffer))
        for record in records(count - buffer):
            await writer.write(record)
    return writer.statistics().delivered


def write_sync(runtime, count, buffer):
    with SinkWriter(lambda batch: None, configuration(buffer), runtime=runtime) as writer:
        writer.restore(records(buffer))
        for record in records(count - buffer):
            writer.write(record)
    return writer.statistics().delivered


RUNTIMES = {
    "asyncio": lambda count, buffer: asyncio.run(write_async(count, buffer)),
    "trio": partial(trio.run, write_async),
    "threads": partial(write_sync, "threads"),
    "gevent": partial(write_sync, "gevent"),
}


def seconds(run, buffer):
    started = time.perf_counter()
    assert run(RECORDS, buffer) == RECORDS
    return time.perf_counter() - started


def peak_megabytes(run, count):
    tracemalloc.start()
    run(count, BUFFER)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main():
    print("runtime  records/s  cost at 10x buffer  peak MB, 30,000 records  peak MB, 300,000")
    passed = True
    for name, run in RUNTIMES.items():
        pairs = [(seconds(run, BUFFER), seconds(run, 10 * BUFFER)) for _ in range(REPEATS)]
        small, large = map(min, zip(*pairs, strict=True))
        few, many = peak_megabytes(run, RECORDS // 10), peak_megabytes(run, RECORDS)
        print(f"{name:8} {RECORDS / small:9,.0f} {large / small:19.2f} {few:24.1f} {many:17.1f}")
        passed &= RECORDS / small >= 100_000 and large / small <= 1.3 and many <= 1.3 * few
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
