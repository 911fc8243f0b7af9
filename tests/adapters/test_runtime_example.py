"""The example that makes a whole client for Twisted. It is in the conformance suite too."""

import asyncio
import re

import pytest

from ratelimitly.embedding import BaseAsyncClient, BaseSyncClient
from ratelimitly.local import LocalCluster, new_auth_key
from tests.adapters.test_embedding import EXAMPLES, FIVE_OF_EIGHT
from tests.support.programs import run_alone, run_python

EXAMPLE = EXAMPLES / "runtime_twisted.py"


def test_it_runs():
    with LocalCluster() as cluster:
        assert run_python(EXAMPLE, cluster=cluster).splitlines() == FIVE_OF_EIGHT


def test_it_is_short_and_uses_only_public_names():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 80
    assert not re.search(r"\._[a-z]", source)


def count_a_decision():
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from ratelimitly.metrics import instrument
    from tests.adapters.conformance.runtimes import Twisted
    from tests.adapters.conformance.world import ORDERS, PATIENT

    async def main():
        async with harness.new_client(policy=PATIENT) as client:
            instrument(client, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
            await client.acquire(ORDERS)
            print(reader.get_metrics_data().to_json())

    reader, harness = InMemoryMetricReader(), Twisted()
    harness.run(main())


def test_its_client_has_metrics():
    with LocalCluster(1) as cluster:
        assert '"outcome": "granted"' in run_alone(count_a_decision, cluster=cluster)


def test_a_wrong_runtime_is_named():
    class Async(BaseAsyncClient):
        new_runtime = object

    class Sync(BaseSyncClient):
        new_runtime = object

    with pytest.raises(TypeError, match="must return an AsyncRuntime, not object"):
        asyncio.run(Async(new_auth_key()).check())
    with pytest.raises(TypeError, match="must return a SyncRuntime, not object"):
        Sync(new_auth_key()).check()
    with pytest.raises(TypeError, match="new_runtime"):
        BaseAsyncClient(new_auth_key())
