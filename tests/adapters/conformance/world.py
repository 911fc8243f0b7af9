"""What a scenario gets: a runtime, a cluster, and ways to watch and disturb the traffic."""

import _socket
import logging
import os
import socket
import stat
import time
from contextlib import suppress
from dataclasses import dataclass

from ratelimitly import FixedSchedule, Limit, RequestPolicy, parse_auth_key
from ratelimitly.local import LocalCluster
from ratelimitly.local._loop import _unpatched as unpatched
from ratelimitly_core.wire._envelope import envelope_for
from ratelimitly_core.wire._server import encode_reply

ORDERS = Limit("orders", "1000000/minute")
# One round of two seconds: a scenario that is quick under it has not waited for a timer.
PATIENT = RequestPolicy(2000, 0, FixedSchedule(1), final_receive_units=0)
PROMPT = 1.0


def native_sleep(seconds):
    """Blocks the whole thread, even when gevent has patched `time`."""
    unpatched("time", "sleep")(seconds)


def open_sockets():
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


class Stopwatch:
    def __init__(self):
        self._started = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._started


@dataclass(frozen=True)
class Sent:
    data: bytes
    address: tuple
    source_port: int
    at: float

    @property
    def request_id(self):
        return self.data[12:28]


class Tap:
    """A `socket_factory` that records each send. `on_send` may raise, stall, or return "lose"."""

    def __init__(self, on_send=lambda sent: None):
        self.sent = []
        self.sockets = []
        self.on_send = on_send
        self.on_recv = lambda: None
        self.on_bind = lambda port: None

    def __call__(self, family, kind):
        tap = self

        class Tapped(socket.socket):
            def sendto(self, data, address):
                sent = Sent(data, address, self.getsockname()[1], time.monotonic())
                tap.sent.append(sent)
                if tap.on_send(sent) != "lose":
                    super().sendto(data, address)
                return len(data)

            def recv(self, size):
                return tap.on_recv() or super().recv(size)

            def bind(self, address):
                tap.on_bind(address[1])
                super().bind(address)

        self.sockets.append(Tapped(family, kind))
        return self.sockets[-1]

    @property
    def open_count(self):
        return sum(sock.fileno() != -1 for sock in self.sockets)


class Resolver:
    """Gives `answer`, or raises it. While `hung`, it blocks its thread as a real lookup would."""

    def __init__(self, answer, *, hung=False):
        self.answer = answer
        self.hung = hung
        self.calls = 0
        self.returned = 0
        self.sleep = native_sleep

    def __call__(self, dns_srv):
        self.calls += 1
        waited = Stopwatch()
        while self.hung and waited.seconds < 10:
            self.sleep(0.005)
        self.returned += 1
        if isinstance(self.answer, BaseException):
            raise self.answer
        return self.answer


class Task:
    done = False
    value = None
    error = None

    async def run(self, coroutine):
        try:
            self.value = await coroutine
        except Exception as error:
            self.error = error
        self.done = True


class _Recorder(logging.Handler):
    def __init__(self, lines):
        super().__init__()
        self.emit = lambda record: lines.append(self.format(record))


class World:
    def __init__(self, runtime):
        self.runtime = runtime
        self.sleep = runtime.sleep
        self.cancel_after = runtime.cancel_after
        self.log = []
        self.may_stall = False
        self._handler = _Recorder(self.log)
        self._resolvers = []
        self._clusters = []
        logging.getLogger("ratelimitly").addHandler(self._handler)
        self.new_cluster()

    def new_cluster(self, **options):
        """Clients made from now on use it."""
        self.cluster = LocalCluster(record_charges=True, **{"dns_ttl_s": 300, **options}).start()
        self._clusters.append(self.cluster)
        self.replicas = self.cluster.replicas
        return self.cluster

    def close(self):
        logging.getLogger("ratelimitly").removeHandler(self._handler)
        for resolver in self._resolvers:
            resolver.hung = False
        for cluster in self._clusters:
            cluster.close()

    def client(self, policy=PATIENT, **options):
        """Finds the cluster by SRV lookup, unless it is given a `resolver`."""
        options.setdefault("dns_server", self.cluster.dns_server)
        return self.runtime.new_client(self.cluster.auth_key, policy=policy, **options)

    def resolver(self, answer=None, **options):
        resolver = Resolver(self.cluster.endpoints if answer is None else answer, **options)
        if self.runtime.module == "ratelimitly.blocking":
            resolver.sleep = time.sleep  # its lookups run in whatever `threading` starts
        self._resolvers.append(resolver)
        return resolver

    def mute(self, muted=True):
        for replica in self.replicas:
            replica.mute(muted)

    def delay(self, delay_ms):
        for replica in self.replicas:
            replica.delay(delay_ms)

    def stall(self, seconds):
        self.may_stall = True
        native_sleep(seconds)

    def in_native_thread(self, function, *, after):
        unpatched("_thread", "start_new_thread")(lambda: (native_sleep(after), function()), ())

    def spawn(self, coroutine):
        task = Task()
        self.runtime.start(task.run(coroutine))
        return task

    async def until(self, condition, seconds=5):
        waited = Stopwatch()
        while not condition():
            assert waited.seconds < seconds, "it never happened"
            await self.sleep(0.005)

    async def outcomes(self, tasks):
        """What each task returned or raised."""
        await self.until(lambda: all(task.done for task in tasks), 10)
        return [task.error or task.value for task in tasks]

    async def results(self, tasks):
        for outcome in await self.outcomes(tasks):
            if isinstance(outcome, Exception):
                raise outcome
        return [task.value for task in tasks]

    def reply_to(self, sent, resources, *, auth_info=None, replica=None):
        """A reply, by default the oldest's, with (resource, tokens used, deficit) entries."""
        envelope = envelope_for(auth_info or parse_auth_key(self.cluster.auth_key))
        return envelope.seal(
            (replica or self.replicas[0]).server_id,
            sent.request_id,
            0,
            os.urandom(envelope.nonce_size),
            encode_reply([], resources),
            True,
        )

    def inject(self, sent, *datagrams):
        """Send to the client's socket that `sent` came from."""
        sock = _socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            for data in datagrams:
                sock.sendto(data, ("127.0.0.1", sent.source_port))
        finally:
            sock.close()
