"""Real web servers on the examples, and `ratelimitly serve` for them to ask."""

import json
import os
import re
import socket
import subprocess
import sys
import sysconfig
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


class Cluster:
    """`ratelimitly serve`, which keeps its key and DNS port when it is started again."""

    def __init__(self, folder):
        self._key_file = folder / "key"
        self._dns_port = "0"

    def start(self):
        command = Path(sysconfig.get_path("scripts"), "ratelimitly")
        options = ["--replicas", "1", "--key-file", self._key_file, "--dns-port", self._dns_port]
        self._process = subprocess.Popen([command, "serve", *options], stdout=subprocess.PIPE)
        for line in self._process.stdout:
            if found := re.match(rb"export RCLIENT_DNS_SERVER=(.*:(\d+))", line):
                self._dns_port = found[2].decode()
                key = self._key_file.read_text().strip()
                self.environ = {
                    "RATELIMITLY_AUTH_KEY": key,
                    "RCLIENT_DNS_SERVER": found[1].decode(),
                }
                return
        pytest.fail("ratelimitly serve did not start")

    def stop(self):
        with self._process:
            self._process.terminate()


class Site:
    def __init__(self, port):
        self.port = port
        self.statuses = Counter()

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=30))

    def ask(self, target, connection=None, key="anybody"):
        with ExitStack() as stack:
            connection = connection or stack.enter_context(self.connect())
            method = "POST" if target == "/signup" else "GET"
            connection.request(method, target, headers={"X-API-Key": key})
            response = connection.getresponse()
            response.body = response.read()
        self.statuses[response.status] += 1
        return response

    def ask_at_once(self, targets):
        with ThreadPoolExecutor(len(targets)) as pool:
            return list(pool.map(self.ask, targets))

    def connections_to_every_worker(self, stack, each=1):
        found = defaultdict(list)
        deadline = time.monotonic() + 60
        while sum(map(len, found.values())) < each * self.workers:
            assert time.monotonic() < deadline, f"only {len(found)} workers answer"
            with ExitStack() as attempt:
                # Several at once, or the same idle worker would accept them all.
                connections = [attempt.enter_context(self.connect()) for _ in range(8)]
                for connection in connections:
                    connection.connect()
                for connection in connections:
                    worker = json.loads(self.ask("/health", connection).body).get("worker")
                    if len(found[worker]) < each:
                        found[worker].append(connection)
                    else:
                        connection.close()
                stack.push(attempt.pop_all())
        return [connection for kept in found.values() for connection in kept]


@contextmanager
def new_cluster(folder):
    cluster = Cluster(folder)
    cluster.start()
    try:
        yield cluster
    finally:
        cluster.stop()


@contextmanager
def running(command, cluster, folder):
    log = folder / "log"
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        process = subprocess.Popen(
            [sys.executable, "-m", *command.format(fd=listener.fileno()).split()],
            cwd=EXAMPLES,
            # gunicorn keeps a control socket under one of these two.
            env={**os.environ, **cluster.environ, "HOME": folder, "XDG_RUNTIME_DIR": folder},
            pass_fds=[listener.fileno()],
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        site = Site(listener.getsockname()[1])
        site.workers = int(found[1]) if (found := re.search(r"--workers (\d)", command)) else 1
        site.cluster = cluster
        yield site
    assert not re.search("Traceback|Lifespan error|ERROR", log.read_text()), log.read_text()
    assert 500 not in site.statuses
