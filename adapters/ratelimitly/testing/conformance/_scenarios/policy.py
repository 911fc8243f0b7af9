"""Decisions, the request policy's rounds, the queue, and a loop that stalls."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import SkipTest

from .... import (
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_OK,
    FixedSchedule,
    Limit,
    RequestPolicy,
    ResourceRequest,
    Shed,
    TimedOut,
    default_request_policy,
)
from .. import _expect as expect
from .._instruments import Stopwatch, Tap, native_sleep
from .._world import ORDERS, PROMPT, World

# A short first round, and then plenty of time for a reply.
REPLAY_SOON = RequestPolicy(100, 1, FixedSchedule(1), final_receive_units=18)


async def grants_then_denies_with_either_key_on_either_family(world: World) -> None:
    limit = Limit("orders", "3/minute")
    for auth_type, host in [("aes", "127.0.0.1"), ("cookie", "::1")]:
        try:
            world.new_cluster(auth_type=auth_type, host=host)
        except OSError as error:
            raise SkipTest(f"this machine can't listen on {host}") from error
        async with world.client() as client:
            decisions = [await client.check(limit, label="api") for _ in range(5)]
            statistics = client.statistics()
        expect.equal([bool(each) for each in decisions], [True, True, True, False, False])
        expect.equal(decisions[-1].denied_by, (limit,))
        expect.equal((statistics.granted, statistics.denied, statistics.lookups), (3, 2, 1))
        expect.equal(world.replicas[0].statistics().labels, {"api": 5})


async def status_methods_return_codes(world: World) -> None:
    resource = ResourceRequest(bytes(16), 60_000, 1)
    async with world.client() as client:
        first, second = [await client.check_rate_limit([resource]) for _ in range(2)]
        for (status, result), success in [(first, True), (second, False)]:
            expect.equal(
                (status, None if result is None else result.success), (RCLIENT_OK, success)
            )
        too_dear = replace(resource, tokens_requested=65_536)
        bad_arguments: list[Any] = [[too_dear], [resource] * 50, ["x"], 5]
        for bad in bad_arguments:
            expect.equal(await client.check_rate_limit(bad), (RCLIENT_ERR_PROTOCOL, None))


async def an_empty_request_is_granted_without_lookup_or_socket(world: World) -> None:
    tap, resolver = Tap(), world.resolver()
    async with world.client(socket_factory=tap, resolver=resolver) as client:
        decision = await client.check()
    expect.equal((decision.granted, decision.server_id), (True, 0))
    expect.equal((tap.sockets, resolver.calls), ([], 0))


async def the_oldest_server_decides_though_it_is_slowest(world: World) -> None:
    world.replicas[0].delay(50)
    async with world.client() as client:
        expect.equal((await client.check(ORDERS)).server_id, world.replicas[0].server_id)


async def the_decision_is_delivered_only_to_servers_that_have_not_replied(world: World) -> None:
    oldest, _, youngest = world.replicas
    oldest.delay(50)
    youngest.mute()
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        watch = Stopwatch()
        await client.check(ORDERS)
        expect.below(watch.seconds, PROMPT)
    expect.equal([each.address for each in tap.sent[3:]], [youngest.endpoint.address])


async def without_the_oldest_the_next_decides_when_the_round_ends(world: World) -> None:
    world.replicas[0].stop()
    async with world.client(RequestPolicy(200, 1, FixedSchedule(1), 8)) as client:
        await client.warm_up()
        watch = Stopwatch()
        decision = await client.check(ORDERS)
        expect.between(watch.seconds, 0.2, 0.2 + PROMPT)
    expect.equal(decision.server_id, world.replicas[1].server_id)
    expect.equal([len(replica.charges) for replica in world.replicas], [0, 1, 1])


async def a_lost_request_is_replayed_with_the_same_id(world: World) -> None:
    tap: Tap = Tap(lambda sent: "lose" if len(tap.sent) <= 3 else None)
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        expect.granted(await client.check(ORDERS))
    expect.equal(len({each.request_id for each in tap.sent}), 1)
    expect.equal(tap.sent[2].data, tap.sent[0].data)
    expect.that(tap.sent[3].data != tap.sent[2].data, "the replay to be sealed anew")


async def silence_ends_at_the_horizon_and_charges_once(world: World) -> None:
    world.mute()
    tap = Tap()
    async with world.client(
        RequestPolicy(50, 1, FixedSchedule(1), 8), socket_factory=tap
    ) as client:
        await client.warm_up()
        watch = Stopwatch()
        with expect.raises(TimedOut) as caught:
            await client.check(ORDERS)
        expect.between(watch.seconds, 0.5, 0.5 + PROMPT)
    expect.same(caught.error.may_have_charged, True)
    expect.equal(len(tap.sent), 6)
    expect.equal([len(replica.charges) for replica in world.replicas], [1, 1, 1])


async def a_short_timeout_ends_on_time_behind_a_long_wait(world: World) -> None:
    world.mute()
    async with world.client() as client:
        patient = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        watch = Stopwatch()
        with expect.raises(TimedOut):
            await client.check(ORDERS, timeout=0.05)
        expect.between(watch.seconds, 0.05, PROMPT)
        expect.that(not patient.done, "the patient call to be waiting still")
        client.close()


async def a_policy_assigned_later_is_checked_and_used(world: World) -> None:
    world.mute()
    async with world.client() as client:
        client.policy = default_request_policy(unit_ms=1000)
        expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_PROTOCOL, None))
        client.policy = default_request_policy(unit_ms=10)
        watch = Stopwatch()
        with expect.raises(TimedOut):
            await client.check(ORDERS)
        expect.below(watch.seconds, PROMPT)


async def callers_are_in_flight_together_and_each_gets_its_own_reply(world: World) -> None:
    world.delay(100)
    limits = [ORDERS.per(cost).cost(cost) for cost in range(1, 81)]
    async with world.client() as client:
        watch = Stopwatch()
        decisions = await world.results([world.spawn(client.check(each)) for each in limits])
        expect.below(watch.seconds, 3)  # one at a time would take 8 s
    expect.equal([each.limits[0].used for each in decisions], list(range(1, 81)))


async def a_full_queue_sheds_without_sending(world: World) -> None:
    world.mute()
    tap = Tap()
    async with world.client(max_in_flight=1, max_queued=1, socket_factory=tap) as client:
        await client.warm_up()
        for _ in range(2):
            world.spawn(client.check(ORDERS))
        await world.until(
            lambda: client.statistics().queued and tap.sent, "one call sent and one queued"
        )
        with expect.raises(Shed) as caught:
            await client.check(ORDERS)
        client.close()
    expect.same(caught.error.may_have_charged, False)
    expect.equal(len(tap.sent), 3)


async def an_outage_costs_queued_callers_one_horizon_and_one_log_line(world: World) -> None:
    world.mute()
    async with world.client(default_request_policy(unit_ms=60), max_in_flight=1) as client:
        await client.warm_up()
        watch = Stopwatch()
        outcomes = await world.outcomes([world.spawn(client.check(ORDERS)) for _ in range(30)])
        expect.below(watch.seconds, 2)  # one at a time would take 5.4 s
    expect.equal({type(each) for each in outcomes}, {TimedOut})
    await world.until(lambda: world.log, "a line in the log")
    expect.equal(len(world.log), 1)


async def an_exception_from_one_callers_arguments_disturbs_no_other(world: World) -> None:
    def broken() -> Iterator[Any]:
        yield from ()
        raise LookupError

    world.delay(200)
    async with world.client() as client:
        bystander = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().requests, "the other caller to have asked")
        with expect.raises(LookupError):
            await client.check_rate_limit(broken())
        with expect.raises(LookupError):
            await client.report_latency(broken())
        with expect.raises(TypeError, mentioning="limits"):
            await client.check([ORDERS])  # type: ignore[arg-type]
        expect.all_granted(await world.results([bystander]))


async def a_stall_past_the_horizon_returns_the_waiting_reply_and_sends_nothing_late(
    world: World,
) -> None:
    world.replicas[0].mute()  # so that a round's end, a replay and a delivery all fall due
    tap = Tap()
    async with world.client(default_request_policy(unit_ms=100), socket_factory=tap) as client:
        tap.on_send = lambda sent: native_sleep(0.4) if len(tap.sent) == 3 else None
        decision = await client.check(ORDERS)
        await world.sleep(0.02)
    expect.equal(decision.server_id, world.replicas[1].server_id)
    expect.equal(len(tap.sent), 3)


async def a_stall_between_two_copies_holds_back_the_late_ones(world: World) -> None:
    tap = Tap(lambda sent: native_sleep(0.25))
    async with world.client(default_request_policy(unit_ms=70), socket_factory=tap) as client:
        world.replicas[0].mute()
        with expect.raises(TimedOut):
            await client.check(ORDERS)
    expect.equal(len(tap.sent), 1)
