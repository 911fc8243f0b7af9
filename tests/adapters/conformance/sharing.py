"""Scenarios for what callers share: the queue, lookups, ports, batches and debts.

A loop has one driver for these and threads have a pool, so they run once on each.
"""

from ratelimitly import (
    RCLIENT_ERR_PROTOCOL,
    FixedSchedule,
    Limit,
    NoServers,
    RequestPolicy,
    Shed,
    TimedOut,
    default_request_policy,
)
from ratelimitly.testing.conformance import _expect as expect

from .world import DATABASE, DENIAL, HOURLY, ORDERS, PROMPT, Stopwatch, Tap


async def an_empty_request_is_granted_without_lookup_or_socket(world):
    tap, resolver = Tap(), world.resolver()
    async with world.client(socket_factory=tap, resolver=resolver) as client:
        decision = await client.check()
    expect.equal((decision.granted, decision.server_id), (True, 0))
    expect.equal((tap.sockets, resolver.calls), ([], 0))


async def a_policy_assigned_later_is_checked_and_used(world):
    world.mute()
    async with world.client() as client:
        client.policy = default_request_policy(unit_ms=1000)
        expect.equal(await client.check_rate_limit([ORDERS]), (RCLIENT_ERR_PROTOCOL, None))
        client.policy = default_request_policy(unit_ms=10)
        watch = Stopwatch()
        with expect.raises(TimedOut):
            await client.check(ORDERS)
        expect.below(watch.seconds, PROMPT)


async def a_full_queue_sheds_without_sending(world):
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
    expect.equal(caught.error.may_have_charged, False)
    expect.equal(len(tap.sent), 3)


async def an_outage_costs_queued_callers_one_horizon_and_one_log_line(world):
    world.mute()
    async with world.client(default_request_policy(unit_ms=60), max_in_flight=1) as client:
        await client.warm_up()
        watch = Stopwatch()
        outcomes = await world.outcomes([world.spawn(client.check(ORDERS)) for _ in range(30)])
        expect.below(watch.seconds, 2)  # one at a time would take 5.4 s
    expect.equal({type(each) for each in outcomes}, {TimedOut})
    await world.until(lambda: world.log, "a line in the log")
    expect.equal(len(world.log), 1)


async def an_exception_from_one_callers_arguments_disturbs_no_other(world):
    def broken():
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
            await client.check([ORDERS])
        expect.all_granted(await world.results([bystander]))


async def warm_up_looks_up_once_and_sends_nothing(world):
    tap = Tap()
    async with world.client(resolver=None, socket_factory=tap) as client:
        expect.equal(client.statistics().lookups, 0)
        await client.warm_up()
        await client.warm_up()
        expect.equal((client.statistics().endpoints, tap.sent), (3, []))
        expect.granted(await client.check(ORDERS))
        expect.equal(client.statistics().lookups, 1)


async def a_hung_lookup_is_waited_for_only_so_long(world):
    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver, dns_wait_ms=100) as client:
        watch = Stopwatch()
        with expect.raises(NoServers) as caught:
            await client.check(ORDERS)
        expect.between(watch.seconds, 0.1, PROMPT)
        expect.equal(caught.error.may_have_charged, False)
        resolver.hung = False
        await world.until(lambda: client.statistics().endpoints, "the lookup's result to be taken")
        expect.granted(await client.check(ORDERS))


async def pitfall_dns_is_down_and_the_cache_is_stale(world):
    resolver = world.resolver()
    async with world.client(resolver=resolver, dns_refresh_interval_ms=1) as client:
        await client.warm_up()
        resolver.answer, resolver.hung = OSError("DNS is down"), True
        await world.sleep(0.01)
        expect.all_granted([await client.check(ORDERS) for _ in range(5)])
        await world.until(lambda: resolver.calls == 2, "a second lookup")
        expect.equal(resolver.returned, 1)
        resolver.hung = False
        await world.until(
            lambda: client.statistics().lookup_failures, "a failed lookup to be counted"
        )
        expect.all_granted([await client.check(ORDERS) for _ in range(30)])
        expect.below(resolver.calls, 8)


async def steering_under_load_loses_no_reply_and_keeps_its_pace(world):
    async def keep_checking(client):
        checks = 0
        while client.statistics().port_changes < 2:
            expect.granted(await client.check(ORDERS))
            expect.below(watch.seconds, 8)
            checks += 1
        return checks

    world.advise_new_port()
    world.delay(20)
    tap = Tap()
    async with world.client(socket_factory=tap) as client:
        watch = Stopwatch()
        checks = sum(await world.results([world.spawn(keep_checking(client)) for _ in range(6)]))
        expect.granted(await client.check(ORDERS))
        expect.at_least(watch.seconds, 1)
        expect.below(tap.open_count, 3)
    # The policy has no replay, so one lost reply would have been a timeout.
    expect.equal([len(replica.charges) for replica in world.replicas], [checks + 1] * 3)
    ports = list(dict.fromkeys(each.source_port for each in tap.sent))
    expect.at_least(len(ports), 3)
    expect.at_least(min(ports[1:]), 49152)
    expect.equal(tap.open_count, 0)


async def cancelling_frees_the_slot_for_a_queued_caller(world):
    async def queue_behind(client):
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        return await client.check(ORDERS)

    tap = Tap(lambda sent: "lose" if len(tap.sent) <= 3 else None)
    async with world.client(max_in_flight=1, socket_factory=tap) as client:
        await client.warm_up()
        queued = world.spawn(queue_behind(client))
        watch = Stopwatch()
        await world.cancel(0.2, client.check(ORDERS))
        expect.all_granted(await world.results([queued]))
        expect.below(watch.seconds, 0.2 + PROMPT)
        expect.equal((client.statistics().cancelled, client.statistics().in_flight), (1, 0))


async def a_call_cancelled_in_the_queue_is_never_sent(world):
    world.delay(500)
    async with world.client(max_in_flight=1) as client:
        ahead = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        await world.cancel(0.05, client.check(ORDERS))
        expect.equal(client.statistics().queued, 0)
        expect.all_granted(await world.results([ahead]))
    expect.equal(len(world.replicas[0].charges), 1)


async def cancelling_the_caller_that_began_a_lookup_leaves_it_to_the_others(world):
    async def follow(client):
        await world.until(lambda: resolver.calls, "a lookup to begin")
        return await client.check(ORDERS)

    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver) as client:
        follower = world.spawn(follow(client))
        await world.cancel(0.15, client.warm_up())
        resolver.hung = False
        expect.all_granted(await world.results([follower]))
    expect.equal(resolver.calls, 1)


async def pitfall_a_cancelled_call_sends_no_more(world):
    tap = Tap(lambda sent: "lose")
    async with world.client(RequestPolicy(50, 30, FixedSchedule(1)), socket_factory=tap) as client:
        await client.warm_up()
        await world.cancel(0.2, client.check(ORDERS))
        abandoned = list(tap.sent)
        world.inject(abandoned[0], world.reply_to(abandoned[0], DENIAL))
        tap.on_send = lambda sent: None
        world.delay(120)  # long enough for two more of its replays
        expect.granted(await client.check(ORDERS))
    expect.equal(
        [each for each in tap.sent if each.request_id == abandoned[0].request_id], abandoned
    )


def _samples(world):
    return [replica.statistics().samples for replica in world.replicas]


async def _until_each_replica_has(world, count):
    await world.until(lambda: _samples(world) == [count] * 3, f"{count} samples at each replica")


async def batched_reports_leave_together_while_the_client_is_idle(world):
    tap = Tap()
    async with world.client(report_delay_ms=250, socket_factory=tap) as client:
        await client.warm_up()
        expect.equal([await client.report(DATABASE, 80) for _ in range(3)], [True] * 3)
        await _until_each_replica_has(world, 3)
        expect.equal(len(tap.sent), 3)


async def batched_reports_leave_whatever_else_the_client_is_doing(world):
    resolver = world.resolver(hung=True)
    async with world.client(report_delay_ms=30, resolver=resolver) as client:
        await client.report(DATABASE, 1)
        await world.sleep(0.05)  # the batch falls due before any server is known
        resolver.hung = False
        await _until_each_replica_has(world, 1)
        await client.report(DATABASE, 1)
        await client.check(ORDERS)
        await _until_each_replica_has(world, 2)
        world.mute()
        waiting = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        await client.report(DATABASE, 1)
        await _until_each_replica_has(world, 3)
        expect.that(not waiting.done, "the unanswered call to be waiting still")
        client.close()


async def a_full_batch_leaves_at_once_and_the_rest_on_exit(world):
    async with world.client(report_delay_ms=60_000) as client:
        for _ in range(40):
            await client.report(DATABASE, 1)
        await world.until(
            lambda: 0 < min(_samples(world)) < 40, "a full batch to arrive, but not the rest"
        )
    await _until_each_replica_has(world, 40)


async def a_clean_exit_waits_for_the_lookup_that_a_batch_needs(world):
    async with world.client(report_delay_ms=60_000) as client:
        await client.report(DATABASE, 1)
    await _until_each_replica_has(world, 1)


def _charged(world):
    return [charge.resources[0].tokens_requested for charge in world.replicas[0].charges]


async def a_debt_is_paid_without_another_call(world):
    limit = Limit("tokens", "1000/300ms", unit=100)
    async with world.client() as client:
        expect.equal(await client.spend(limit.cost(1450)), False)
        await world.until(lambda: sum(_charged(world)) == 15, "the debt to be paid")
        expect.equal(_charged(world), [10, 5])


async def a_debt_does_not_hold_up_a_clean_exit(world):
    async with world.client() as client:
        expect.equal(await client.spend(HOURLY.cost(2)), False)
        await world.until(lambda: client.statistics().denied, "the debt to be denied")
        watch = Stopwatch()
    expect.below(watch.seconds, PROMPT)
    expect.equal(await client.spend(HOURLY), False)
    expect.equal(_charged(world), [1])
