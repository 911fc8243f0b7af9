"""The tester against real sockets: python -m tests.benchmarks.flow_sockets

For each built-in scenario with slots, an `AsyncSinkWriter` writes over TCP to a server that shares
no code with the tester's model. The runs go side by side, since they mostly sleep. Exits with 1 if
the gradient strategy's goodput is over ten points from the tester's.
"""

import asyncio
import itertools
import math
import sys
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import fmean

from ratelimitly.sink import AsyncSinkWriter, AsyncSinkWriterConfiguration
from ratelimitly_core import flow

CAPACITY = 750
LATENCY_MS = 160
SECONDS = 50
TESTER_SEEDS = 3


def aimd(scenario):
    requests, batch = scenario.max_in_flight_requests, scenario.max_batch_size
    scaler = flow.AIMDScalingStrategy(requests * batch)
    return flow.CongestionControlRateLimitingStrategy(requests, batch, scaler)


STRATEGIES = {"gradient": lambda _: flow.GradientRateLimitingStrategy(), "aimd": aimd}


@dataclass
class Job:
    arrived: float
    unstarted: int
    seconds: float
    answer: partial


class Server:
    """Reads lines of `id size`, and answers `id 1` for a stored batch or `id 0` for a refusal."""

    def __init__(self, scenario):
        self.scenario, (self.phase,) = scenario, scenario.phases
        self.free = round(CAPACITY * LATENCY_MS / 1000)
        self.room = self.free + scenario.queue_size
        self.queue, self.random = deque(), Random()

    async def serve(self, reader, writer):
        def answer(name, stored):
            if not writer.is_closing():
                writer.write(b"%s %d\n" % (name, stored))

        phase, random, loop = self.phase, self.random, asyncio.get_running_loop()
        async for line in reader:
            name, size = line.split()
            is_by_request = self.scenario.server == "request-slots"
            slots = self.scenario.max_batch_size if is_by_request else int(size)
            if random.random() < phase.hang:
                continue
            if slots > self.room or random.random() < phase.errors:
                loop.call_later(LATENCY_MS / 10_000, answer, name, False)
                continue
            factor = random.uniform(1 - phase.jitter, 1 + phase.jitter)
            factor *= math.exp(random.gauss(0, phase.tail) - phase.tail**2 / 2)
            self.room -= slots
            job = Job(loop.time(), slots, factor * LATENCY_MS / 1000, partial(answer, name, True))
            self.queue.append(job)
            self.start_work(job.arrived)
        writer.close()

    def start_work(self, free_since):
        while self.queue and self.free:
            job = self.queue[0]
            slots = min(self.free, job.unstarted)
            self.free -= slots
            job.unstarted -= slots
            answer = None if job.unstarted else self.queue.popleft().answer
            # Counted from when the slots were due, so that a late timer costs no capacity.
            ends = max(free_since, job.arrived) + job.seconds
            asyncio.get_running_loop().call_at(ends, self.finish, ends, slots, answer)

    def finish(self, due, slots, answer):
        self.free += slots
        self.room += slots
        if answer:
            answer()
        self.start_work(due)


async def on_sockets(scenario, strategy):
    server = await asyncio.start_server(Server(scenario).serve, "127.0.0.1", 0)
    reader, connection = await asyncio.open_connection(*server.sockets[0].getsockname())
    names, waiting = itertools.count(), {}

    async def send(batch):
        name = next(names)
        waiting[name] = asyncio.get_running_loop().create_future()
        connection.write(b"%d %d\n" % (name, len(batch)))
        return None if await waiting[name] else batch

    async def read_answers():
        async for line in reader:
            name, stored = map(int, line.split())
            if not (future := waiting.pop(name)).done():
                future.set_result(stored)

    async def write_without_end():
        for number in itertools.count():
            await writer.write(b"%d" % number)

    configuration = AsyncSinkWriterConfiguration(
        max_batch_size=scenario.max_batch_size,
        max_batch_size_in_bytes=10**6,
        max_in_flight_requests=scenario.max_in_flight_requests,
        max_buffered_requests=2_000,
        max_time_in_buffer_ms=1_000,
        max_record_size_in_bytes=100,
        rate_limiting_strategy=strategy,
        request_timeout_ms=scenario.request_timeout_ms,
        max_attempts=1_000,
    )
    async with server, AsyncSinkWriter(send, configuration) as writer:
        reading, writing = map(asyncio.create_task, (read_answers(), write_without_end()))
        await asyncio.sleep(SECONDS)
        counts = writer.statistics()
        writing.cancel()
        await writer.flush()
        connection.close()
        await reading
    return counts.delivered / (CAPACITY * SECONDS), 1 + counts.retried / counts.delivered


def in_tester(scenario, make):
    testers = [flow.RateLimitingStrategyTester(make, seed=seed) for seed in range(TESTER_SEEDS)]
    reports = [tester.run(scenario) for tester in testers]
    return (
        fmean(report.goodput_share for report in reports),
        fmean(report.attempts_per_delivery for report in reports),
    )


async def main():
    scenarios = [
        replace(each, phases=[replace(each.phases[0], duration_ms=1000 * SECONDS)])
        for each in flow.built_in_scenarios(capacity=CAPACITY, latency_ms=LATENCY_MS).values()
        if each.server != "pipeline"
    ]
    runs = list(itertools.product(scenarios, STRATEGIES))
    measured = await asyncio.gather(*(on_sockets(s, STRATEGIES[name](s)) for s, name in runs))
    print("scenario       strategy   sockets       tester")
    agrees = True
    for (scenario, name), real in zip(runs, measured, strict=True):
        model = in_tester(scenario, partial(STRATEGIES[name], scenario))
        print(
            f"{scenario.name:14} {name:9}", *("{:6.1%}, {:.2f} ".format(*x) for x in (real, model))
        )
        agrees &= name != "gradient" or abs(real[0] - model[0]) <= 0.1
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
