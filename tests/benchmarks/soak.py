"""A million decisions with steering, loss and cancellations. Memory and descriptors stay flat."""

import asyncio
import gc
import logging
import os
import random
import socket
import sys
from pathlib import Path

import click

from ratelimitly import Limit, NoDecision
from ratelimitly.asyncio import Client
from tests.benchmarks import servers
from tests.benchmarks.bursts import options_for

CALLERS = 200
CHECKPOINTS = 10
LOSS = 0.05
CANCELLED = 0.02
LIMIT = Limit("soak", "1000000/second")


class Lossy(socket.socket):
    def sendto(self, data, address):
        return len(data) if random.random() < LOSS else super().sendto(data, address)


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


async def caller(client, decisions):
    while decisions:
        try:
            async with asyncio.timeout(0 if random.random() < CANCELLED else None):
                await client.check(LIMIT.per(random.getrandbits(32)))
        except (TimeoutError, NoDecision):
            continue
        decisions -= 1


async def soak(ports, decisions):
    print("| decisions | cancelled | replays | port changes | MiB | heap blocks | descriptors |")
    print("|---|---|---|---|---|---|---|")
    async with Client(**options_for(ports), socket_factory=Lossy) as client:
        for _ in range(CHECKPOINTS):
            share = decisions // CHECKPOINTS // CALLERS
            await asyncio.gather(*(caller(client, share) for _ in range(CALLERS)))
            await asyncio.sleep(0.2)  # lets the last requests pass their horizon
            gc.collect()
            totals = client.statistics()
            print(
                f"| {totals.granted + totals.denied:,} | {totals.cancelled:,} | {totals.replays:,} "
                f"| {totals.port_changes} | {resident_mib():.1f} | {sys.getallocatedblocks():,} "
                f"| {len(os.listdir('/proc/self/fd'))} |"
            )


@click.command(help=__doc__)
@click.option("--decisions", default=1_000_000)
def main(decisions):
    logging.getLogger("ratelimitly").setLevel(logging.ERROR)
    with servers.responder(2, delay_ms=3, steer=True) as responder:
        asyncio.run(soak(responder.ports, decisions))


if __name__ == "__main__":
    main()
