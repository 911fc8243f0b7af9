"""The engine under a `selectors` loop, with fixed servers: eight requests at once.

Run it with RATELIMITLY_AUTH_KEY set, and one SERVER_ID@IPV4:PORT argument for each server:
`ratelimitly doctor` lists their ids and addresses.
"""

import os
import selectors
import socket
import sys
import time
from contextlib import suppress

from ratelimitly_core import (
    Complete,
    Decision,
    Engine,
    Limit,
    Send,
    ServerEndpoint,
    default_request_policy,
    parse_auth_key,
)


def now_ms():
    return time.monotonic() * 1000


def parse_endpoint(text):
    server_id, host, port = text.replace("@", ":").split(":")
    return ServerEndpoint(socket.AF_INET, (host, int(port)), int(server_id), text)


if len(sys.argv) < 2:
    sys.exit(__doc__)
engine = Engine(
    parse_auth_key(os.environ["RATELIMITLY_AUTH_KEY"]),
    default_request_policy(unit_ms=300),
    random_bytes=os.urandom,
    unix_ms=lambda: time.time_ns() // 1_000_000,
)
engine.set_endpoints(map(parse_endpoint, sys.argv[1:]), now_ms=now_ms())
orders = Limit("orders", "5/minute")
waiting = {engine.submit([orders], now_ms=now_ms()) for _ in range(8)}

with socket.socket(type=socket.SOCK_DGRAM) as sock, selectors.DefaultSelector() as selector:
    sock.setblocking(False)
    sock.bind(("", 0))
    selector.register(sock, selectors.EVENT_READ)
    while waiting:
        selector.select((engine.deadline_ms - now_ms()) / 1000)
        now = now_ms()
        with suppress(BlockingIOError):
            for _ in range(512):  # until it is empty, but a flood must not hold up the tick
                with suppress(ConnectionError):
                    engine.receive_datagram(sock.recv(2048), now_ms=now)
        engine.tick(now_ms=now)
        for event in engine.events(now_ms=now_ms()):
            if isinstance(event, Send):
                for endpoint in event.endpoints:
                    with suppress(OSError):  # as good as lost: the policy resends
                        if now_ms() < event.not_after_ms:
                            sock.sendto(event.data, endpoint.address)
            elif isinstance(event, Complete):
                waiting.remove(event.handle)
                print(Decision(event.result, [orders]) if event.result else repr(event.error()))
