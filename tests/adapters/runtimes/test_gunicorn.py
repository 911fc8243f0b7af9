"""A client made, and used, at import under `gunicorn --preload`."""

import http.client
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support.programs import source_of_module, started

APP = """
import json, os
from ratelimitly import Limit, default_request_policy
from ratelimitly.{runtime} import Client

client = Client(policy=default_request_policy(unit_ms=600))
assert client.check(Limit("start", "1/minute"))
orders = Limit("orders", "25/minute")

def app(environ, start_response):
    granted = client.check(orders).granted
    body = json.dumps([os.getpid(), granted, client.statistics().replays]).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
"""


@contextmanager
def gunicorn(folder, worker_class, environ):
    """Yields the port. HOME is moved, as gunicorn may keep a control socket there."""
    with socket.create_server(("127.0.0.1", 0)) as listener, open(folder / "log", "w") as log:
        options = ["--preload", "-w2", f"-k{worker_class}", f"-bfd://{listener.fileno()}"]
        source = source_of_module("gunicorn", *options, "--graceful-timeout=2", "app:app")
        environ = {**os.environ, **environ, "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
        with started(source, environ, log, log, cwd=folder, pass_fds=[listener.fileno()]) as server:
            try:
                yield listener.getsockname()[1]
            finally:
                server.terminate()
                server.wait(20)
                print((folder / "log").read_text())


def get(port):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", "/")
        return json.load(connection.getresponse())


@pytest.mark.parametrize(
    ("worker_class", "runtime"),
    [("sync", "blocking"), ("gevent", "blocking"), ("gevent", "gevent")],
)
def test_pitfall_a_client_made_before_gunicorn_forks(tmp_path, cluster, worker_class, runtime):
    (tmp_path / "app.py").write_text(APP.format(runtime=runtime))
    cluster.replicas[0].delay(10)  # so that both workers wait for replies at the same time
    answers, give_up = [], time.monotonic() + 30
    with gunicorn(tmp_path, worker_class, cluster.environ) as port, ThreadPoolExecutor(8) as pool:
        while len(answers) < 48 or len({pid for pid, _, _ in answers}) < 2:
            assert time.monotonic() < give_up, "one worker never answered"
            answers += pool.map(get, [port] * 16)
            time.sleep(0.05)  # leaves the cores to a worker that is still starting
    assert sum(granted for _, granted, _ in answers) == 25
    assert {replays for _, _, replays in answers} == {0}  # no worker took another's reply
    assert cluster.replicas[0].statistics().denied == len(answers) - 25
    assert "Traceback" not in (tmp_path / "log").read_text()
