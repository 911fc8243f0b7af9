"""Three processes stream from a chat API with the `openai` package, and share its two quotas.

    python openai_fleet.py redis://127.0.0.1:6379

It starts a mock of the API on loopback, so it needs no key. The mock enforces its request rate in
each second, and refills its token budget continuously. That budget is for 3 seconds, where a real
provider's is for a minute. The recipe is the part to copy: the rest is the mock and the report.
"""

import argparse
import json
import multiprocessing
import random
import re
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import openai

from ratelimitly import Limit
from ratelimitly.blocking import Client
from ratelimitly.outbound import decision_of
from ratelimitly.outbound.httpx2 import attach

PROCESSES, THREADS_EACH = 3, 3
REQUESTS_A_SECOND, TOKEN_BUDGET, WINDOW_SECONDS = 50, 24_000, 3

# A little under the provider's, since requests take different times to arrive.
calls = Limit("chat-requests", "2,400/minute").paced(burst=2)
tokens = Limit("chat-tokens", "23,000 per 3 seconds")


# The recipe


def limits(request):
    body = request.content if "json" in request.headers.get("Content-Type", "") else b""
    text, images = re.subn(rb"[\w+/]{1000,}", b"", body)  # base64 costs far less than text
    estimate = len(text) // 4 + images * 1600 + json.loads(body or "{}").get("max_tokens", 0)
    return [calls, tokens.cost(min(estimate, tokens.capacity))]


def connect(client, **options):
    http = attach(openai.DefaultHttpxClient(), client=client, limits=limits, on_no_decision="wait")
    return openai.OpenAI(http_client=http, **options)


def ask(api, client, **arguments):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    with api.chat.completions.create(**arguments, **streaming) as stream:
        for chunk in stream:
            if chunk.usage and (grant := decision_of(stream.response)):
                client.settle(grant, tokens.cost(chunk.usage.total_tokens))
            if chunk.choices:
                yield chunk.choices[0].delta.content or ""


# The fleet


def work(store, base_url, start, seconds):
    def keep_asking(until):
        while time.monotonic() < until:
            messages = [{"role": "user", "content": "why " * 200}]
            "".join(ask(api, client, model="mock", messages=messages, max_tokens=1400))

    with Client(store) as client, connect(client, base_url=base_url, api_key="mock") as api:
        _ = api.chat.completions  # the SDK imports this part on first use
        start.wait()
        with ThreadPoolExecutor(THREADS_EACH) as threads:
            list(threads.map(keep_asking, [time.monotonic() + seconds] * THREADS_EACH))


# The mock


class MockApi(socketserver.ThreadingTCPServer):
    """It reserves the prompt and `max_tokens` when a call arrives, and refunds what is unused."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, requests_a_second, token_budget, window_seconds, clock=time.monotonic):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.requests_a_second, self.clock = requests_a_second, clock
        self.token_budget, self.tokens_a_second = token_budget, token_budget / window_seconds
        self.tokens_left, self.refilled = token_budget, clock()
        self.served, self.refused = [], 0  # each served call's time, reservation and true cost
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def admit(self, reserved, used):
        with self.lock:
            now = self.clock()
            refill, self.refilled = (now - self.refilled) * self.tokens_a_second, now
            self.tokens_left = min(self.token_budget, self.tokens_left + refill)
            in_last_second = sum(arrived > now - 1 for arrived, _, _ in self.served)
            if in_last_second >= self.requests_a_second or reserved > self.tokens_left:
                self.refused += 1
                return False
            self.tokens_left -= reserved
            self.served.append((now, reserved, used))
            return True

    def refund(self, unused):
        with self.lock:
            self.tokens_left += unused


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = body["messages"][0]["content"]
        prompt = len(content) // 4 if isinstance(content, str) else 1000 * len(content)
        reserved, used = prompt + body["max_tokens"], prompt + random.randint(150, 250)
        if not self.server.admit(reserved, used):
            self.send_error(429)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for word in ("Just ", "because."):
            time.sleep(0.002)
            self.send_event({"choices": [{"index": 0, "delta": {"content": word}}]})
        self.server.refund(reserved - used)
        self.send_event({"choices": [], "usage": {"total_tokens": used}})

    def send_event(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *arguments):
        pass


def report(api, seconds):
    served = [call for call in api.served if call[0] < api.served[0][0] + seconds]
    reserved, used = sum(call[1] for call in served), sum(call[2] for call in served)
    print(f"calls served: {len(served)}")
    print(f"429s: {api.refused}")
    print(f"tokens reserved for each one used: {reserved / used:.1f}")
    print(f"percent of the token budget used: {100 * used / (api.tokens_a_second * seconds):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("store", help="the URL of a Redis server")
    parser.add_argument("--windows", type=int, default=5, help="how many to run for")
    options = parser.parse_args()
    seconds = options.windows * WINDOW_SECONDS

    api = MockApi(REQUESTS_A_SECOND, TOKEN_BUDGET, WINDOW_SECONDS)
    arguments = options.store, api.url, multiprocessing.Barrier(PROCESSES, timeout=60), seconds
    workers = [multiprocessing.Process(target=work, args=arguments) for _ in range(PROCESSES)]
    for worker in workers:
        worker.start()  # before the mock's thread, as it may be a fork
    with api:
        for worker in workers:
            worker.join()
    if any(worker.exitcode for worker in workers):
        raise SystemExit("a worker failed")
    report(api, seconds)


if __name__ == "__main__":
    main()
