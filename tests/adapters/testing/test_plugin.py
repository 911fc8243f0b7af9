import os
import shutil
import subprocess
import sys

from tests.support.programs import ROOT

USERS_TESTS = """
import os

import pytest

from ratelimitly import Limit, default_request_policy
from ratelimitly.blocking import Client

ONCE = Limit("once", "1/hour")


def test_without_the_setting_nothing_changes(pytestconfig):
    assert os.environ["RATELIMITLY_AUTH_KEY"] == "mine"
    assert not pytestconfig.pluginmanager.has_plugin("ratelimitly_memory")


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
    assert os.environ["RATELIMITLY_AUTH_KEY"] == "mine"
"""


NO_CLIENT_IS_LOADED = """
import sys

heavy = {
    "cryptography",
    "dns",
    "hypothesis",
    "ratelimitly._stores.memory",
    "ratelimitly._stores.service.driver",
    "ratelimitly.local",
}
assert "ratelimitly._pytest_plugin" in sys.modules and not heavy & set(sys.modules)
"""


def test_the_installed_plugin_loads_no_client_and_serves_a_users_project(tmp_path):
    (tmp_path / "conftest.py").write_text(NO_CLIENT_IS_LOADED)
    (tmp_path / "test_users.py").write_text(USERS_TESTS)
    printed = run_pytest(tmp_path, "--strict-markers", RATELIMITLY_AUTH_KEY="mine")
    assert "5 passed" in printed, printed


def run_pytest(folder, *arguments, **variables):
    """Ours is loaded by its entry point's name. The other plugins are slow to load."""
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-pratelimitly",
        "-pno:cacheprovider",
        *arguments,
    ]
    run = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    return run.stdout + run.stderr


EVERY_ORDER = """
from itertools import permutations

import app  # as a conftest.py often does


def pytest_collection_modifyitems(items):
    items[:] = [
        type(item).from_parent(item.parent, name=item.name)
        for order in permutations(items)
        for item in order
    ]
"""


def test_the_example_project_passes_in_every_order(tmp_path):
    project = shutil.copytree(ROOT / "docs" / "examples" / "fastapi_project", tmp_path / "project")
    (project / "conftest.py").write_text(EVERY_ORDER)
    printed = run_pytest(project, RATELIMITLY_AUTH_KEY="a key from the developer's shell")
    assert "18 passed" in printed and "reset before each test" in printed, printed
