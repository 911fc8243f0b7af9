"""Help for users' tests. Every pytest run loads this, so the imports wait until needed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from ratelimitly_core import default_request_policy

from ._environment import KEY_VARIABLE, MEMORY

if TYPE_CHECKING:
    from .blocking import Client
    from .local import LocalCluster

# A busy CI machine often stalls for longer than the default horizon of 60 ms.
_PATIENT_UNIT_MS = 500
_SETTING = "ratelimitly_memory"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        _SETTING,
        f"Point RateLimitly clients at {MEMORY}, and reset that before each test",
        type="bool",
        default=False,
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, which may import the application."""
    _use_memory_if_asked(early_config)


def _use_memory_if_asked(config: pytest.Config) -> None:
    if config.getini(_SETTING) and not config.pluginmanager.has_plugin(_SETTING):
        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.setenv(KEY_VARIABLE, MEMORY)
        config.pluginmanager.register(_InMemory(), _SETTING)


class _InMemory:
    def __init__(self) -> None:
        from ._stores.memory import PROCESS

        self._process = PROCESS
        # The header says it. In the log it would turn up in whichever test came first.
        PROCESS.announced_in = os.getpid()

    def pytest_report_header(self) -> str:
        return f"ratelimitly: {KEY_VARIABLE}={MEMORY}, reset before each test"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Before the test's fixtures, which may spend tokens for it."""
        self._process.return_tokens(self._process.empty, None)


def pytest_configure(config: pytest.Config) -> None:
    _use_memory_if_asked(config)  # for a plugin that a conftest.py has loaded
    config.addinivalue_line(
        "markers", "ratelimitly(**options): LocalCluster arguments for ratelimitly_cluster"
    )


@pytest.fixture
def ratelimitly_cluster(request: pytest.FixtureRequest) -> Iterator[LocalCluster]:
    """A fresh, running `LocalCluster` that records charges.

    The environment points clients made from now on at it. Give it arguments with a marker, as in
    `@pytest.mark.ratelimitly(replicas=1)`.
    """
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
