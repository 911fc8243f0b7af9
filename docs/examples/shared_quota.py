"""Four processes write to one HTTP server, and together stay within one quota.

It starts the HTTP server and a one-replica RateLimitly cluster on loopback, so it needs no key.
"""

import bisect
import http.client
import multiprocessing
import os
import socketserver
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler

from ratelimitly import Limit, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.local import LocalCluster
from ratelimitly.sink import AsyncSinkWriterConfiguration, Quota, SinkWriter

PROCESSES = 4
RECORDS_EACH = 300
INGEST = Limit("ingest", "400/second")


def produce(worker, port):
    def send(batch):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("POST", "/", body="\n".join(batch).encode())
            return None if connection.getresponse().status == 204 else batch

    configuration = AsyncSinkWriterConfiguration(
        max_batch_size=30,
        max_batch_size_in_bytes=65_536,
        max_in_flight_requests=2,
        max_buffered_requests=100,
        max_time_in_buffer_ms=100,
        max_record_size_in_bytes=1_024,
        retry_on=(OSError,),
    )
    with Client(policy=default_request_policy(unit_ms=500)) as client:
        quota = Quota(client, INGEST, on_no_decision="wait")
        with SinkWriter(send, configuration, quota=quota) as writer:
            for number in range(RECORDS_EACH):
                writer.write(f"worker {worker} record {number}")


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        records = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        now_ms = time.monotonic() * 1000
        self.server.arrivals.extend([(now_ms, record) for record in records])
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 64


def report(arrivals, charges):
    arrived_ms = sorted(at_ms for at_ms, _ in arrivals)
    granted_ms = [each.at_ms for each in charges for _ in range(each.resources[0].tokens_requested)]
    delay_ms = max(
        arrived - granted for arrived, granted in zip(arrived_ms, granted_ms, strict=False)
    )
    # The quota limits grants, not arrivals. A delayed request can arrive in the next window, so
    # count over a window that is shorter by the longest delay.
    span_ms = INGEST.window_size_ms - delay_ms
    busiest = max(
        bisect.bisect_left(arrived_ms, start_ms + span_ms) - index
        for index, start_ms in enumerate(arrived_ms)
    )
    print(f"records written: {PROCESSES * RECORDS_EACH}")
    print(f"distinct records received: {len({record for _, record in arrivals})}")
    print(f"longest delay from grant to arrival, ms: {delay_ms:.0f}")
    print(f"quota per window: {INGEST.rate_limit}")
    print(f"most received in a window shortened by that delay: {busiest}")


def main():
    with (
        LocalCluster(replicas=1, record_charges=True) as cluster,
        Server(("127.0.0.1", 0), Collector) as server,
    ):
        os.environ.update(cluster.environ)
        server.arrivals = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(produce, range(PROCESSES), [server.server_address[1]] * PROCESSES))
        server.shutdown()
        report(server.arrivals, cluster.replicas[0].charges)


if __name__ == "__main__":
    main()
