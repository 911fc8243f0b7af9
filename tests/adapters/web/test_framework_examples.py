"""Each framework's example, under a real server with several workers.

The four run side by side and share one `ratelimitly serve`, so that they wait out one outage.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice

import pytest
import urllib3

from .servers import new_cluster, running

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="servers inherit a socket")

GUNICORN = "gunicorn --preload --threads 2 --keep-alive 120 --bind fd://{fd}"
COMMANDS = {
    "fastapi": "uvicorn --workers 2 --timeout-keep-alive 120 --timeout-worker-healthcheck 60 "
    "--fd {fd} plans_fastapi:app",
    "flask": f"{GUNICORN} --workers 4 plans_flask:create_app()",
    "django": f"{GUNICORN} --workers 2 plans_django:application",
    "rest_framework": f"{GUNICORN} --workers 2 plans_rest_framework:application",
}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with ExitStack() as stack:
        cluster = stack.enter_context(new_cluster(tmp_path_factory.mktemp("cluster")))
        # The examples use the default policy, whose 60 ms a busy test machine can't promise.
        cluster.environ["RATELIMITLY_UNIT_MS"] = "300"
        sites = {
            name: stack.enter_context(running(command, cluster, tmp_path_factory.mktemp(name)))
            for name, command in COMMANDS.items()
        }
        for site in sites.values():
            site.connections = site.connections_to_every_worker(stack)
        for_each(sites, wait_until_workers_share_buckets)
        yield sites


def for_each(sites, step):
    with ThreadPoolExecutor(len(sites)) as pool:
        return list(pool.map(step, sites.values()))


def in_turn(site, count, target, key="nobody"):
    return [site.ask(target, each, key) for each in islice(cycle(site.connections), count)]


def statuses(responses):
    return [each.status for each in responses]


def wait_until_workers_share_buckets(site):
    """Only the servers can count down one by one while the workers take turns."""
    deadline = time.monotonic() + 60
    while True:
        answers = in_turn(site, site.workers + 1, "/orders", "eve")
        left = [int(each.headers["X-RateLimit-Remaining"]) for each in answers]
        if left == list(range(left[0], left[0] - len(left), -1)):
            return
        assert time.monotonic() < deadline


@pytest.mark.parametrize("name", COMMANDS)
def test_plans_a_routes_own_limit_and_an_exempt_route(sites, name):
    site = sites[name]
    assert statuses(in_turn(site, 24, "/orders", "ada")) == [200] * 20 + [429] * 4
    assert statuses(in_turn(site, 24, "/orders", "eve")) == [200] * 24
    assert site.ask("/orders").status == 401
    assert site.ask("/search").headers["X-RateLimit-Limit"] == "10"
    assert 429 in statuses(site.ask_at_once(["/search"] * 24))
    assert "X-RateLimit-Limit" not in site.ask("/health").headers


def test_urllib3_is_served_on_its_one_retry_after_a_burst(sites):
    site = sites["flask"]
    retry = urllib3.Retry(total=1, status_forcelist=[429])
    with urllib3.HTTPConnectionPool("127.0.0.1", site.port, retries=retry, timeout=30) as pool:
        for _ in range(20):  # a stall can let a burst's tokens return before the request
            in_turn(site, 16, "/search")
            response = pool.request("GET", "/search")
            assert response.status == 200
            if response.retries.history:
                break
    assert [each.status for each in response.retries.history] == [429]


def test_through_an_outage_and_back(sites):
    def spend_on_one_worker(site):
        return statuses(site.ask("/orders", site.connections[0], "bob") for _ in range(20))

    def ask_two_workers(site):
        return statuses([*in_turn(site, 2, "/orders", "bob"), site.ask("/health")])

    def spend_on_all(site):
        return statuses(in_turn(site, 22, "/orders", "bob"))

    cluster = sites["flask"].cluster
    assert for_each(sites, spend_on_one_worker) == [[200] * 20] * len(sites)
    cluster.stop()
    # Each stand-in starts from its own worker's grants.
    assert for_each(sites, ask_two_workers) == [[429, 200, 200]] * len(sites)
    cluster.start()  # with empty buckets
    for_each(sites, wait_until_workers_share_buckets)
    assert for_each(sites, spend_on_all) == [[200] * 20 + [429] * 2] * len(sites)
