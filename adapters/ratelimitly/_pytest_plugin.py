"""Fixtures for users' tests. Every pytest run loads this, so the imports wait until needed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from ratelimitly_core import default_request_policy

if TYPE_CHECKING:
    from .blocking import Client
    from .local import LocalCluster

# A busy CI machine often stalls for longer than the default horizon of 60 ms.
_PATIENT_UNIT_MS = 500


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ratelimitly(**options): LocalCluster arguments for ratelimitly_cluster"
    )


@pytest.fixture
def ratelimitly_cluster(request: pytest.FixtureRequest) -> Iterator[LocalCluster]:
    """A fresh, running LocalCluster. The environment points every new client at it."""
    from .local import LocalCluster

    marker = request.node.get_closest_marker("ratelimitly") or pytest.mark.ratelimitly.mark
    cluster = LocalCluster(*marker.args, **{"record_charges": True, **marker.kwargs})
    with cluster, pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.environ.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture
def ratelimitly_client(ratelimitly_cluster: LocalCluster) -> Iterator[Client]:
    """A blocking client of ratelimitly_cluster, with a policy patient enough for CI."""
    from .blocking import Client

    with Client(ratelimitly_cluster.auth_key, dns_server=ratelimitly_cluster.dns_server) as client:
        longest_unit_ms = client.auth_info.dedup_ttl_ms_max // 3
        client.policy = default_request_policy(min(_PATIENT_UNIT_MS, longest_unit_ms))
        client.warm_up()
        yield client
