"""Requests a second of FastAPI under uvicorn, with 64 connections and Redis a millisecond away.

`python -m tests.benchmarks.web_server` needs wrk on the path. slowapi and we take turns.
"""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from statistics import median

from tests.benchmarks import servers
from tests.benchmarks.clients import print_ratio

ROUNDS, SECONDS, CONNECTIONS = 7, 2, 64
DELAY_SECONDS = 0.001
CASES = ["fastapi", "fastapi+slowapi", "fastapi+integration"]


def forward(source, target, delay):
    with suppress(OSError), source:
        while data := source.recv(1 << 20):
            if delay:
                time.sleep(delay)
            target.sendall(data)


def delay_connections(listener, port):
    with suppress(OSError):
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for ends in (client, server, DELAY_SECONDS), (server, client, 0):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=forward, args=ends, daemon=True).start()


def start_uvicorn(stack, name, redis_port):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    settings = {"REDIS_PORT": str(redis_port), "STORE": "redis", "LISTENER": str(listener.fileno())}
    process = subprocess.Popen(
        [sys.executable, "-m", "tests.benchmarks.web_contender", name, servers.KEY, "1"],
        env=os.environ | settings,
        pass_fds=[listener.fileno()],
    )
    stack.enter_context(process)
    stack.callback(process.terminate)
    port = listener.getsockname()[1]
    with socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert b" 200 " in probe.recv(100)
    return port


def requests_a_second(port):
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}", f"http://127.0.0.1:{port}/"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec: +(\S+)", report)[1])


def main():
    with ExitStack() as stack:
        distant = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        ends = distant, stack.enter_context(servers.redis())
        threading.Thread(target=delay_connections, args=ends, daemon=True).start()
        ports = [start_uvicorn(stack, name, distant.getsockname()[1]) for name in CASES]
        turns = [[requests_a_second(port) for port in ports] for _ in range(ROUNDS)]
    for name, rates in zip(CASES, zip(*turns, strict=True), strict=True):
        print(f"{name:20} {median(rates):6.0f} requests a second")
    print_ratio("ours / slowapi", [ours / theirs for _, theirs, ours in turns])


if __name__ == "__main__":
    main()
