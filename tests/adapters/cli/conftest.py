import pytest
from click.testing import CliRunner

from ratelimitly.cli import main
from ratelimitly.local import LocalCluster


@pytest.fixture
def run():
    def invoke(*arguments, **options):
        return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, **options)

    return invoke


@pytest.fixture
def start_cluster(monkeypatch, request):
    """Starts a cluster and points the environment at it."""

    def start(*arguments, **options):
        cluster = LocalCluster(*arguments, **options).start()
        request.addfinalizer(cluster.close)
        for name, value in cluster.environ.items():
            monkeypatch.setenv(name, value)
        return cluster

    return start
