import pytest

from ratelimitly.local import LocalCluster

from .helpers import Asgi, Wsgi


@pytest.fixture
def cluster():
    with LocalCluster(1, record_charges=True) as cluster:
        yield cluster


@pytest.fixture(params=[Asgi, Wsgi])
def web(request, cluster):
    protocol = request.param(cluster)
    yield protocol
    for client in protocol.clients:
        client.close()
