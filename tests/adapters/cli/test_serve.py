import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import dns.message
import dns.query
import pytest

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


def two_free_ports():
    """The first of them. They are below the range from which the system hands ports out."""
    for port in range(20_000 + os.getpid() % 10_000, 32_000, 2):
        with suppress(OSError), ExitStack() as stack:
            for each in (port, port + 1):
                stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", each))
            return port
    pytest.fail("no two ports are free")


# When it stops, it tells whether the collector was on, and how much garbage that had to free.
WATCHED = """
import gc, sys
from ratelimitly.cli import main
from ratelimitly.local import LocalCluster

disable = gc.disable
gc.disable = lambda: (gc.collect(), disable())
LocalCluster.close = lambda _: print(gc.isenabled(), gc.collect(), file=sys.stderr)
main()
"""


def test_it_explains_ignored_datagrams_and_keeps_its_key_across_a_restart(run, tmp_path):
    key_file, port = tmp_path / "key", two_free_ports()
    options = "--key-file", key_file, "--replicas", 2, "--port", port
    with serving(*options, program=("-c", WATCHED)) as (process, first):
        assert list(first) == ["RATELIMITLY_AUTH_KEY", "RCLIENT_DNS_SERVER"]
        assert f"UDP ports {port}, {port + 1}." in process.stderr.readline()
        assert (
            run("check", "a", "99/hour", "--count", 100, "--unit-ms", 600, env=first).exit_code == 1
        )
        dns_port = int(first["RCLIENT_DNS_SERVER"].split(":")[1])
        query = dns.message.make_query("_ratelimitly._udp.x.test", "SRV")
        for _ in range(100):
            send_junk(dns_port)
            dns.query.udp(query, "127.0.0.1", 20, dns_port)

        stranger = first | {"RATELIMITLY_AUTH_KEY": new_auth_key()}
        assert run("check", "a", "1/s", "--unit-ms", 20, env=stranger).exit_code == 3
        assert "(wrong_key_id): the client has another key" in process.stderr.readline()
        assert run("check", "a", "1/s", "--unit-ms", 20, env=stranger).exit_code == 3
        send_junk(port + 1)
        assert process.stderr.readline().startswith("# Ignored 1 datagram (malformed): ")
        collecting, garbage = stop(process, signal.SIGTERM).split()
        assert collecting == "False" and int(garbage) < 100  # none for each request

    with serving(*options, "--dns-port", dns_port, "--delay-ms", 400) as (process, second):
        assert second == first
        assert run("check", "a", "99/hour", "--unit-ms", 600, env=first).exit_code == 0
        assert run("check", "a", "99/hour", "--unit-ms", 1, env=first).exit_code == 3
        assert "Traceback" not in stop(process, signal.SIGINT)


def send_junk(port):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(b"hello", ("127.0.0.1", port))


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


def test_every_reason_to_ignore_a_datagram_has_its_explanation(start_cluster):
    assert set(_WHY_IGNORED) == set(start_cluster(1).replicas[0].statistics().ignored)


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
