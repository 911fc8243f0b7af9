"""Real web servers on the examples."""

import json
import os
import re
import socket
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.support.programs import source_of_module, started

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


class Site:
    def __init__(self, port):
        self.port = port
        self.statuses = Counter()

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=30))

    def ask(self, target, connection=None, key="anybody", form=None):
        with ExitStack() as stack:
            connection = connection or stack.enter_context(self.connect())
            headers = {"X-API-Key": key, "Content-Type": "application/x-www-form-urlencoded"}
            connection.request("POST" if form else "GET", target, form, headers)
            response = connection.getresponse()
            response.body = response.read()
        self.statuses[response.status] += 1
        return response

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
            time.sleep(0.05)  # leaves the cores to workers that are still starting
        return [connection for kept in found.values() for connection in kept]


@contextmanager
def running(command, url, folder):
    log = folder / "log"
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        source = source_of_module(*command.format(fd=listener.fileno()).split())
        # gunicorn keeps a control socket under one of these two.
        folders = dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(folder))
        environ = {**os.environ, "RATELIMITLY_AUTH_KEY": url, **folders}
        output = stack.enter_context(log.open("w"))
        process = stack.enter_context(
            started(
                source,
                environ,
                output,
                output,
                kind="web",
                cwd=EXAMPLES,
                pass_fds=[listener.fileno()],
            )
        )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        site = Site(listener.getsockname()[1])
        site.workers = int(found[1]) if (found := re.search(r"--workers (\d)", command)) else 1
        yield site
    assert not re.search("Traceback|Lifespan error|ERROR", log.read_text()), log.read_text()
    assert 500 not in site.statuses
