import importlib
import time

import anyio
import pytest

from ratelimitly import (
    ClientClosed,
    Decision,
    Limit,
    RateLimitResult,
    ResourceResult,
    TimedOut,
    default_request_policy,
)
from ratelimitly.local import LocalCluster
from ratelimitly.sink import AsyncSinkWriter, Quota, SinkError, SinkWriter
from tests.core.flow.helpers import configuration

LIMIT = Limit("sink", "1000/second")


class ScriptedClient:
    """Answers with each deficit or exception in turn, and then with grants."""

    def __init__(self, *script):
        self.script, self.costs, self.times = list(script), [], []

    def check(self, limit):
        self.costs.append(limit.tokens_requested)
        self.times.append(time.monotonic())
        deficit = self.script.pop(0) if self.script else 0
        if isinstance(deficit, Exception):
            raise deficit
        resources = (ResourceResult(limit.bucket_id, deficit, 0),)
        return Decision(RateLimitResult(not deficit, 1, False, (), resources), [limit])


def write_ten(client, limit=LIMIT, answers=(), **options):
    batches, answers = [], list(answers)

    def send(batch):
        batches.append(batch)
        return answers.pop(0) if answers else None

    quota = Quota(client, limit, **{"on_no_decision": "fail"} | options)
    with SinkWriter(send, configuration(retry_backoff_ms=1), lambda _: 1, quota=quota) as writer:
        writer.restore(range(10))
    return [len(batch) for batch in batches]


def test_retries_are_charged_too():
    client = ScriptedClient()
    assert write_ten(client, answers=[[1, 2]]) == client.costs == [10, 2]


def test_a_denial_shrinks_the_batch_to_whole_records():
    client = ScriptedClient(7)
    assert write_ten(client, LIMIT.cost(3)) == [7, 3]
    assert client.costs == [30, 21, 9]


def test_it_waits_out_retry_after_when_nothing_fits():
    client = ScriptedClient(10)
    assert write_ten(client, Limit("sink", "100/second")) == [10]
    assert client.times[1] - client.times[0] >= 0.1


def test_per_request_charges_once_and_never_shrinks():
    client = ScriptedClient(1)
    assert write_ten(client, LIMIT.cost(2), per="request") == [10]
    assert client.costs == [2, 2]


@pytest.mark.parametrize(
    ("limit", "sizes"),
    [(Limit("sink", "4/second"), [4, 4, 2]), (Limit("sink", "900000/hour").cost(13_000), [5, 5])],
)
def test_a_batch_never_costs_more_than_could_be_granted(limit, sizes):
    assert write_ten(ScriptedClient(), limit) == sizes


@pytest.mark.parametrize(("choice", "asks"), [("wait", 4), ("send", 1)])
def test_no_decision_waits_or_sends_and_warns_once(choice, asks, caplog):
    client = ScriptedClient(TimedOut(), TimedOut(), TimedOut())
    assert write_ten(client, on_no_decision=choice) == [10]
    assert len(client.costs) == asks
    assert caplog.text.count("no quota decision") == 1


@pytest.mark.parametrize(
    ("choice", "error"), [("fail", TimedOut()), ("wait", ClientClosed()), ("send", ValueError())]
)
def test_a_failed_check_hands_the_records_back(choice, error):
    with pytest.raises(SinkError, match="quota check") as caught:
        write_ten(ScriptedClient(error), on_no_decision=choice)
    assert caught.value.__cause__ is error
    assert caught.value.undelivered_records == list(range(10))


def test_bad_arguments_are_refused_by_name():
    good = {"client": ScriptedClient(), "limit": LIMIT, "on_no_decision": "wait"}
    for field, value in [
        ("client", None),
        ("limit", "5/second"),
        ("limit", LIMIT.cost(0)),
        ("limit", LIMIT.cost(1001)),
        ("on_no_decision", "allow"),
        ("per", "byte"),
    ]:
        with pytest.raises((TypeError, ValueError), match=field):
            Quota(**good | {field: value})
    with pytest.raises(TypeError, match="on_no_decision"):
        Quota(ScriptedClient(), LIMIT)


@pytest.mark.parametrize("runtime", ["blocking", "gevent", "asyncio", "trio"])
def test_against_a_cluster_each_record_is_sent_under_a_grant(runtime):
    batches, config = [], configuration(max_in_flight_requests=2)

    async def send(batch):
        batches.append(batch)

    async def write_async():
        with pytest.raises(TypeError, match="async client"):
            SinkWriter(print, config, quota=quota)
        async with client, AsyncSinkWriter(send, config, int, quota=quota) as writer:
            writer.restore(range(30))

    with LocalCluster(1, record_charges=True) as cluster:
        client = importlib.import_module(f"ratelimitly.{runtime}").Client(
            cluster.auth_key,
            policy=default_request_policy(unit_ms=500),
            dns_server=cluster.dns_server,
        )
        quota = Quota(client, Limit("sink", "14/100ms"), on_no_decision="fail")
        if runtime in ("asyncio", "trio"):
            anyio.run(write_async, backend=runtime)
        else:
            kind = "gevent" if runtime == "gevent" else "threads"
            with (
                client,
                SinkWriter(batches.append, config, int, quota=quota, runtime=kind) as writer,
            ):
                writer.restore(range(30))
        charges = cluster.replicas[0].charges
    assert sorted(record for batch in batches for record in batch) == list(range(30))
    assert sorted(map(len, batches)) == sorted(c.resources[0].tokens_requested for c in charges)
    assert charges[-1].at_ms - charges[0].at_ms >= 200
