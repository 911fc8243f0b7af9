"""What a judge tells from its own grants, in virtual time."""

import time
from random import Random

import pytest

from ratelimitly import Guard, Limit
from ratelimitly.blocking import Client
from ratelimitly.local import memory
from ratelimitly.testing import SimulatedClient
from ratelimitly.web import Judge, response_for
from ratelimitly_core.testing import Cluster, Partition, Simulation

from .helpers import environ_for

HOURLY = Limit("api", "100/hour")


def judges(count=1, cluster=None, faults=(), seed=0, **options):
    simulation = Simulation(cluster or Cluster(1), faults, seed=seed, checked=False)
    client = SimulatedClient(simulation)
    options = {"on_unavailable": "deny", **options}
    return client, [Judge(client=client, **options) for _ in range(count)]


def ask(judge, *limits, raw=None):
    return judge.decide(environ_for() if raw is None else raw, list(limits))


def wait_of(verdict):
    return int(verdict.headers()["Retry-After"])


def test_the_wait_is_for_the_oldest_grant():
    client, (judge,) = judges()
    for _ in range(100):
        assert ask(judge, HOURLY).refusal is None
        client.sleep(10)
    assert wait_of(ask(judge, HOURLY)) == 2600
    assert wait_of(ask(judge, HOURLY.cost(3))) == 2620
    client.sleep(2600)
    assert ask(judge, HOURLY).refusal is None


def test_with_no_grants_of_its_own_the_wait_is_a_whole_window():
    client, (judge,) = judges()
    client.check(HOURLY.cost(100))
    assert wait_of(ask(judge, HOURLY)) == 3600
    assert response_for(client.check(HOURLY)).headers["Retry-After"] == "3600"


def test_waits_and_headers_count_in_the_limits_unit():
    client, (judge,) = judges(rate_headers=True)
    tokens = Limit("tokens", "1000/minute", unit=100)
    for _ in range(3):
        ask(judge, tokens.cost(250))
        client.sleep(10)
    assert ask(judge, tokens.cost(450)).headers() == {
        "X-RateLimit-Limit": "1000",
        "X-RateLimit-Remaining": "100",
        "Retry-After": "40",
    }


def obedient_traffic(seed, workers, requests=150):
    """For each refusal: the wait that was advised, and the shortest that would have done."""
    random = Random(seed)
    client, pool = judges(workers, Cluster(1, rtt_ms=20, jitter_ms=15), seed=seed)
    window = random.choice([2, 10, 60, 3600])
    limits = [Limit("a", f"{random.randint(4, 30)}/{window}s"), Limit("b", f"60/{window * 5}s")]
    granted, waits = [], []
    for _ in range(requests):
        cost = random.choice([1, 1, 1, 2, 4])
        asked = [each.cost(cost) for each in limits]
        if (verdict := ask(random.choice(pool), *asked)).refusal:
            assert verdict.refusal.status == 429
            needed = max(shortest_wait(each, granted, client.monotonic()) for each in asked)
            waits.append((wait_of(verdict), needed))
            client.sleep(wait_of(verdict))
            assert ask(random.choice(pool), *asked).refusal is None
        granted.append((client.monotonic(), cost))
        # Some requests arrive just as a token returns, when it is unclear whether it has.
        returns = [at + window - client.monotonic() for at, _ in granted[-30:]]
        edge = min([each for each in returns if each > 0.05], default=0.05) - random.random() / 20
        client.sleep(random.choice([0, 0, 0, 0, random.expovariate(20 / window), edge]))
    return waits


def shortest_wait(limit, granted, now):
    tokens = limit.tokens_requested
    for at, cost in reversed(granted):
        tokens += cost
        if tokens > limit.rate_limit:
            return max(0, at + limit.window_size_ms / 1000 - now)
    return 0


@pytest.mark.parametrize("workers", [1, 4])
def test_an_obedient_retry_is_never_refused(workers):
    waits = [each for seed in range(4) for each in obedient_traffic(seed, workers)]
    assert len(waits) > 40
    if workers == 1:
        assert sum(advised > needed + 2 for advised, needed in waits) < len(waits) / 20


def test_a_retry_is_served_where_the_record_is_rough():
    client, (judge,) = judges()
    limit, random, refusals = Limit("large", "1500/hour"), Random(0), 0
    while refusals < 30:
        if (verdict := ask(judge, limit)).refusal:
            refusals += 1
            client.sleep(wait_of(verdict))
            assert ask(judge, limit).refusal is None
        client.sleep(random.choice([0, 0, 0, 8 * random.random()]))


def test_the_stand_in_starts_from_what_was_granted():
    client, (judge,) = judges(faults=[Partition(after_ms=60_000)], on_unavailable="local")
    assert ask(judge, HOURLY.cost(99)).outcome == "granted"
    client.sleep(600)
    last, denied = ask(judge, HOURLY), ask(judge, HOURLY)
    assert (last.fallback, last.refusal, denied.refusal.status) == ("local", None, 429)
    assert wait_of(denied) == 3000


def test_grants_that_no_server_saw_are_not_waited_for():
    client, (judge,) = judges(faults=[Partition(for_ms=1000)], on_unavailable="local")
    assert ask(judge, HOURLY).fallback == "local"
    client.sleep(600)
    client.check(HOURLY.cost(100))
    client.sleep(wait_of(ask(judge, HOURLY)))
    assert ask(judge, HOURLY).refusal is None


def test_reset_headers():
    client, (judge,) = judges(reset_headers=["X-RateLimit", "draft-8"])
    limits = Limit.many("secret", "2/minute; 100/hour")
    ask(judge, *limits)
    client.sleep(20.5)
    for verdict in ask(judge, *limits), ask(judge, *limits):
        headers = verdict.headers()
        assert int(headers.pop("X-RateLimit-Reset")) == pytest.approx(time.time() + 40, abs=5)
        assert headers.pop("Retry-After", None) == (verdict.refusal and "40")
        assert headers == {
            "X-RateLimit-Limit": "2",
            "X-RateLimit-Remaining": "0",
            "RateLimit-Policy": '"2/minute";q=2;w=60, "100/hour";q=100;w=3600',
            "RateLimit": '"2/minute";r=0;t=40',
        }
    quick = ask(judge, Limit("quick", "5/250ms")).headers()
    assert quick["RateLimit-Policy"] == '"5/250 milliseconds";q=5'


def test_the_reset_agrees_with_a_failed_guards_wait():
    guard = Guard("db", 10, ttl_ms=7000, min_sample_threshold=1)
    client = Client("memory://")
    judge = Judge(client=client, on_unavailable="deny", reset_headers=["x-ratelimit", "draft-8"])
    ask(judge, HOURLY)
    client.report(guard, 50)
    headers = ask(judge, HOURLY, guard).headers()
    assert headers["RateLimit"] == f'"100/hour";r=99;t={headers["Retry-After"]}'
    assert 0 < int(headers["Retry-After"]) <= 7
    assert int(headers["X-RateLimit-Reset"]) <= time.time() + 8


@pytest.mark.parametrize("store", ["memory", "redis"])
@pytest.mark.parametrize("tokens", [1, 7, 50])
def test_any_worker_tells_the_true_wait(request, store, tokens):
    url = "memory://" if store == "memory" else request.getfixturevalue("redis_url")
    limit = Limit("api", f"{tokens}/hour")
    with Client(url) as first, Client(url) as second:
        spender, other = (
            Judge(client=each, on_unavailable="deny", reset_headers=["x-ratelimit", "draft-8"])
            for each in (first, second)
        )
        earliest = time.time() + 3600
        ask(spender, limit)
        latest = time.time() + 3600
        # So that the first token's return is not the last one's, or a whole window away.
        memory.advance(100) if store == "memory" else time.sleep(1.5 if tokens == 50 else 0)
        skipped = 100 if store == "memory" else 0
        for _ in range(tokens - 1):
            ask(spender, limit)
        before, headers, after = time.time(), ask(other, limit).headers(), time.time()
    earliest, latest = earliest - skipped - 0.002, latest - skipped + 0.002
    assert earliest - after <= int(headers["Retry-After"]) <= latest - before + 1
    assert earliest <= int(headers["X-RateLimit-Reset"]) <= latest + after - before + 1
    assert headers["RateLimit"].endswith(f";t={headers['Retry-After']}")


def test_stacked_judges_show_the_tightest_and_wait_for_all():
    _, (outer, inner) = judges(2, rate_headers=True)
    tight, loose = Limit("tight", "2/hour"), Limit("loose", "1/minute")
    first = [ask(outer, HOURLY, raw=(raw := environ_for())), ask(inner, tight, raw=raw)]
    assert {each.headers()["X-RateLimit-Limit"] for each in first} == {"2"}
    ask(inner, loose)
    raw = environ_for()
    assert ask(outer, tight, raw=raw).refusal is None
    denied = ask(inner, loose, raw=raw)
    assert (denied.headers()["X-RateLimit-Limit"], wait_of(denied)) == ("1", 3600)
