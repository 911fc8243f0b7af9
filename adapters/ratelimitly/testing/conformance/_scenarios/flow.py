"""The wrappers of `ratelimitly.flow` around the runtime's client."""

from ratelimitly_core.flow import (
    AIMDScalingStrategy,
    CircuitBreakerRateLimitingStrategy,
    CongestionControlRateLimitingStrategy,
)

from .... import ClientClosed, HeldBack, TimedOut
from .. import _expect as expect
from .._instruments import Tap
from .._world import ORDERS, World


def _one_at_a_time() -> CongestionControlRateLimitingStrategy:
    return CongestionControlRateLimitingStrategy(1, 1, AIMDScalingStrategy(rate_threshold=1))


async def flow_control_holds_calls_back_in_an_outage_and_recovers(world: World) -> None:
    breaker = CircuitBreakerRateLimitingStrategy(1, timeout_ms=600, half_open_max_requests=1)
    world.mute()
    tap = Tap()
    async with world.flow_controlled(world.client(socket_factory=tap), breaker) as client:
        await client.warm_up()
        with expect.raises(TimedOut):
            await client.check(ORDERS, timeout=0.05)
        sends = len(tap.sent)
        with expect.raises(HeldBack) as caught:
            await client.check(ORDERS)
        expect.equal((caught.error.may_have_charged, len(tap.sent)), (False, sends))
        world.mute(False)
        await world.sleep(0.65)
        expect.all_granted([await client.check(ORDERS), await client.acquire(ORDERS)])


async def flow_control_frees_the_slot_of_a_cancelled_call(world: World) -> None:
    tap = Tap(lambda sent: "lose")
    async with world.flow_controlled(world.client(socket_factory=tap), _one_at_a_time()) as client:
        await client.warm_up()
        await world.cancel(0.1, client.check(ORDERS))
        tap.on_send = lambda sent: None
        expect.granted(await client.check(ORDERS))


async def flow_control_shares_the_life_of_its_client(world: World) -> None:
    world.delay(400)
    inner = world.client()
    async with world.flow_controlled(inner, _one_at_a_time()) as client:
        caller = world.spawn(client.check(ORDERS))
        await world.until(lambda: inner.statistics().in_flight, "a request in flight")
        with expect.raises(HeldBack):
            await client.check(ORDERS)
    expect.all_granted(await world.results([caller]))
    with expect.raises(ClientClosed):
        await inner.check(ORDERS)
