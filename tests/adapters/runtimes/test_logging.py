"""The log under a long outage. The conformance suite checks that it holds no secret."""

from contextlib import suppress

import trio.testing

from ratelimitly import Limit, TimedOut
from ratelimitly.blocking import Client
from ratelimitly.trio import Client as TrioClient
from tests.adapters.conformance.world import ORDERS, Tap


def test_a_healthy_client_logs_nothing(settings, caplog):
    caplog.set_level("DEBUG", "ratelimitly")
    with Client(**settings) as client:
        assert client.check(ORDERS)
        assert not client.check(ORDERS.cost(60_000).per("x"), *[Limit("small", "9/s").cost(5)] * 2)
    assert caplog.records == []


def test_an_outage_gets_a_line_every_30_seconds_that_counts_the_rest(settings, caplog):
    async def main():
        async with TrioClient(**settings, socket_factory=Tap(lambda sent: "lose")) as client:
            await client.warm_up()
            clock.autojump_threshold = 0
            for _ in range(35):  # of two seconds each
                with suppress(TimedOut):
                    await client.check(ORDERS)

    clock = trio.testing.MockClock()
    trio.run(main, clock=clock)
    assert [(each.name, each.levelname) for each in caplog.records] == [
        ("ratelimitly", "WARNING")
    ] * 3
    assert "14 more like this" in caplog.messages[1]


def test_refused_arguments_are_explained_once(settings, caplog):
    with Client(**settings) as client:
        for _ in range(100):
            client.check_rate_limit([ORDERS] * 50)
        assert len(caplog.messages) == 1
    assert "RCLIENT_ERR_PROTOCOL" in caplog.text
