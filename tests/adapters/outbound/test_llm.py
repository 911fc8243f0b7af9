"""The manual's recipe, with the real SDK against the example's mock, and budgets on Redis."""

import importlib.util
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimitly import Limit
from ratelimitly.blocking import Client
from tests.adapters.virtual import sync_client
from tests.support.programs import ROOT, run_script

EXAMPLE = ROOT / "docs" / "examples" / "openai_fleet.py"
QUESTION = {"model": "mock", "max_tokens": 300}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    spec = importlib.util.spec_from_file_location("openai_fleet", EXAMPLE)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    return example


def answer(example, api, client, content="why?"):
    messages = [{"role": "user", "content": content}]
    return "".join(example.ask(api, client, messages=messages, **QUESTION))


def test_the_manual_shows_the_examples_code():
    recipe = EXAMPLE.read_text().split("# The recipe\n")[1].split("# The fleet\n")[0].strip()
    assert "def ask" in recipe and recipe in (ROOT / "docs" / "outbound.md").read_text()


def test_a_provider_that_enforces_its_minute_by_the_second_refuses_nothing(example):
    client = sync_client()
    example.calls = Limit("chat-requests", "540/minute").paced()
    with (
        example.MockApi(10, 200_000, 60, client.monotonic) as provider,
        example.connect(client, base_url=provider.url, api_key="mock") as api,
    ):
        answers = [answer(example, api, client) for _ in range(25)]
    assert answers == ["Just because."] * 25 and provider.refused == 0 and client.monotonic() < 3.2


def test_the_recipe_answers_a_call_that_was_sent_without_a_grant(example):
    with socket.socket() as unreachable, example.MockApi(10, 30_000, 60) as provider:
        unreachable.bind(("127.0.0.1", 0))
        with Client(f"redis://127.0.0.1:{unreachable.getsockname()[1]}") as client:
            http = example.openai.DefaultHttpxClient()
            example.attach(http, client=client, limits=example.limits, on_no_decision="send")
            with example.openai.OpenAI(http_client=http, base_url=provider.url, api_key="x") as api:
                assert answer(example, api, client) == "Just because."


def test_a_large_image_and_a_redirect_are_charged_what_they_cost(example):
    class Moved(example.Handler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(307)
            self.send_header("Location", provider.url + "/chat/completions")
            self.end_headers()

    example.tokens = Limit(f"chat-tokens-{time.monotonic()}", "30,000/minute")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab+/" * 50_000}}
    with (
        Client("memory://") as client,
        example.MockApi(10, 30_000, 60) as provider,
        example.MockApi(10, 30_000, 60) as old,
        example.connect(client, base_url=old.url, api_key="mock") as api,
    ):
        old.RequestHandlerClass = Moved
        assert answer(example, api, client, [image]) == "Just because."
        first_reservation = client.peek(example.tokens).limits[0].used - provider.served[0][2]
    assert 1900 < first_reservation < 2000


def test_three_processes_use_the_token_budget_and_get_no_429(redis_url, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    output = run_script(EXAMPLE, redis_url, "--windows=2")
    _, refused, overestimate, percent = (
        float(line.rpartition(": ")[2]) for line in output.splitlines()
    )
    assert refused == 0 and overestimate > 3.8 and percent >= 80, output


def test_workers_that_make_a_client_for_each_job_and_underestimate_keep_to_the_quota(redis_url):
    quota, costs = Limit("jobs", "1000 per 200 ms"), []

    def work(until):
        while time.monotonic() < until:
            with Client(redis_url) as client:
                grant = client.acquire(quota.cost(25), on_no_decision="wait")
                costs.append(150 if time.monotonic() < until else 0)
                time.sleep(0.03)
                assert client.settle(grant, quota.cost(150))

    Client(redis_url).close()  # so that importing the driver takes none of the ten windows
    with ThreadPoolExecutor(6) as workers:
        list(workers.map(work, [time.monotonic() + 2] * 6))
    assert 5000 <= sum(costs) <= 11_000
