"""Three processes call a chat API with the `openai` package, and share its two quotas.

It starts a mock of the API and a RateLimitly cluster on loopback, so it needs no key of either
kind. The mock's window is seconds long, where a real provider's is a minute. It also refuses
one call in 50 for no reason. `work` is the part to copy: the rest is the mock and the report.
"""

import argparse
import json
import multiprocessing
import random
import socketserver
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from ratelimitly import Limit, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.flow import Gate
from ratelimitly.local import LocalCluster
from ratelimitly_core.flow import GradientRateLimitingStrategy

PROCESSES, THREADS_EACH = 3, 2
REQUEST_BUDGET, TOKEN_BUDGET = 60, 5_000_000  # in each window
LONGEST_ANSWER = 8_000  # tokens


def work(environ, port, window_ms, start, seconds):
    import httpx2
    import openai

    from ratelimitly.outbound.httpx2 import Transport

    requests = Limit("chat-requests", f"{REQUEST_BUDGET} per {window_ms} ms")
    tokens = Limit("chat-tokens", f"{TOKEN_BUDGET} per {window_ms} ms", unit=100)

    def estimate(request):
        return int(request.headers.get("Content-Length", 0)) // 4

    def keep_asking(until):
        while time.monotonic() < until:
            prompt = "word" * random.randint(101_000, 120_000)
            raw = chat.with_raw_response.create(
                model="mock", messages=[{"role": "user", "content": prompt}]
            )
            underestimate = raw.parse().usage.total_tokens - estimate(raw.http_request)
            client.spend(tokens.cost(max(0, underestimate)))

    with Client(
        environ["RATELIMITLY_AUTH_KEY"],
        dns_server=environ["RCLIENT_DNS_SERVER"],
        policy=default_request_policy(600),  # long waits for replies, for a busy machine
    ) as client:
        transport = Transport(
            client=client,
            limits=lambda request: [requests, tokens.cost(estimate(request))],
            on_no_decision="wait",
            gate=Gate(GradientRateLimitingStrategy()),
        )
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="mock",
            max_retries=5,
            http_client=httpx2.Client(transport=transport),
        ) as api:
            chat = api.chat.completions
            client.warm_up()
            start.wait()
            with ThreadPoolExecutor(THREADS_EACH) as threads:
                list(threads.map(keep_asking, [time.monotonic() + seconds] * THREADS_EACH))


@dataclass
class Call:
    arrived: float
    tokens: int  # the prompt's tokens, plus the answer's once it is written
    refusal: str | None


class MockApi(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, window):
        super().__init__(("127.0.0.1", 0), Handler)
        self.window, self.calls, self.lock = window, [], threading.Lock()

    def admit(self, tokens):
        with self.lock:
            now = time.monotonic()
            recent = [c for c in self.calls if c.arrived > now - self.window and not c.refusal]
            refusal = "busy" if len(self.calls) % 50 == 20 else None
            if len(recent) >= REQUEST_BUDGET:
                refusal = "requests"
            if sum(call.tokens for call in recent) + tokens > TOKEN_BUDGET:
                refusal = "tokens"
            self.calls.append(Call(now, tokens, refusal))
            return self.calls[-1]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = self.server.admit(len(body["messages"][0]["content"]) // 4)
        answer = {"error": {"message": call.refusal}}
        if not call.refusal:
            time.sleep(0.03)
            call.tokens += random.randint(1_000, LONGEST_ANSWER)
            answer = {"choices": [], "usage": {"total_tokens": call.tokens}}
        data = json.dumps(answer).encode()
        self.send_response(429 if call.refusal else 200)
        if call.refusal:
            self.send_header("Retry-After", "0.1")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def report(calls, window, seconds):
    served = [c for c in calls if not c.refusal and c.arrived < calls[0].arrived + seconds]
    # Count refused calls too. Otherwise the mock's own refusals would hide any excess.
    busiest = max(
        sum(c.tokens for c in calls if 0 <= c.arrived - first.arrived < window) for first in calls
    )
    share = sum(call.tokens for call in served) / (TOKEN_BUDGET * seconds / window)
    print(f"calls served: {len(served)}")
    print(f"429s for no reason: {sum(call.refusal == 'busy' for call in calls)}")
    print(f"429s for a quota: {sum(call.refusal in ('requests', 'tokens') for call in calls)}")
    print(f"percent of the token budget used: {100 * share:.1f}")
    print(f"tokens over the budget in the busiest window: {max(0, busiest - TOKEN_BUDGET)}")
    underestimate = PROCESSES * THREADS_EACH * LONGEST_ANSWER
    print(f"tokens by which the calls in flight can be underestimated: {underestimate}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=5, help="how many to run for")
    parser.add_argument("--window-ms", type=int, default=4000, help="the API's window")
    parser.add_argument("--margin-ms", type=int, default=100, help="added to our window")
    options = parser.parse_args()
    # A request reaches the API a little after its grant, so our window is longer than the API's.
    our_window_ms = options.window_ms + options.margin_ms
    seconds = options.windows * our_window_ms / 1000

    spawn = multiprocessing.get_context("spawn")
    with (
        LocalCluster(replicas=1) as cluster,
        MockApi(options.window_ms / 1000) as api,
        spawn.Manager() as manager,
        ProcessPoolExecutor(PROCESSES, spawn) as pool,
    ):
        threading.Thread(target=api.serve_forever, daemon=True).start()
        start, port = manager.Barrier(PROCESSES, timeout=60), api.server_address[1]
        arguments = dict(cluster.environ), port, our_window_ms, start, seconds
        for worker in [pool.submit(work, *arguments) for _ in range(PROCESSES)]:
            worker.result()
        api.shutdown()
    report(api.calls, api.window, seconds)


if __name__ == "__main__":
    main()
