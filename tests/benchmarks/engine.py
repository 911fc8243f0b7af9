"""The engine alone: whether a request costs more when many are in flight."""

import os
import time
import tracemalloc
from collections import deque
from statistics import median

from ratelimitly_core import Complete, Engine, Limit, ServerEndpoint, parse_auth_key
from ratelimitly_core.wire._envelope import envelope_for, read_header
from ratelimitly_core.wire._server import encode_reply
from tests.benchmarks.servers import KEY

AUTH_INFO = parse_auth_key(KEY)
LIMITS = [Limit("api", "1000000/second")]
GRANT = encode_reply([], [(LIMITS[0], 1, 0)])
BATCH = 100


class Load:
    """Keeps `in_flight` requests waiting, answering the oldest as it submits new ones."""

    def __init__(self, in_flight):
        self.engine = Engine(
            AUTH_INFO,
            random_bytes=os.urandom,
            unix_ms=lambda: 0,
            max_in_flight=in_flight + 1,
            initial_in_flight=in_flight + 1,
        )
        self.engine.set_receive_buffer(1 << 30)
        self.engine.set_endpoints([ServerEndpoint(2, ("127.0.0.1", 1), 1, "s")], now_ms=0)
        self.envelope = envelope_for(AUTH_INFO)
        self.now_ms = 0.0
        self.sent = deque(self.submit() for _ in range(in_flight))

    def submit(self):
        self.now_ms += 0.001
        self.engine.submit(LIMITS, now_ms=self.now_ms)
        [send] = self.engine.events(now_ms=self.now_ms)
        assert self.engine.deadline_ms > self.now_ms
        return send.data

    def seconds_per_request(self, batches=100):
        spent = 0
        for _ in range(batches):
            ids = [read_header(self.sent.popleft())[3] for _ in range(BATCH)]
            replies = [self.envelope.seal(1, each, 0, bytes(12), GRANT, True) for each in ids]
            started = time.process_time()
            for reply in replies:
                self.engine.receive_datagram(reply, now_ms=self.now_ms)
                [outcome] = self.engine.events(now_ms=self.now_ms)
                self.sent.append(self.submit())
            spent += time.process_time() - started
            assert isinstance(outcome, Complete) and outcome.result.success
        return spent / (batches * BATCH)


def bytes_per_request(in_flight):
    tracemalloc.start()
    load = Load(in_flight)
    load.sent.clear()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / in_flight


def main(rounds=21):
    few, many = Load(100), Load(10_000)
    pairs = [(many.seconds_per_request(), few.seconds_per_request()) for _ in range(rounds)]
    print(
        f"engine: {median(b for _, b in pairs) * 1e6:.1f} µs per request with 100 in flight, "
        f"{median(a / b for a, b in pairs):.2f} times that with 10,000; "
        f"{bytes_per_request(10_000):,.0f} bytes per request"
    )


if __name__ == "__main__":
    main()
