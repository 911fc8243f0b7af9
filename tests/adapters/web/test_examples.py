"""The examples, under real servers that share one Redis. They start side by side."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice
from threading import Barrier

import pytest

from tests.support.redis_server import RedisServer, wait_until

from .servers import running

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="servers inherit a socket")

GUNICORN = "gunicorn --preload --threads 8 --keep-alive 120 --bind fd://{fd}"
PLANS = {
    "fastapi": "uvicorn --workers 2 --timeout-keep-alive 120 --timeout-worker-healthcheck 60 "
    "--fd {fd} plans_fastapi:app",
    "flask": f"{GUNICORN} --workers 4 plans_flask:create_app()",
    "django": f"{GUNICORN} --workers 2 plans_django:application",
    "rest_framework": f"{GUNICORN} --workers 2 plans_rest_framework:application",
}
COMMANDS = {
    **PLANS,
    "sign_in": f"{GUNICORN} --workers 4 web_sign_in:app",
    "trio": "hypercorn --worker-class trio --workers 0 --bind fd://{fd} web_trio:app",
}


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def sites(redis, tmp_path_factory):
    with ExitStack() as stack:
        sites = {
            name: stack.enter_context(running(command, redis.url, tmp_path_factory.mktemp(name)))
            for name, command in COMMANDS.items()
        }
        for name in PLANS:
            sites[name].connections = sites[name].connections_to_every_worker(stack)
        yield sites


def in_turn(site, count, target, key="nobody"):
    return [site.ask(target, each, key) for each in islice(cycle(site.connections), count)]


def statuses(responses):
    return [each.status for each in responses]


@pytest.mark.parametrize("name", PLANS)
def test_plans_a_routes_own_limit_and_an_exempt_route(sites, name):
    site = sites[name]
    assert statuses(in_turn(site, 24, "/orders", "ada")) == [200] * 20 + [429] * 4
    assert statuses(in_turn(site, 24, "/orders", "eve")) == [200] * 24
    assert site.ask("/orders").status == 401
    assert site.ask("/search").headers["X-RateLimit-Limit"] == "10"
    assert "X-RateLimit-Limit" not in site.ask("/health").headers


def test_the_sign_in_counts_failures_resets_and_gives_100_guesses_at_once_five(sites):
    def sign_in(password, connection=None):
        return site.ask("/sign-in", connection, form=f"username=Ada&password={password}").status

    def guess(connection):
        everyone_is_ready.wait(60)
        return sign_in("wrong", connection)

    site, everyone_is_ready = sites["sign_in"], Barrier(100)
    assert [sign_in(each) for each in ("wrong", "wrong", "engine")] == [401, 401, 200]
    with ExitStack() as stack, ThreadPoolExecutor(100) as pool:
        connections = site.connections_to_every_worker(stack)
        connections += [stack.enter_context(site.connect()) for _ in range(96)]
        assert Counter(pool.map(guess, connections)) == {401: 5, 429: 95}
    assert sign_in("engine") == 429


def test_the_middlewares_costs_keys_and_paths(sites):
    site = sites["trio"]
    assert json.loads(site.ask("/search?count=45", key="ada").body) == {"left": 5}
    assert [site.ask("/search?count=10", key=each).status for each in ("ada", "bob")] == [429, 200]
    for count in ("70000", "-1", "many"):
        assert site.ask(f"/search?count={count}").status == 400
    for path in ("//search", "/search%0A", "/%73earch", "http://x/search"):
        assert site.ask(f"{path}?count=51", key="mallory").status == 429


def test_through_an_outage_and_back(sites, redis):
    def workers_share_buckets(site):
        """Only the store can count down one by one while the workers take turns."""
        answers = in_turn(site, site.workers + 1, "/orders", "eve")
        left = [int(each.headers["X-RateLimit-Remaining"]) for each in answers]
        return left == list(range(left[0], left[0] - len(left), -1))

    limited = [sites[name] for name in PLANS]
    for site in limited:
        spent = [site.ask("/orders", site.connections[0], "bob") for _ in range(20)]
        assert statuses(spent) == [200] * 20
    redis.kill()
    for site in limited:  # each stand-in starts from its own worker's grants
        assert statuses(in_turn(site, 2, "/orders", "bob")) == [429, 200]
    redis.start()  # with empty buckets
    for site in limited:
        wait_until(lambda site=site: workers_share_buckets(site))
        assert statuses(in_turn(site, 22, "/orders", "bob")) == [200] * 20 + [429] * 2
