"""The examples, under real servers, against `ratelimitly serve`."""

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

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="servers inherit a socket")

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"
COMMANDS = {
    "uvicorn": "uvicorn --fd {fd} web_fastapi:app",
    "hypercorn": "hypercorn --worker-class trio --bind fd://{fd} web_trio:app",
    "gunicorn": "gunicorn --workers 4 --worker-class gevent --keep-alive 60 --bind fd://{fd} "
    "web_flask:app",
}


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
        self._port = port
        self.statuses = Counter()

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self._port, timeout=30))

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
def running(server, folder):
    cluster = Cluster(folder)
    cluster.start()
    log = folder / "log"
    with ExitStack() as stack:
        stack.callback(cluster.stop)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        process = subprocess.Popen(
            [sys.executable, "-m", *COMMANDS[server].format(fd=listener.fileno()).split()],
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
        site.workers = 4 if server == "gunicorn" else 1
        site.cluster = cluster
        yield site
    assert not re.search("Traceback|Lifespan error|ERROR", log.read_text()), log.read_text()
    assert 500 not in site.statuses


@pytest.fixture(scope="module", params=COMMANDS)
def site(request, tmp_path_factory):
    with running(request.param, tmp_path_factory.mktemp(request.param)) as site:
        yield site


def test_concurrent_load_on_every_worker_is_admitted_exactly_to_the_limit(site):
    with ExitStack() as stack:
        connections = site.connections_to_every_worker(stack, each=16 // site.workers)

        def load(connection):
            return [site.ask("/signup", connection).status for _ in range(25)]

        with ThreadPoolExecutor(16) as pool:
            statuses = Counter(status for each in pool.map(load, connections) for status in each)
    assert statuses == {200: 100, 429: 300}


def test_costs_keys_and_headers(site):
    granted = site.ask("/search?count=45", key="ada")
    assert json.loads(granted.body) == {"results_left": 5}
    assert granted.headers["X-RateLimit-Remaining"] == "5"
    denied = site.ask("/search?count=10", key="ada")
    assert (denied.status, denied.headers["Retry-After"]) == (429, "6")
    assert site.ask("/search?count=10", key="bob").status == 200
    for count in ("70000", "-1", "many"):
        assert site.ask(f"/search?count={count}").status == 400


@pytest.mark.parametrize("path", ["//search", "/search%0A", "/%73earch", "http://x/search"])
def test_no_spelling_of_a_path_escapes_its_limit(site, path):
    assert site.ask(f"{path}?count=51", key="mallory").status == 429


def test_a_slow_backend_is_shed_until_its_samples_expire(site):
    slow = site.ask_at_once(["/report?work_ms=150"] * 3)
    assert [each.status for each in slow] == [200] * 3
    shed = site.ask_at_once(["/report"] * 8)
    assert {(each.status, each.headers["Retry-After"]) for each in shed} == {(503, "2")}
    time.sleep(2)
    assert site.ask("/report").status == 200


def test_each_choice_holds_through_an_outage_and_service_recovers(site):
    with ExitStack() as stack:
        connections = site.connections_to_every_worker(stack)
        site.cluster.stop()

        def search_thrice(connection):
            return [site.ask("/search?count=25", connection, "eve").status for _ in range(3)]

        with ThreadPoolExecutor(site.workers) as pool:
            local = pool.map(search_thrice, connections)
            others = site.ask_at_once(["/signup", "/report", "/health"] * 4)
        assert [each.status for each in others] == [503, 200, 200] * 4
        assert list(local) == [[200, 200, 429]] * site.workers  # each process counts for itself

        site.cluster.start()
        deadline = time.monotonic() + 30
        for connection in connections:
            while (status := site.ask("/signup", connection).status) == 503:
                assert time.monotonic() < deadline
            assert status == 200
        # One shared bucket again, which the stand-ins have not charged.
        shared = [site.ask("/search?count=25", each, "eve").status for each in connections * 3]
        assert shared == [200, 200] + [429] * (len(shared) - 2)
