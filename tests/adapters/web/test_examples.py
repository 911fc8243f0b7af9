"""The examples, under real servers, against `ratelimitly serve`."""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from .servers import new_cluster, running

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="servers inherit a socket")

COMMANDS = {
    "uvicorn": "uvicorn --fd {fd} web_fastapi:app",
    "hypercorn": "hypercorn --worker-class trio --bind fd://{fd} web_trio:app",
    "gunicorn": "gunicorn --workers 4 --worker-class gevent --keep-alive 60 --bind fd://{fd} "
    "web_flask:app",
}


@pytest.fixture(scope="module", params=COMMANDS)
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with new_cluster(folder) as cluster, running(COMMANDS[request.param], cluster, folder) as site:
        yield site


def test_concurrent_load_on_every_worker_is_admitted_exactly_to_the_limit(site):
    with ExitStack() as stack:
        connections = site.connections_to_every_worker(stack, each=16 // site.workers)

        def load(connection):
            return [site.ask("/signup", connection).status for _ in range(25)]

        with ThreadPoolExecutor(16) as pool:
            statuses = Counter(status for each in pool.map(load, connections) for status in each)
    assert statuses == {200: 100, 429: 300}


def test_costs_keys_and_headers(site):
    granted = site.ask("/search?count=45", key="ada")
    assert json.loads(granted.body) == {"results_left": 5}
    assert granted.headers["X-RateLimit-Remaining"] == "5"
    denied = site.ask("/search?count=10", key="ada")
    assert denied.status == 429
    assert 50 <= int(denied.headers["Retry-After"]) <= 60  # when the 45 return
    assert site.ask("/search?count=10", key="bob").status == 200
    for count in ("70000", "-1", "many"):
        assert site.ask(f"/search?count={count}").status == 400


@pytest.mark.parametrize("path", ["//search", "/search%0A", "/%73earch", "http://x/search"])
def test_no_spelling_of_a_path_escapes_its_limit(site, path):
    assert site.ask(f"{path}?count=51", key="mallory").status == 429


def test_a_slow_backend_is_shed_until_its_samples_expire(site):
    slow = site.ask_at_once(["/report?work_ms=150"] * 3)
    assert [each.status for each in slow] == [200] * 3
    shed = site.ask_at_once(["/report"] * 8)
    assert {(each.status, each.headers["Retry-After"]) for each in shed} == {(503, "2")}
    time.sleep(2)
    assert site.ask("/report").status == 200


def test_each_choice_holds_through_an_outage_and_service_recovers(site):
    with ExitStack() as stack:
        connections = site.connections_to_every_worker(stack)
        site.cluster.stop()

        def search_thrice(connection):
            return [site.ask("/search?count=25", connection, "eve").status for _ in range(3)]

        with ThreadPoolExecutor(site.workers) as pool:
            local = pool.map(search_thrice, connections)
            others = site.ask_at_once(["/signup", "/report", "/health"] * 4)
        assert [each.status for each in others] == [503, 200, 200] * 4
        assert list(local) == [[200, 200, 429]] * site.workers  # each process counts for itself

        site.cluster.start()
        deadline = time.monotonic() + 30
        for connection in connections:
            while (status := site.ask("/signup", connection).status) == 503:
                assert time.monotonic() < deadline
            assert status == 200
        # One shared bucket again, which the stand-ins have not charged.
        shared = [site.ask("/search?count=25", each, "eve").status for each in connections * 3]
        assert shared == [200, 200] + [429] * (len(shared) - 2)
