"""The installed kit's `World`, with what our own scenarios need to watch and disturb traffic."""

import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ratelimitly import FixedSchedule, Guard, RequestPolicy, parse_auth_key
from ratelimitly.local import LocalCluster
from ratelimitly.local._loop import RawSocket
from ratelimitly.testing.conformance._instruments import Resolver, Stopwatch, native_sleep
from ratelimitly.testing.conformance._world import HOURLY, ORDERS, PATIENT, PROMPT, World
from ratelimitly_core.testing import forge_reply, read_header

__all__ = ["HOURLY", "ORDERS", "PATIENT", "PROMPT", "Resolver", "Stopwatch", "Tap", "native_sleep"]

DATABASE = Guard("database", 50, min_sample_threshold=2)
# A short first round, and then plenty of time for a reply.
REPLAY_SOON = RequestPolicy(100, 1, FixedSchedule(1), final_receive_units=18)
# A reply's entries: the limit, the tokens used and the deficit.
GRANT = [(ORDERS, 1, 0)]
DENIAL = [(ORDERS, 0, 1)]


@dataclass(frozen=True)
class Sent:
    data: bytes
    address: tuple[Any, ...]
    source_port: int
    at: float

    @property
    def request_id(self) -> bytes:
        return read_header(self.data).request_id


class Tap:
    """A `socket_factory` that records each send. `on_send` may raise, stall, or return "lose"."""

    def __init__(self, on_send: Callable[[Sent], str | None] = lambda sent: None) -> None:
        self.sent: list[Sent] = []
        self.sockets: list[socket.socket] = []
        self.on_send = on_send
        self.on_recv: Callable[[], bytes | None] = lambda: None
        self.on_bind: Callable[[int], None] = lambda port: None

    def __call__(self, family: int, kind: int) -> socket.socket:
        tap = self

        class Tapped(socket.socket):  # made here, since gevent may replace its base
            def sendto(self, data: bytes, address: Any) -> int:
                sent = Sent(data, address, self.getsockname()[1], time.monotonic())
                tap.sent.append(sent)
                if tap.on_send(sent) != "lose":
                    super().sendto(data, address)
                return len(data)

            def recv(self, size: int, flags: int = 0) -> bytes:
                return tap.on_recv() or super().recv(size, flags)

            def bind(self, address: Any) -> None:
                tap.on_bind(address[1])
                super().bind(address)

        self.sockets.append(Tapped(family, kind))
        return self.sockets[-1]

    @property
    def open_count(self) -> int:
        return sum(sock.fileno() != -1 for sock in self.sockets)


class Recorder(logging.Handler):
    def __init__(self, lines):
        super().__init__(logging.WARNING)
        self._lines = lines

    def emit(self, record):
        self._lines.append(self.format(record))


class WatchedWorld(World):
    def __init__(self, harness):
        super().__init__(harness)
        self.log = []
        self._recorder = Recorder(self.log)
        logging.getLogger("ratelimitly").addHandler(self._recorder)

    def close(self):
        logging.getLogger("ratelimitly").removeHandler(self._recorder)
        super().close()

    def new_cluster(self, **options):
        """It takes the place of the last one."""
        self.cluster.close()
        self.cluster = LocalCluster(record_charges=True, dns_ttl_s=300, **options).start()
        self.replicas = self.cluster.replicas
        return self.cluster

    def reply_to(self, sent, resources):
        """The oldest server's."""
        auth_info, server_id = parse_auth_key(self.cluster.auth_key), self.replicas[0].server_id
        return forge_reply(auth_info, sent.data, server_id, resources, random_bytes=os.urandom)

    def inject(self, sent, *datagrams):
        """Send to the client's socket that `sent` came from."""
        sock = RawSocket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            for data in datagrams:
                sock.sendto(data, ("127.0.0.1", sent.source_port))
        finally:
            sock.close()
