"""Real Redis and Valkey servers on loopback, which tests start and end themselves."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PROGRAMS = ("redis-server", "valkey-server")
PATIENT = "socket_timeout=30"
"""For tests that are not about deadlines, as a busy machine can hold a server up for a second."""


def find_program(*names):
    """The first of them on the path. Without one the test skips, or in CI it fails."""
    for name in names or PROGRAMS:
        if path := shutil.which(name):
            return path
    advice = (
        f"{' or '.join(names or PROGRAMS)} is not on the path: run `apt-get install redis-server`, "
        "or `micromamba install -c conda-forge valkey-server`"
    )
    return pytest.fail(advice) if os.environ.get("CI") else pytest.skip(advice)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return result


class RedisServer:
    """`settings` are lines of its configuration. `admin` is a connection for the test's own use."""

    def __init__(self, *settings, program=None, password=None, is_sentinel=False):
        self._program = program or find_program()
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}?{PATIENT}"
        lines = [f"port {self.port}", "bind 127.0.0.1", *settings]
        lines += [] if is_sentinel else ['save ""']
        lines += [f'requirepass "{password}"'] if password else []
        (self.folder / "conf").write_text("\n".join(lines) + "\n")
        self._arguments = ["conf", "--sentinel"] if is_sentinel else ["conf"]
        self.admin = redis.Redis(
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0), protocol=2
        )

    def start(self):
        with open(self.folder / "log", "a") as log:
            command = [self._program, *self._arguments]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._answers)
        return self

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.admin.ping()
        except redis.ConnectionError:
            return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def stall(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.admin.close()
        self.kill()
        self._folder.cleanup()
