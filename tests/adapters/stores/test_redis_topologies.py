"""Sentinel and Cluster, on real servers."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from click.testing import CliRunner
from redis.crc import key_slot

from ratelimitly import Guard, Limit, NoDecision
from ratelimitly.asyncio import Client as AsyncClient
from ratelimitly.blocking import Client
from ratelimitly.cli import main
from tests.support.redis_server import (
    PATIENT,
    PROGRAMS,
    RedisServer,
    find_program,
    free_port,
    wait_until,
)

ORDERS = Limit("orders", "5/hour")


def used(client, limit):
    with suppress(NoDecision):
        return client.peek(limit).limits[0].used


@pytest.mark.parametrize("ending", ["killed", "demoted"])
def test_a_sentinel_failover_keeps_the_replicated_counts(program, ending):
    with ExitStack() as stack:

        def start(*settings, **options):
            return stack.enter_context(RedisServer(*settings, program=program, **options))

        primary = start("masterauth pw", "repl-diskless-sync-delay 0", password="pw")
        replica = start(f"replicaof 127.0.0.1 {primary.port}", "masterauth pw", password="pw")
        wait_until(lambda: replica.admin.info()["master_link_status"] == "up")
        watch = f"sentinel monitor main 127.0.0.1 {primary.port} 1", "sentinel auth-pass main pw"
        sentinel = start(*watch, "sentinel failover-timeout main 2000", is_sentinel=True)
        url = f"redis+sentinel://:pw@127.0.0.1:{free_port()},{sentinel.address}/main?{PATIENT}"
        client = stack.enter_context(Client(url))
        assert client.check(ORDERS.cost(3))
        wait_until(replica.admin.dbsize)

        def has_moved():
            with suppress(
                Exception
            ):  # it refuses until it knows the replica, and once it has begun
                if replica.admin.info()["role"] != "master":
                    sentinel.admin.sentinel_failover("main")
            return sentinel.admin.sentinel_master("main")["port"] == replica.port

        wait_until(has_moved)
        if ending == "killed":
            primary.kill()
        else:  # as the sentinel will, but with the client's connection left open
            primary.admin.replicaof("127.0.0.1", replica.port)
        assert wait_until(lambda: used(client, ORDERS)) == 3
        assert [bool(client.check(ORDERS)) for _ in range(3)] == [True, True, False]


class Cluster:
    def __init__(self, stack, program):
        self.nodes, bus_ports = [], [free_port() for _ in range(3)]
        for number, bus_port in enumerate(bus_ports):
            settings = "cluster-enabled yes", f"cluster-port {bus_port}"
            node = stack.enter_context(RedisServer(*settings, program=program))
            slots = number * 16_384 // 3, (number + 1) * 16_384 // 3 - 1
            node.admin.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.admin.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
            for other, its_bus_port in zip(self.nodes, bus_ports, strict=False):
                node.admin.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, its_bus_port)
            self.nodes.append(node)
        self.url = f"redis+cluster://127.0.0.1:{free_port()},{self.nodes[0].address}?{PATIENT}"
        self.wait_until_whole()

    def wait_until_whole(self):
        for node in self.nodes:
            wait_until(lambda node=node: b"state:ok" in self.ask(node, "INFO"))

    def ask(self, node, *words):
        return node.admin.execute_command("CLUSTER", *words)

    def node_of(self, limit):
        return self.nodes[min(2, (slot_of(limit) + 1) * 3 // 16_385)]


def slot_of(limit):
    rate = f"{limit.rate_limit}:{limit.window_size_ms}"
    return key_slot(f"ratelimitly:1:b:{limit.bucket_id.hex()}:{rate}".encode())


@pytest.fixture(scope="module", params=PROGRAMS)
def cluster(request):
    with ExitStack() as stack:
        yield Cluster(stack, find_program(request.param))


def test_concurrent_requests_on_three_shards_exceed_neither_limit(cluster):
    shared, each = Limit("shared", "100/hour"), Limit("each", "5/hour")
    users = [number % 30 for number in range(300)]

    async def crowd():
        async with AsyncClient(cluster.url) as client:
            return await asyncio.gather(*[client.check(shared, each.per(user)) for user in users])

    with Client(cluster.url) as client, ThreadPoolExecutor(12) as pool:
        on_a_loop = pool.submit(asyncio.run, crowd())
        decisions = list(pool.map(lambda user: client.check(each.per(user), shared), users))
        decisions += on_a_loop.result()
        served = [user for user, granted in zip(users * 2, decisions, strict=True) if granted]
        counts = [served.count(user) for user in range(30)]
        assert 50 < len(served) <= 100 and max(counts) <= 5
        # Each denial has given back all that it took.
        assert [used(client, each.per(user)) for user in range(30)] == counts
        assert used(client, shared) == len(served)
        # The crowd's grants may all have gone to the users of the shards that answered first.
        assert all(client.check(each.per("other", user)) for user in range(30))
    assert all(node.admin.dbsize() for node in cluster.nodes)


def test_a_request_over_several_slots_is_decided_as_on_one_server(cluster):
    roomy, guard = Limit("roomy", "9/minute"), Guard("db", 50, min_sample_threshold=1)
    tight, longer = Limit("tight", "1/minute"), Limit("longer", "20/hour")
    with Client(cluster.url) as client:
        grant = client.check(roomy.cost(9), longer.cost(20), guard)
        denial = client.check(tight, roomy, longer)
        assert denial.denied_by == (roomy, longer) and denial.retry_after > 3000
        assert used(client, tight) == denial.limits[0].used == 0
        assert client.settle(grant, roomy.cost(1), longer.cost(2)) and used(client, longer) == 2
        assert client.report(guard, 80) and client.check(tight, guard).denied_by == (guard,)
        assert client.spend(tight, roomy) and client.reset(tight, roomy, longer)
        assert used(client, tight) == used(client, roomy) == 0


def test_a_plain_url_for_a_cluster_says_what_to_use(cluster):
    with Client(cluster.nodes[0].url) as client, pytest.raises(NoDecision, match=r"redis\+cluster"):
        client.check(*[ORDERS.per(number) for number in range(9)])


def test_doctor_examines_each_shard(cluster):
    result = CliRunner().invoke(
        main, ["doctor", "--json"], env={"RATELIMITLY_AUTH_KEY": cluster.url}
    )
    checks = [each["check"] for each in json.loads(result.stdout)["findings"]]
    assert result.exit_code == 0 and checks.count("scripts") == 3


def test_a_dead_shard_costs_only_its_own_buckets(cluster):
    def bucket_on(node, rate):
        buckets = (Limit("dead", rate).per(number) for number in range(100))
        return next(each for each in buckets if cluster.node_of(each) is node)

    dead = cluster.nodes[0]
    near, far = bucket_on(cluster.nodes[1], "5/hour"), bucket_on(dead, "50/hour")
    with Client(cluster.url) as client:
        assert client.check(near, far)
        dead.kill()
        try:
            used(client, far)
            with pytest.raises(NoDecision, match=dead.address) as caught:
                client.check(near, far)
            assert not caught.value.may_have_charged and used(client, near) == 1
        finally:
            dead.start()
            cluster.wait_until_whole()
        assert wait_until(lambda: used(client, far) is not None)


def test_counts_follow_a_slot_to_another_shard(cluster):
    limit = ORDERS.per("moving")
    source, slot = cluster.node_of(limit), slot_of(limit)
    target = next(node for node in cluster.nodes if node is not source)
    source_id, target_id = (cluster.ask(node, "MYID") for node in (source, target))
    with Client(cluster.url) as client:
        client.check(limit)
        cluster.ask(target, "SETSLOT", slot, "IMPORTING", source_id)
        cluster.ask(source, "SETSLOT", slot, "MIGRATING", target_id)
        keys = cluster.ask(source, "GETKEYSINSLOT", slot, 100)
        source.admin.migrate("127.0.0.1", target.port, keys, 0, 30_000)
        assert client.check(limit).limits[0].used == 2
        for node in (target, source):
            cluster.ask(node, "SETSLOT", slot, "NODE", target_id)
        assert client.check(limit).limits[0].used == 3
