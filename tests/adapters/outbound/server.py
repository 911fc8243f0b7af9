"""An HTTP server on loopback, whose answer has the status and headers in the query string."""

import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # the client has closed a response without reading it
            super().handle()

    def do_GET(self):
        self.server.seen[self.command] += 1
        headers = {"Content-Length": "5", **dict(parse_qsl(urlsplit(self.path).query))}
        self.send_response(int(headers.pop("status", 200)))
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.close_connection = headers["Content-Length"] != "5"
        if self.command == "GET":
            self.wfile.write(b"hello")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads, server.seen = True, Counter()
        server.url = f"http://127.0.0.1:{server.server_address[1]}/"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        yield server
        server.shutdown()
