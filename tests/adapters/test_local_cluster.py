import os
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from ratelimitly import Guard, InvalidKey, Limit, TimedOut, default_request_policy, parse_auth_key
from ratelimitly.blocking import Client
from ratelimitly.local import LocalCluster, new_auth_key

THREE = Limit("three", "3/hour")
PLENTY = Limit("plenty", "1000000/hour")


@contextmanager
def cluster_and_client(replicas=3, unit_ms=600, **options):
    policy = default_request_policy(unit_ms)
    with (
        LocalCluster(replicas, **options) as cluster,
        Client(cluster.auth_key, None, policy, dns_server=cluster.dns_server) as client,
    ):
        yield cluster, client


def wait_until(condition):
    give_up_at = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.005)


def has_ipv6():
    try:
        with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sock:
            sock.bind(("::1", 0))
    except OSError:
        return False
    return True


@pytest.mark.parametrize("auth_type", ["aes", "cookie"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_client_finds_the_cluster_by_dns_and_the_oldest_decides(host, auth_type):
    if host == "::1" and not has_ipv6():
        pytest.skip("no IPv6 loopback")
    with cluster_and_client(host=host, auth_type=auth_type) as (cluster, client):
        decisions = [client.check(THREE) for _ in range(4)]
        assert [bool(each) for each in decisions] == [True, True, True, False]
        assert {each.server_id for each in decisions} == {cluster.replicas[0].server_id}
        assert client.auth_info.auth_type == auth_type
        wait_until(lambda: [each.statistics().denied for each in cluster.replicas] == [1, 1, 1])


def test_the_environment_alone_points_a_client_at_the_cluster(monkeypatch):
    guard = Guard("db", 50, min_sample_threshold=1)
    with LocalCluster(1) as cluster:
        for name, value in cluster.environ.items():
            monkeypatch.setenv(name, value)
        with Client(policy=default_request_policy(600)) as client:
            assert client.check(Limit("longest", "1/49 days"), guard)
            client.report(guard, 80)
            assert client.check(guard).denied_by == (guard,)


def test_with_the_oldest_stopped_mid_run_all_are_decided_and_none_charged_twice():
    callers, each_asks = 20, 4
    with cluster_and_client(unit_ms=300, record_charges=True) as (cluster, client):
        oldest, second, third = cluster.replicas

        def run(caller):
            decisions = []
            for step in range(each_asks):
                if (caller, step) == (0, 2):
                    oldest.stop()
                decisions.append(client.check(PLENTY.per(caller, step)))
            return decisions

        with ThreadPoolExecutor(callers) as pool:
            decisions = [each for batch in pool.map(run, range(callers)) for each in batch]
        total = callers * each_asks
        wait_until(lambda: len(second.charges) >= total and len(third.charges) >= total)

    assert len(decisions) == total
    assert all(decisions)
    assert {oldest.server_id, second.server_id} <= {each.server_id for each in decisions}
    assert 0 < len(oldest.charges) < total
    for replica in (oldest, second, third):
        charged = Counter(charge.resources[0].bucket_id for charge in replica.charges)
        assert set(charged.values()) == {1}


def test_a_restart_gives_a_new_id_empty_buckets_and_no_faults():
    with cluster_and_client(1, record_charges=True) as (cluster, client):
        [replica] = cluster.replicas
        old = replica.endpoint
        assert client.check(THREE.cost(3))
        replica.mute()
        replica.restart()
        assert replica.server_id > old.server_id
        assert replica.endpoint.address == old.address
        with Client(cluster.auth_key, None, client.policy, dns_server=cluster.dns_server) as later:
            assert later.check(THREE.cost(3))
    assert [each.server_id for each in replica.charges] == [old.server_id, replica.server_id]


def test_membership_follows_stops_and_restarts():
    with LocalCluster() as cluster:
        first, second, third = cluster.replicas
        assert abs((first.server_id >> 23) + 1_735_689_600 - time.time()) < 60
        first.stop()
        second.stop(unlist=True)
        assert [each.running for each in cluster.replicas] == [False, False, True]
        assert cluster.endpoints == [first.endpoint, third.endpoint]
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as squatter:
            squatter.bind(second.endpoint.address)
            second.restart()
            assert second.endpoint.address != squatter.getsockname()
        first.restart()
        assert cluster.replicas == (third, second, first)
        assert cluster.endpoints == [third.endpoint, second.endpoint, first.endpoint]


def test_a_muted_replica_charges_once_and_says_nothing():
    with cluster_and_client(1, unit_ms=200, record_charges=True) as (cluster, client):
        [replica] = cluster.replicas
        replica.mute()
        with pytest.raises(TimedOut):
            client.check(THREE)
        wait_until(lambda: replica.charges)
        replica.mute(False)
        assert client.check(THREE).limits[0].used == 2


def test_a_delay_holds_up_one_replicas_replies():
    with cluster_and_client(2, unit_ms=300) as (cluster, client):
        oldest, younger = cluster.replicas
        client.warm_up()
        oldest.delay(100)
        started = time.monotonic()
        assert client.check(PLENTY)
        assert time.monotonic() - started >= 0.1
        oldest.delay(float("inf"))
        assert client.check(PLENTY).server_id == younger.server_id
        with pytest.raises(ValueError, match="delay_ms must be 0 or more"):
            oldest.delay(-1)


def test_steering_advice_moves_the_client():
    with cluster_and_client(1) as (cluster, client):
        assert client.check(PLENTY)
        assert client.statistics().port_changes == 0
        cluster.replicas[0].advise_new_port()
        assert client.check(PLENTY)
        assert client.check(PLENTY)
        assert client.statistics().port_changes >= 1


def test_junk_is_counted_and_harms_nothing():
    with cluster_and_client(1) as (cluster, client):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
            for junk in (b"", bytes(100), bytes(9000)):
                sock.sendto(junk, cluster.endpoints[0].address)
        assert client.check(THREE)
        ignored = cluster.replicas[0].statistics().ignored
        assert (ignored["malformed"], ignored["oversized"]) == (2, 1)


def test_a_backlog_at_one_replica_does_not_starve_the_others():
    with LocalCluster(2) as cluster, socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        oldest, younger = cluster.replicas
        served = []

        with cluster._loop.paused():
            for name, replica, backlog in (("y", younger, 2), ("o", oldest, 5)):
                replica._model.receive_datagram = lambda *_, name=name, **__: served.append(name)
                for _ in range(backlog):
                    sock.sendto(b"x", replica.endpoint.address)
            time.sleep(0.05)
        wait_until(lambda: len(served) == 7)
    assert "".join(served) == "oyoyooo"


def test_closing_frees_the_ports_and_leaves_the_counters():
    with cluster_and_client(1) as (first, client):
        client.check(THREE)
    first.close()
    [replica] = first.replicas
    assert not replica.running
    assert replica.statistics().granted == 1
    for closed in (replica.restart, first.start):
        with pytest.raises(RuntimeError, match="make a new one"):
            closed()
    port = int(first.dns_server.split(":")[1])
    with LocalCluster(1, auth_key=f'"{first.auth_key}"\n', dns_port=port) as second:
        assert second.environ == first.environ
        assert second.replicas[0].server_id > replica.server_id
        with pytest.raises(OSError, match=f"can't listen on 127.0.0.1, port {port}"):
            LocalCluster(dns_port=port).start()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"replicas": 0}, ValueError, "replicas must be from 1 to 64"),
        ({"replicas": "3"}, TypeError, "replicas must be an int"),
        ({"dns_port": 65536}, ValueError, "dns_port must be from 0 to 65,535"),
        ({"host": "0.0.0.0"}, ValueError, "host must be one IP address"),
        ({"host": "localhost"}, ValueError, "host must be one IP address"),
        ({"host": 1}, TypeError, "host must be a str"),
        ({"auth_type": "none"}, ValueError, "auth_type must be 'aes' or 'cookie'"),
        ({"auth_key": ""}, InvalidKey, "empty"),
        ({"auth_key": new_auth_key(), "auth_type": "cookie"}, ValueError, "leave auth_type out"),
    ],
)
def test_bad_arguments_name_the_field(options, error, message):
    with pytest.raises(error, match=message):
        LocalCluster(**options)


def test_misuse_says_what_to_do_and_reprs_hide_the_key():
    cluster = LocalCluster()
    with pytest.raises(RuntimeError, match="has not started"):
        _ = cluster.dns_server
    with cluster:
        with pytest.raises(RuntimeError, match="record_charges=True"):
            _ = cluster.replicas[0].charges
        assert cluster.auth_key[10:30] not in repr((cluster, cluster.replicas))


def test_new_keys_differ_and_take_quotas():
    one, other = (parse_auth_key(new_auth_key(rate_buckets_max=4)) for _ in range(2))
    assert (one.rate_buckets_max, one.dedup_ttl_ms_max) == (4, 2000)
    assert one.key_id != other.key_id
    assert one.secret != other.secret


def run_script(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


PATCH = "from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize(("before", "after"), [(PATCH, ""), ("", PATCH)], ids=["before", "after"])
def test_it_serves_under_gevent_even_while_the_hub_is_blocked(before, after):
    script = f"""
{before}
from ratelimitly.local import LocalCluster
with LocalCluster() as cluster:
    {after}
    import _socket, dns.message
    from ratelimitly import Limit, default_request_policy
    from ratelimitly.gevent import Client
    cluster.replicas[0].restart()
    query = dns.message.make_query("_ratelimitly._udp.x.test", "SRV").to_wire(prepend_length=True)
    blocking = _socket.socket()
    blocking.settimeout(20)
    blocking.connect(("127.0.0.1", int(cluster.dns_server.split(":")[1])))
    blocking.send(query)
    print(len(dns.message.from_wire(blocking.recv(4096)[2:]).answer[0]))
    policy = default_request_policy(600)
    with Client(cluster.auth_key, None, policy, resolver=lambda _: cluster.endpoints) as client:
        print(*[client.check(Limit("a", "1/hour")).granted for _ in range(2)])
"""
    assert run_script(script) == ["3", "True", "False"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_neither_hangs_nor_stops_its_parents_cluster():
    script = """
import os, warnings
from ratelimitly.local import LocalCluster
warnings.simplefilter("ignore", DeprecationWarning)
cluster = LocalCluster(1).start()
if not os.fork():
    try:
        cluster.replicas[0].stop()
    except RuntimeError:
        print("refused", flush=True)
    cluster.close()
    os._exit(0)
os.wait()
cluster.replicas[0].restart()
print(cluster.replicas[0].running)
"""
    assert run_script(script) == ["refused", "True"]  # and an open cluster doesn't hold up exit


def test_reset_empties_the_buckets_and_keeps_what_clients_know():
    from ratelimitly.blocking import Client

    once = Limit("once", "1/hour")
    with LocalCluster(record_charges=True) as cluster:
        known = cluster.endpoints, cluster.environ
        options = {"policy": default_request_policy(600), "dns_server": cluster.dns_server}
        with Client(cluster.auth_key, **options) as client:
            assert client.check(once) and not client.check(once)
            cluster.reset()
            assert client.check(once)
            assert client.statistics().replays == 0
        assert (cluster.endpoints, cluster.environ) == known
        oldest = cluster.replicas[0]
        assert (len(oldest.charges), oldest.statistics().denied) == (1, 0)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="descriptors can't be listed")
def test_a_query_over_tcp_under_gevent_leaves_no_descriptor_open():
    # libuv, gevent's default on Windows, opens descriptors as soon as a thread has a hub.
    script = f"""
import gevent; gevent.config.loop = "libuv"
{PATCH}
import os, dns.message, dns.query
from ratelimitly.local import LocalCluster
query = dns.message.make_query("_ratelimitly._udp.x.test", "SRV")
for _ in range(3):
    with LocalCluster() as cluster:
        dns.query.tcp(query, "127.0.0.1", 20, int(cluster.dns_server.split(":")[1]))
    print(len(os.listdir("/proc/self/fd")))
"""
    first, *later = run_script(script)
    assert later == [first, first]
