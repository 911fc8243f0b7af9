import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ratelimitly import Limit, default_request_policy
from ratelimitly.blocking import Client

pytestmark = pytest.mark.skipif(os.name == "nt", reason="sends POSIX signals")


@contextmanager
def serving(*options, program=("-m", "ratelimitly")):
    command = [sys.executable, *program, "serve", *map(str, options)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            lines = [shlex.split(process.stdout.readline()) for _ in range(2)]
            assert [line[0] for line in lines] == ["export", "export"]
            yield process, dict(line[1].split("=") for line in lines)
        finally:
            process.kill()


def stop(process, signal_number):
    process.send_signal(signal_number)
    stdout, stderr = process.communicate(timeout=30)
    assert (process.returncode, stdout) == (0, "")
    return stderr


def test_it_keeps_its_key_and_port_across_restarts_and_stops_cleanly(run, tmp_path):
    key_file = tmp_path / "key"
    with serving("--key-file", key_file, "--replicas", 2) as (process, first):
        assert list(first) == ["RATELIMITLY_AUTH_KEY", "RCLIENT_DNS_SERVER"]
        assert run("check", "a", "2/hour", "--count", 3, "--unit-ms", 600, env=first).exit_code == 1
        assert "granted 2, denied 1." in stop(process, signal.SIGTERM)

    port = first["RCLIENT_DNS_SERVER"].split(":")[1]
    with serving("--key-file", key_file, "--dns-port", port, "--delay-ms", 400) as (
        process,
        second,
    ):
        assert second == first
        assert run("check", "a", "2/hour", "--unit-ms", 600, env=first).exit_code == 0
        assert run("check", "a", "2/hour", "--unit-ms", 1, env=first).exit_code == 3
        assert "Traceback" not in stop(process, signal.SIGINT)


# After SIGUSR1, it tells how many objects each collection has to visit.
WATCHED = """
import gc, signal, sys
from ratelimitly.cli import main

def tell(phase, info):
    if phase == "start":
        print("visits", len(gc.get_objects()), file=sys.stderr, flush=True)

signal.signal(signal.SIGUSR1, lambda *_: gc.callbacks.append(tell))
main()
"""


def test_its_collections_do_not_grow_with_the_buckets():
    crowd = Limit("crowd", "1/hour")
    with serving("--replicas", 1, program=("-c", WATCHED)) as (process, environ):
        key, dns_server = environ.values()
        with Client(key, policy=default_request_policy(600), dns_server=dns_server) as client:
            for first in range(0, 5000, 25):
                assert client.check(*(crowd.per(first + each) for each in range(25)))
            process.send_signal(signal.SIGUSR1)
            visits = (int(line.split()[1]) for line in process.stderr if line.startswith("visits"))
            next(visits)  # this one may be the first to see the newest buckets
            assert next(visits) < 1000
            assert not client.check(crowd.per(0))


def test_a_taken_port_is_misuse_and_leaves_no_key_file(run, start_cluster, tmp_path):
    port = start_cluster(1).dns_server.split(":")[1]
    result = run("serve", "--dns-port", port, "--key-file", tmp_path / "key")
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"port {port}" in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_damaged_key_file_is_left_as_it_is(run, tmp_path):
    key_file = tmp_path / "key"
    key_file.write_text("my notes")
    assert run("serve", "--key-file", key_file).exit_code == 2
    assert key_file.read_text() == "my notes"
