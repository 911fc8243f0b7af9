"""Decisions, the request policy's rounds, the queue, and a loop that stalls."""

from dataclasses import replace

import pytest

from ratelimitly import (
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

from .world import ORDERS, PROMPT, Stopwatch, Tap

# A short first round, and then plenty of time for a reply.
REPLAY_SOON = RequestPolicy(100, 1, FixedSchedule(1), final_receive_units=18)


async def grants_then_denies_with_either_key_on_either_family(world):
    limit = Limit("orders", "3/minute")
    for options in ({"auth_type": "aes"}, {"auth_type": "cookie", "host": "::1"}):
        world.new_cluster(**options)
        async with world.client() as client:
            decisions = [await client.check(limit, label="api") for _ in range(5)]
            statistics = client.statistics()
        assert [bool(each) for each in decisions] == [True, True, True, False, False]
        assert decisions[-1].denied_by == (limit,)
        assert (statistics.granted, statistics.denied, statistics.lookups) == (3, 2, 1)
        assert world.replicas[0].statistics().labels == {"api": 5}


async def status_methods_return_codes(world):
    resource = ResourceRequest(bytes(16), 60_000, 1)
    async with world.client() as client:
        first, second = [await client.check_rate_limit([resource]) for _ in range(2)]
        assert (first[0], first[1].success) == (RCLIENT_OK, True)
        assert (second[0], second[1].success) == (RCLIENT_OK, False)
        for bad in ([replace(resource, tokens_requested=65_536)], [resource] * 50, ["x"], 5):
            assert await client.check_rate_limit(bad) == (RCLIENT_ERR_PROTOCOL, None)


async def an_empty_request_is_granted_without_lookup_or_socket(world):
    tap, resolver = Tap(), world.resolver()
    async with world.client(socket_factory=tap, resolver=resolver) as client:
        decision = await client.check()
    assert (decision.granted, decision.server_id) == (True, 0)
    assert (tap.sockets, resolver.calls) == ([], 0)


async def the_oldest_server_decides_though_it_is_slowest(world):
    world.replicas[0].delay(50)
    async with world.client() as client:
        assert (await client.check(ORDERS)).server_id == world.replicas[0].server_id


async def the_decision_is_delivered_only_to_servers_that_have_not_replied(world):
    oldest, _, youngest = world.replicas
    oldest.delay(50)
    youngest.mute()
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        watch = Stopwatch()
        await client.check(ORDERS)
        assert watch.seconds < PROMPT
    assert [each.address for each in tap.sent[3:]] == [youngest.endpoint.address]


async def without_the_oldest_the_next_decides_when_the_round_ends(world):
    world.replicas[0].stop()
    async with world.client(RequestPolicy(200, 1, FixedSchedule(1), 8)) as client:
        await client.warm_up()
        watch = Stopwatch()
        decision = await client.check(ORDERS)
        assert 0.2 <= watch.seconds < 0.2 + PROMPT
    assert decision.server_id == world.replicas[1].server_id
    assert [len(replica.charges) for replica in world.replicas] == [0, 1, 1]


async def a_lost_request_is_replayed_with_the_same_id(world):
    tap = Tap(lambda sent: "lose" if len(tap.sent) <= 3 else None)
    async with world.client(REPLAY_SOON, socket_factory=tap) as client:
        assert await client.check(ORDERS)
    assert len({each.request_id for each in tap.sent}) == 1
    assert tap.sent[0].data == tap.sent[2].data != tap.sent[3].data


async def silence_ends_at_the_horizon_and_charges_once(world):
    world.mute()
    tap = Tap()
    async with world.client(
        RequestPolicy(50, 1, FixedSchedule(1), 8), socket_factory=tap
    ) as client:
        await client.warm_up()
        watch = Stopwatch()
        with pytest.raises(TimedOut) as caught:
            await client.check(ORDERS)
        assert 0.5 <= watch.seconds < 0.5 + PROMPT
    assert caught.value.may_have_charged
    assert len(tap.sent) == 6
    assert [len(replica.charges) for replica in world.replicas] == [1, 1, 1]


async def a_short_timeout_ends_on_time_behind_a_long_wait(world):
    world.mute()
    async with world.client() as client:
        patient = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight)
        watch = Stopwatch()
        with pytest.raises(TimedOut):
            await client.check(ORDERS, timeout=0.05)
        assert 0.05 <= watch.seconds < PROMPT
        assert not patient.done
        client.close()


async def a_policy_assigned_later_is_checked_and_used(world):
    world.mute()
    async with world.client() as client:
        client.policy = default_request_policy(unit_ms=1000)
        assert await client.check_rate_limit([ORDERS]) == (RCLIENT_ERR_PROTOCOL, None)
        client.policy = default_request_policy(unit_ms=10)
        watch = Stopwatch()
        with pytest.raises(TimedOut):
            await client.check(ORDERS)
        assert watch.seconds < PROMPT


async def callers_are_in_flight_together_and_each_gets_its_own_reply(world):
    world.delay(100)
    limits = [ORDERS.per(cost).cost(cost) for cost in range(1, 81)]
    async with world.client() as client:
        watch = Stopwatch()
        decisions = await world.results([world.spawn(client.check(each)) for each in limits])
        assert watch.seconds < 3  # one at a time would take 8 s
    assert [each.limits[0].used for each in decisions] == list(range(1, 81))


async def a_full_queue_sheds_without_sending(world):
    world.mute()
    tap = Tap()
    async with world.client(max_in_flight=1, max_queued=1, socket_factory=tap) as client:
        await client.warm_up()
        for _ in range(2):
            world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().queued and tap.sent)
        with pytest.raises(Shed) as caught:
            await client.check(ORDERS)
        client.close()
    assert not caught.value.may_have_charged
    assert len(tap.sent) == 3


async def an_outage_costs_queued_callers_one_horizon_and_one_log_line(world):
    world.mute()
    async with world.client(default_request_policy(unit_ms=60), max_in_flight=1) as client:
        await client.warm_up()
        watch = Stopwatch()
        outcomes = await world.outcomes([world.spawn(client.check(ORDERS)) for _ in range(30)])
        assert watch.seconds < 2  # one at a time would take 5.4 s
    assert {type(each) for each in outcomes} == {TimedOut}
    await world.until(lambda: world.log)
    assert len(world.log) == 1


async def an_exception_from_one_callers_arguments_disturbs_no_other(world):
    def broken():
        yield from ()
        raise LookupError

    world.delay(200)
    async with world.client() as client:
        bystander = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().requests)
        with pytest.raises(LookupError):
            await client.check_rate_limit(broken())
        with pytest.raises(LookupError):
            await client.report_latency(broken())
        with pytest.raises(TypeError, match="limits"):
            await client.check([ORDERS])
        assert all(await world.results([bystander]))


async def a_stall_past_the_horizon_returns_the_waiting_reply_and_sends_nothing_late(world):
    world.replicas[0].mute()  # so that a round's end, a replay and a delivery all fall due
    tap = Tap()
    async with world.client(default_request_policy(unit_ms=100), socket_factory=tap) as client:
        tap.on_send = lambda sent: len(tap.sent) == 3 and world.stall(0.4)
        decision = await client.check(ORDERS)
        await world.sleep(0.02)
    assert decision.server_id == world.replicas[1].server_id
    assert len(tap.sent) == 3


async def a_stall_between_two_copies_holds_back_the_late_ones(world):
    tap = Tap(lambda sent: world.stall(0.25))
    async with world.client(default_request_policy(unit_ms=70), socket_factory=tap) as client:
        world.replicas[0].mute()
        with pytest.raises(TimedOut):
            await client.check(ORDERS)
    assert len(tap.sent) == 1
