"""Threads on one blocking client: `python -m tests.benchmarks.threads [--against CHECKOUT]`.

Each case has its own process, and the cases take turns, so that noise meets them all alike.
`--against` adds the same cases from another checkout of this project.
"""

import argparse
import json
import os
import socket
import sys
import threading
import time
from contextlib import ExitStack
from statistics import median

TURNS = 7
SLICE_SECONDS = 1.0
# Callers, whether they share one client, and threads that only compute.
CASES = {
    "12 on one client, 2 busy": (12, True, 2),
    "12 with a client each, 2 busy": (12, False, 2),
    "64 on one client": (64, True, 0),
}


def contend(key, port, callers, shared, busy):
    """Each line on standard input starts one slice, which is answered by one line of JSON."""
    from ratelimitly import Limit, default_request_policy
    from ratelimitly.blocking import Client
    from ratelimitly_core import ServerEndpoint

    endpoints = [ServerEndpoint(socket.AF_INET, ("127.0.0.1", port), 1, "s")]
    options = {"policy": default_request_policy(600), "resolver": lambda _: endpoints}
    clients = [Client(key, **options) for _ in range(1 if shared else callers)]
    limit = Limit("api", "1000000/second")

    def call(client):
        started.wait()
        while (before := time.perf_counter()) < ends:
            assert client.check(limit)
            waits.append(time.perf_counter() - before)

    def compute():
        started.wait()
        while time.perf_counter() < ends:
            sum(range(1000))

    for client in clients:
        client.check(limit)
    for _ in sys.stdin:
        waits, started = [], threading.Event()
        threads = [
            threading.Thread(target=call, args=[clients[number % len(clients)]])
            for number in range(callers)
        ] + [threading.Thread(target=compute) for _ in range(busy)]
        for thread in threads:
            thread.start()
        ends = time.perf_counter() + SLICE_SECONDS
        started.set()
        for thread in threads:
            thread.join()
        print(json.dumps([1000 * median(waits), len(waits) / SLICE_SECONDS]), flush=True)


def main():
    from tests.benchmarks.servers import KEY, ROOT, ask, responder, running

    parser = argparse.ArgumentParser()
    parser.add_argument("--against", metavar="CHECKOUT")
    against = parser.parse_args().against
    trees = {"": ROOT, **({"other: ": against} if against else {})}
    with ExitStack() as stack:
        [port] = stack.enter_context(responder(1)).ports
        processes = {}
        for prefix, tree in trees.items():
            path = f"PYTHONPATH={tree}{os.pathsep}{tree}/adapters"
            for name, case in CASES.items():
                command = ("env", path, sys.executable, __file__, json.dumps([KEY, port, *case]))
                processes[prefix + name] = stack.enter_context(running(*command))
        turns = [
            {name: json.loads(ask(process)) for name, process in processes.items()}
            for _ in range(TURNS)
        ]

    for name in processes:
        wait_ms, rate = (median(turn[name][column] for turn in turns) for column in (0, 1))
        print(f"{name:40} median wait {wait_ms:8.2f} ms {rate:10,.0f} decisions/s")
    shared, apart, crowd = CASES
    for prefix in trees:
        ratio = median(turn[prefix + shared][0] / turn[prefix + apart][0] for turn in turns)
        print(f"{prefix}wait on one client over a client each: {ratio:.2f}")
    if against:
        ratio = median(turn[crowd][1] / turn[f"other: {crowd}"][1] for turn in turns)
        print(f"decisions of 64 threads over the other checkout's: {ratio:.2f}")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        contend(*json.loads(sys.argv[1]))
    else:
        main()
