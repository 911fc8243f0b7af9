import subprocess
import sys

USERS_TESTS = """
import os

import pytest

from ratelimitly import Limit, default_request_policy
from ratelimitly.blocking import Client

ONCE = Limit("once", "1/hour")


@pytest.mark.parametrize("repeat", range(2))
def test_each_test_has_fresh_buckets(ratelimitly_client, ratelimitly_cluster, repeat):
    assert ratelimitly_client.check(ONCE)
    assert not ratelimitly_client.check(ONCE)
    assert len(ratelimitly_cluster.replicas[0].charges) == 1


@pytest.mark.ratelimitly(replicas=1, auth_type="cookie")
def test_the_marker_and_the_environment(ratelimitly_cluster):
    with Client(policy=default_request_policy(300)) as client:
        assert client.auth_info.auth_type == "cookie"
        assert client.check(ONCE).server_id == ratelimitly_cluster.replicas[0].server_id
        assert client.statistics().endpoints == 1


def test_the_environment_is_restored():
    assert "RATELIMITLY_AUTH_KEY" not in os.environ
"""


def test_the_installed_plugin_serves_a_users_project(tmp_path):
    (tmp_path / "test_users.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:cacheprovider"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "4 passed" in run.stdout, run.stdout + run.stderr


def test_loading_the_plugin_loads_no_client():
    program = "import sys, ratelimitly._pytest_plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    heavy = {"cryptography", "dns", "hypothesis", "ratelimitly._io.driver", "ratelimitly.local"}
    assert "pytest" in loaded and not heavy & loaded
