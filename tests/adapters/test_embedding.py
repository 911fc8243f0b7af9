"""The two programs that drive the engine themselves, and the page that explains them."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing

import pytest

from ratelimitly.local import LocalCluster
from ratelimitly_core import Engine, Event
from tests.support.programs import ROOT, run_alone, run_python

EXAMPLES = ROOT / "docs" / "examples"
FIVE_OF_EIGHT = ["<Decision granted>"] * 5 + [
    "<Decision denied by Limit('orders', '5/minute')>"
] * 3

each_example = pytest.mark.parametrize("example", ["embed_selectors.py", "embed_twisted.py"])


@pytest.fixture
def cluster():
    with LocalCluster(record_charges=True) as cluster:
        yield cluster


def run_example(example, cluster):
    servers = [f"{each.server_id}@127.0.0.1:{each.address[1]}" for each in cluster.endpoints]
    return run_python(EXAMPLES / example, *servers, cluster=cluster).splitlines()


@each_example
def test_it_gets_decisions_with_the_oldest_replica_dead(example, cluster):
    cluster.replicas[0].stop()
    assert sorted(run_example(example, cluster)) == sorted(FIVE_OF_EIGHT)
    assert [len(replica.charges) for replica in cluster.replicas] == [0, 5, 5]


@each_example
def test_it_replays_and_then_times_out_in_silence(example, cluster):
    for replica in cluster.replicas:
        replica.mute()
    assert [line.partition("(")[0] for line in run_example(example, cluster)] == ["TimedOut"] * 8
    assert cluster.replicas[0].statistics().repeats == 8


@each_example
def test_it_uses_only_the_public_core(example):
    source = (EXAMPLES / example).read_text()
    assert re.findall(r"(?:from|import) (ratelimitly\S*)", source) == ["ratelimitly_core"]
    assert not re.search(r"engine\._", source)


def cancel_stall_and_stop(folder):
    import os
    import sys
    import time

    sys.path.insert(0, folder)
    from embed_twisted import Limit, RateLimitly, client, default_request_policy, task

    async def main(reactor):
        host, port = os.environ["RCLIENT_DNS_SERVER"].split(":")
        resolver = client.Resolver(servers=[(host, int(port))])
        key, orders = os.environ["RATELIMITLY_AUTH_KEY"], Limit("orders", "5/minute")
        limiter = RateLimitly(reactor, resolver, key, default_request_policy(unit_ms=150))
        listening = reactor.listenUDP(0, limiter)
        limiter.check(orders).addErrback(lambda failure: print(failure.type.__name__)).cancel()
        print((await limiter.check(orders)).limits[0].used)
        stalled = limiter.check(orders)
        time.sleep(0.5)
        print((await stalled).limits[0].used)
        limiter.check(orders).addErrback(lambda failure: print(failure.type.__name__))
        await listening.stopListening()

    task.react(main)


def test_the_twisted_example_cancels_survives_a_stall_and_closes(cluster):
    printed = run_alone(cancel_stall_and_stop, str(EXAMPLES), cluster=cluster)
    assert printed.split() == ["CancelledError", "1", "2", "ClientClosed"]


def test_the_page_names_every_input_option_and_event():
    page = (ROOT / "docs" / "embedding.md").read_text()
    names = [name for name in dir(Engine) if not name.startswith("_")]
    names += inspect.signature(Engine).parameters
    for event in typing.get_args(Event):
        names += [event.__name__, *[field.name for field in dataclasses.fields(event)]]
    in_code = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    assert [name for name in names if name not in in_code] == []


def test_the_selectors_example_says_what_it_needs_without_servers():
    done = subprocess.run(
        [sys.executable, EXAMPLES / "embed_selectors.py"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "SERVER_ID@IPV4:PORT" in done.stderr
