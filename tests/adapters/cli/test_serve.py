import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from ratelimitly import Limit, TimedOut, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.cli._serve import _WHY_IGNORED
from ratelimitly.local import new_auth_key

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


def two_free_ports():
    """The first of them. They are below the range from which the system hands ports out."""
    for port in range(20_000 + os.getpid() % 10_000, 32_000, 2):
        with suppress(OSError), ExitStack() as stack:
            for each in (port, port + 1):
                stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", each))
            return port
    pytest.fail("no two ports are free")


def test_on_fixed_ports_it_says_as_it_runs_why_it_ignores_datagrams(start_cluster):
    assert set(_WHY_IGNORED) == set(start_cluster(1).replicas[0].statistics().ignored)
    port = two_free_ports()
    with serving("--replicas", 2, "--port", port) as (process, environ):
        assert f"UDP ports {port}, {port + 1}." in process.stderr.readline()
        options = {"dns_server": environ["RCLIENT_DNS_SERVER"], "dns_wait_ms": 30_000}
        with Client(new_auth_key(), **options) as client:
            with pytest.raises(TimedOut):
                client.check(Limit("a", "1/s"))
            assert "(wrong_key_id): the client has another key" in process.stderr.readline()
            with pytest.raises(TimedOut):
                client.check(Limit("a", "1/s"))
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.sendto(b"hello", ("127.0.0.1", port + 1))
        assert process.stderr.readline().startswith("# Ignored 1 datagram (malformed): ")
        assert "# Ignored" not in stop(process, signal.SIGTERM)


def test_a_fixed_port_is_never_swapped_for_another(run, start_cluster):
    port = two_free_ports()
    [replica] = start_cluster(1, port=port + 1).replicas
    replica.restart()
    assert replica.endpoint.address[1] == port + 1
    result = run("serve", "--replicas", 2, "--port", port)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"can't listen on 127.0.0.1, port {port + 1}" in result.stderr
    start_cluster(1, port=port)  # the failed start has given it back
    assert "port must be from 0 to 65,533" in run("serve", "--port", 65_534).stderr
