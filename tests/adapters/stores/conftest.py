import pytest

from ratelimitly._stores.redis import routing
from ratelimitly.blocking import Client
from ratelimitly.local import memory
from tests.adapters.virtual import sync_client
from tests.support.redis_server import PROGRAMS, RedisServer, find_program, wait_until

CLOCK_LINE = b"local now = time[1] * 1000000 + time[2]\n"


def replace_clock(monkeypatch, expression):
    """Have new clients send a script that differs only in where its time comes from."""
    assert CLOCK_LINE in routing.SCRIPT
    script = routing.SCRIPT.replace(CLOCK_LINE, f"local now = {expression}\n".encode())
    monkeypatch.setattr(routing, "SCRIPT", script)


@pytest.fixture(scope="session")
def server_of(request):
    servers = {}

    def get(name):
        if name not in servers:
            servers[name] = RedisServer(program=find_program(name)).start()
            request.addfinalizer(servers[name].__exit__)
        servers[name].admin.flushall()
        return servers[name]

    return get


@pytest.fixture(params=PROGRAMS)
def program(request):
    return find_program(request.param)


class ServiceRig:
    """A client of one store, a way to pass that store's time, and how late its waits may be."""

    can_refund = False
    slack = 0.1

    def __init__(self, request):
        self.client = sync_client()
        self.advance = self.client.sleep


class MemoryRig:
    can_refund = True
    slack = 5  # its clock also runs by itself

    def __init__(self, request):
        memory.reset()
        self.client = Client("memory://")
        self.advance = memory.advance


class RedisRig:
    can_refund = True
    slack = 5

    def __init__(self, request):
        self.server = request.getfixturevalue("server_of")(request.param)
        skipped = "time[1] * 1000000 + time[2] + (redis.call('GET', 'skipped') or 0)"
        replace_clock(request.getfixturevalue("monkeypatch"), skipped)
        self.client = Client(self.server.url)

    def advance(self, seconds):
        wait_until(lambda: not self.client.statistics().in_flight)
        self.server.admin.incrby("skipped", int(seconds * 1_000_000) + 1)


RIGS = {"service": ServiceRig, "memory": MemoryRig} | dict.fromkeys(PROGRAMS, RedisRig)


def serve(request):
    rig = RIGS[request.param](request)
    with rig.client:
        yield rig


rig = pytest.fixture(serve, name="rig", params=RIGS)
refunding = pytest.fixture(
    serve, name="refunding", params=[name for name in RIGS if RIGS[name].can_refund]
)
