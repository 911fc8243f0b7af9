"""The other processes that benchmarks talk to. Each is started here, on loopback, and ended."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ratelimitly import parse_auth_key
from ratelimitly.local import new_auth_key
from tests.support.official import ROOT

KEY = new_auth_key()


@contextmanager
def running(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([str(part) for part in command], **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def ask(process, line=""):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline()


@cache
def _responder_program():
    program = ROOT / "build" / "responder"
    program.parent.mkdir(exist_ok=True)
    source = Path(__file__).with_name("responder.c")
    subprocess.run(["cc", "-O2", "-o", program, source, "-lcrypto"], check=True)
    return program


class Responder:
    def __init__(self, process):
        self._process = process
        self.ports = [int(port) for port in process.stdout.readline().split()]

    def datagrams_received(self):
        return int(ask(self._process))


@contextmanager
def responder(replicas, delay_ms=0, steer=False):
    secret = parse_auth_key(KEY).secret.hex()
    settings = (secret, replicas, round(delay_ms * 1000), int(not steer))
    with running(_responder_program(), *settings) as process:
        yield Responder(process)


@contextmanager
def redis():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with running(
        "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--appendonly", "no"
    ) as process:
        if not any("Ready to accept" in line for line in process.stdout):
            raise RuntimeError("redis-server did not start")
        yield port


@contextmanager
def serve(replicas):
    """`ratelimitly serve`. Yields the environment variables that it prints."""
    with running(sys.executable, "-m", "ratelimitly", "serve", "--replicas", replicas) as process:
        exports = (line.split()[1] for line in process.stdout if line.startswith("export "))
        yield dict(next(exports).replace("'", "").split("=") for _ in range(2))
