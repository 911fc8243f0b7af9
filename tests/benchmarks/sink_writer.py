"""The sink writer's CPU time and memory: `python -m tests.benchmarks.sink_writer`.

Exits with 1 if a record costs over 1.3 times as much with ten times the buffer, if memory follows
the records written and not the buffer, or if ten times as many waiting tasks cost over twelve times
as much. `--against CHECKOUT` also compares the blocking `write` with that of another checkout,
such as one of 1.0.0, and fails if ours costs more.
"""

import argparse
import asyncio
import gc
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import anyio
import trio

from ratelimitly.sink import AsyncSinkWriter, AsyncSinkWriterConfiguration, SinkWriter

ROOT = Path(__file__).parents[2]
RECORDS = 200_000
BUFFER = 10_000
REPEATS = 7


def records(count):
    return (b"%16d" % number for number in range(count))


def configuration(buffer, batch=500):
    return AsyncSinkWriterConfiguration(batch, 5_000_000, 4, buffer, 1_000, 1_000)


async def discard(batch):
    await anyio.lowlevel.checkpoint()


# An instant destination keeps the buffer nearly empty, where its size could not matter. So each
# run starts with it full.
async def write_async(count, buffer):
    async with AsyncSinkWriter(discard, configuration(buffer)) as writer:
        writer.restore(records(buffer))
        for record in records(count - buffer):
            await writer.write(record)
    assert writer.statistics().delivered == count


def write_sync(runtime, count, buffer):
    with SinkWriter(lambda batch: None, configuration(buffer), runtime=runtime) as writer:
        writer.restore(records(buffer))
        for record in records(count - buffer):
            writer.write(record)
    assert writer.statistics().delivered == count


RUNTIMES = {
    "asyncio": lambda count, buffer: asyncio.run(write_async(count, buffer)),
    "trio": partial(trio.run, write_async),
    "threads": partial(write_sync, "threads"),
    "gevent": partial(write_sync, "gevent"),
}


async def crowd(tasks, flushes):
    """Each task writes one record. They all wait at once: in `flush`, or else for room."""

    async def produce():
        await writer.write(b"record")
        if flushes:
            await writer.flush()

    config = configuration(tasks + 11 if flushes else 11, batch=10)
    async with AsyncSinkWriter(discard, config) as writer, anyio.create_task_group() as group:
        writer.restore([] if flushes else records(21))
        for _ in range(tasks):
            group.start_soon(produce)
    assert writer.statistics().delivered == tasks + (0 if flushes else 21)


def cpu_seconds(call):
    """Without the collector, whose passes over live tasks are no work of the writer's."""
    gc.collect()
    gc.disable()
    started = time.process_time()
    call()
    seconds = time.process_time() - started
    gc.enable()
    return seconds


def compare(measure_first, measure_second):
    """The first's median, and the median ratio of the second to it, from runs that alternate."""
    pairs = [(measure_first(), measure_second()) for _ in range(REPEATS)]
    firsts, ratios = zip(*((first, second / first) for first, second in pairs), strict=True)
    return statistics.median(firsts), statistics.median(ratios)


def peak_megabytes(run, count):
    tracemalloc.start()
    run(count, BUFFER)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure_records():
    print("runtime  records/CPU second  cost at 10x buffer  peak MB  peak MB, 5x the records")
    for name, run in RUNTIMES.items():
        seconds, ratio = compare(
            *(partial(cpu_seconds, partial(run, RECORDS, size)) for size in (BUFFER, 10 * BUFFER))
        )
        few, many = peak_megabytes(run, RECORDS // 5), peak_megabytes(run, RECORDS)
        print(f"{name:8} {RECORDS / seconds:18,.0f} {ratio:19.2f} {few:8.1f} {many:24.1f}")
        yield ratio <= 1.3 and many <= 1.3 * few


def measure_crowds():
    print("runtime  tasks that       tasks  us for each  cost of 10x the tasks")
    for backend in ("asyncio", "trio"):
        for flushes, tasks in ((True, 100), (True, 1000), (False, 2000)):
            runs = (
                partial(anyio.run, crowd, count, flushes, backend=backend)
                for count in (tasks, 10 * tasks)
            )
            seconds, ratio = compare(*(partial(cpu_seconds, run) for run in runs))
            what = "write and flush" if flushes else "wait for room"
            print(f"{backend:8} {what:15} {tasks:6} {1e6 * seconds / tasks:12.0f} {ratio:22.1f}")
            yield ratio <= 12


# It counts every thread's time. A trickle leaves the writer's threads asleep between records.
BLOCKING_PROGRAM = """
import sys, time
from ratelimitly.sink import AsyncSinkWriterConfiguration, SinkWriter
count, pause = int(sys.argv[1]), float(sys.argv[2])
config = AsyncSinkWriterConfiguration(500, 5_000_000, 4, 10_000, 1_000, 1_000)
started = time.process_time()
with SinkWriter(lambda batch: None, config) as writer:
    for _ in range(count):
        writer.write(b"sixteen byte rec")
        if pause:
            time.sleep(pause)
print((time.process_time() - started) / count)
"""


def blocking_seconds(tree, count, pause):
    environment = {**os.environ, "PYTHONPATH": f"{tree}{os.pathsep}{tree}/adapters"}
    command = [sys.executable, "-P", "-c", BLOCKING_PROGRAM, str(count), str(pause)]
    return float(subprocess.check_output(command, env=environment))


def measure_against(checkout):
    print("blocking writes  us for each there  our cost over that")
    for name, count, pause in (("flat out", RECORDS, 0), ("in a trickle", 5000, 0.0001)):
        seconds, ratio = compare(
            *(partial(blocking_seconds, tree, count, pause) for tree in (checkout, ROOT))
        )
        print(f"{name:16} {1e6 * seconds:17.2f} {ratio:19.2f}")
        # A trickle's time is mostly that of its sleeps, and so is noisier.
        yield ratio <= (1.1 if pause else 1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--against", metavar="CHECKOUT", type=Path)
    checkout = parser.parse_args().against
    passed = [*measure_against(checkout.resolve())] if checkout else []
    passed += [*measure_crowds(), *measure_records()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
