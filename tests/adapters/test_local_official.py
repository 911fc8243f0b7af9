"""The official client, as a black box in its own interpreter, against our cluster."""

import json
import subprocess
from dataclasses import astuple

import pytest

from ratelimitly import Guard, Limit, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.local import LocalCluster
from tests.support.official import official_python

PROGRAM = """
import importlib.util, json, sys
import ratelimitly as rl
from ratelimitly.discovery import ServerEndpoint

assert rl.__version__ == "2.0.0" and not importlib.util.find_spec("ratelimitly_core")
key, rows = json.load(sys.stdin)
endpoints = [ServerEndpoint(family, tuple(address), *rest) for family, address, *rest in rows]
policy = rl.default_request_policy(600)
client = rl.RateLimitlyClient(key, policy=policy, resolver=lambda _: endpoints)

def ask(tokens, guards=()):
    bucket = rl.r_client_derive_bucket_id("shared", 3_600_000, 10)
    status, result = client.check_rate_limit(
        [rl.ResourceRequest(bucket, 3_600_000, 10, tokens)], list(guards), "official"
    )
    assert status == rl.RCLIENT_OK, status
    [entry] = result.resources
    latencies = [each.current_latency_ms for each in result.guards]
    row = [result.success, result.server_id, entry.actual_rate, entry.tokens_deficit]
    print(json.dumps(row + latencies))

tracker = rl.r_client_derive_latency_tracker_id("db", 600_000, 10, 1)
ask(4)
ask(5)
ask(1, [rl.LatencyGuard(tracker, 50, 600_000, 10, 1)])
sample = rl.ServiceLatencyReport(tracker, 30, 600_000, 10, 1)
assert client.report_latency([sample]) == rl.RCLIENT_OK
ask(1, [rl.LatencyGuard(tracker, 50, 600_000, 10, 1)])
client.close()
"""


@pytest.mark.timeout(600)  # the first run installs the official client
@pytest.mark.parametrize("auth_type", ["aes", "cookie"])
def test_both_clients_drain_one_bucket_and_feed_one_tracker(auth_type, tmp_path):
    python = official_python()
    shared = Limit("shared", "10/hour")
    guard = Guard("db", 50, ttl_ms=600_000, max_samples=10, min_sample_threshold=1)
    policy = default_request_policy(600)
    with (
        LocalCluster(auth_type=auth_type) as cluster,
        Client(cluster.auth_key, None, policy, dns_server=cluster.dns_server) as ours,
    ):
        assert ours.check(shared.cost(3))
        ours.report(guard, 80)
        done = subprocess.run(
            [python, "-c", PROGRAM],
            input=json.dumps([cluster.auth_key, [astuple(each) for each in cluster.endpoints]]),
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
        assert done.returncode == 0, done.stderr
        oldest = cluster.replicas[0]
        assert [json.loads(line) for line in done.stdout.splitlines()] == [
            [True, oldest.server_id, 7, 0],
            [False, oldest.server_id, 7, 2],
            [False, oldest.server_id, 7, 0, 80],
            [True, oldest.server_id, 8, 0, 30],
        ]
        assert ours.check(shared.cost(3)).limits[0].deficit == 1
        last = ours.check(shared.cost(2), guard)
        assert (last.granted, last.limits[0].remaining, last.guards[0].latency_ms) == (True, 0, 30)
        totals = oldest.statistics()
        assert dict(totals.labels) == {"official": 4}
        assert not any(totals.ignored.values())
