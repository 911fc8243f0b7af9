import gc
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.programs import start_fork_servers
from tests.support.redis_server import RedisServer
from tests.support.site import loopback_guard

_common = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", derandomize=True, max_examples=60, **_common)
settings.register_profile("long", derandomize=False, max_examples=5000, **_common)
settings.load_profile("quick")

# Or each worker would rewrite the assertions of every test file anew.
sys.dont_write_bytecode = False


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    start_fork_servers()  # here, so that the workers share them
    config.option.loadscopereorder = False  # the order is made below


def pytest_sessionstart():
    gc.disable()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Workers take turns at each file, so that only the first compiles it and what it imports."""
    if sys.platform == "win32" or not isinstance(collector, pytest.Module):
        return (yield)
    import fcntl

    with collector.path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        return (yield)


def pytest_collection_modifyitems(config, items):
    """Large files first, as xdist would have it, but the core's last.

    The slowest files have few tests and mostly wait. The core's keep the cores busy meanwhile.
    """
    if hasattr(config, "workerinput"):
        sizes, core = Counter(item.path for item in items), Path(__file__).with_name("core")
        ranks = {path: (path.is_relative_to(core), -size, path) for path, size in sizes.items()}
        items.sort(key=lambda item: ranks[item.path])


def pytest_collection_finish():
    """Every framework is loaded by now, and walking those at each collection is slow."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def loopback_report(tmp_path_factory):
    report = tmp_path_factory.mktemp("guard") / "left-loopback"
    report.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(loopback_guard.__file__).parent), prepend=os.pathsep)
        patch.delenv("RATELIMITLY_AUTH_KEY", raising=False)
        patch.delenv("RCLIENT_DNS_SERVER", raising=False)
        patch.delenv("RATELIMITLY_DNS_SRV", raising=False)
        patch.delenv("RATELIMITLY_UNIT_MS", raising=False)
        # Or each of the hundreds of processes that tests start would compile our sources anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        os.environ[loopback_guard.REPORT_FILE_VARIABLE] = str(report)
        loopback_guard.install()
        yield report


@pytest.fixture(autouse=True)
def loopback_only(loopback_report):
    """Fails a test that, itself or in a child process, reached for anything but loopback."""
    yield
    attempts = loopback_report.read_text()
    if attempts:
        loopback_report.write_text("")
        pytest.fail(f"the test left loopback:\n{attempts}")


@pytest.fixture(scope="session")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    """An empty server's URL. A test that harms its server starts a `RedisServer` of its own."""
    shared_redis.admin.flushall()
    return shared_redis.url
