import pytest

from ratelimitly.local import LocalCluster
from tests.adapters.conformance.world import PATIENT


@pytest.fixture
def cluster():
    with LocalCluster(record_charges=True, dns_ttl_s=300) as cluster:
        yield cluster


@pytest.fixture
def muted(cluster):
    for replica in cluster.replicas:
        replica.mute()


@pytest.fixture
def settings(cluster):
    """A client's arguments for the cluster, with two seconds for each reply."""
    return {"auth_key": cluster.auth_key, "dns_server": cluster.dns_server, "policy": PATIENT}
