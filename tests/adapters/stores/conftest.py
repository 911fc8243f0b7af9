import pytest

from ratelimitly.blocking import Client
from ratelimitly.local import memory
from tests.adapters.virtual import sync_client


class ServiceRig:
    """A client of one store, a way to pass that store's time, and how late its waits may be."""

    can_refund = False
    slack = 0.1

    def __init__(self, request):
        self.client = sync_client()
        self.advance = self.client.sleep


class MemoryRig:
    can_refund = True
    slack = 2  # its clock also runs by itself

    def __init__(self, request):
        memory.reset()
        self.client = Client("memory://")
        self.advance = memory.advance


RIGS = {"service": ServiceRig, "memory": MemoryRig}


def serve(request):
    rig = RIGS[request.param](request)
    with rig.client:
        yield rig


rig = pytest.fixture(serve, name="rig", params=RIGS)
refunding = pytest.fixture(
    serve, name="refunding", params=[name for name in RIGS if RIGS[name].can_refund]
)
