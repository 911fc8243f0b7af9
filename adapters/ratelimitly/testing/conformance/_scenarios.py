"""One scenario for each rule that a runtime can break. Each public coroutine function is one."""

import itertools
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from inspect import isawaitable
from math import inf
from typing import Any
from unittest import SkipTest

from ... import (
    AsyncClient,
    ClientClosed,
    Decision,
    Denied,
    Limit,
    TimedOut,
    default_request_policy,
)
from ..._runtimes.base import do_nothing
from ..._runtimes.callbacks import AwaitedCallbackRuntime
from ..._runtimes.threads import ThreadRuntime
from ..._unpatched import unpatched
from . import _expect as expect
from ._instruments import Stopwatch, in_native_thread
from ._world import HOURLY, ORDERS, PROMPT, World


@contextmanager
def _promptly(what: str, after: float = 0) -> Iterator[None]:
    """The block takes at least `after` seconds, and not much more."""
    watch = Stopwatch()
    yield
    seconds = watch.seconds
    when = f"soon after {after:g} s" if after else "promptly"
    expect.that(after <= seconds < after + PROMPT, f"{what} {when}, but it took {seconds:.3f} s")


def _runtime_of(client: AsyncClient) -> Any:
    """For the rules that a client relies on too rarely for a scenario to get it there."""
    runtime = client._store().runtime
    if isinstance(runtime, ThreadRuntime):
        raise SkipTest("plain threads share no loop")
    return runtime


def _primitives_of(client: AsyncClient) -> Any:
    """The user's own object. The wrapper of a `CallbackRuntime` hides early and stale timers."""
    runtime = _runtime_of(client)
    return runtime._loop if isinstance(runtime, AwaitedCallbackRuntime) else runtime


async def _wait(runtime: Any, signal: object, seconds: float | None = None) -> None:
    if isawaitable(waiting := runtime.wait(signal, seconds)):
        await waiting


# Each primitive alone. These come first, as the rest fail obscurely if one of them does.


async def a_timer_fires_at_its_time(world: World) -> None:
    fired: list[float] = []
    async with world.client() as client:
        runtime, watch = _primitives_of(client), Stopwatch()
        runtime.set_timer(runtime.now_ms() + 100, lambda: fired.append(watch.seconds))
        try:
            await world.until(lambda: fired, "set_timer() for now_ms() + 100 to fire")
        finally:
            runtime.set_timer(inf, do_nothing)
        expect.that(
            0.05 < fired[0] < 0.1 + PROMPT,  # a coarse timer may be a little early
            f"set_timer() for now_ms() + 100 to fire after 0.1 s, but it took {fired[0]:.3f} s",
        )


async def close_works_from_another_thread(world: World) -> None:
    world.mute()
    async with world.client() as client:
        await world.finish(client.warm_up())
        # Awaited directly, as the polling of `finish` would wake the loop.
        with _promptly("call_soon() to wake the loop", after=0.1), expect.raises(ClientClosed):
            in_native_thread(client.close, after=0.1)
            await client.check(ORDERS)


async def call_soon_runs_its_callback_later_and_on_the_loop(world: World) -> None:
    this_thread = unpatched("_thread", "get_ident")
    threads: list[int] = []

    def call_soon() -> None:
        runtime.call_soon(lambda: threads.append(this_thread()))

    async with world.client() as client:
        runtime = _runtime_of(client)
        call_soon()
        expect.that(not threads, "call_soon() to leave its callback to the loop")
        in_native_thread(call_soon, after=0)
        await world.until(lambda: len(threads) == 2, "call_soon() to run both callbacks")
        expect.that(threads == [this_thread()] * 2, "callbacks to run on the loop's thread")


async def a_timer_replaces_the_one_before(world: World) -> None:
    fired: list[str] = []
    async with world.client() as client:
        runtime = _primitives_of(client)
        runtime.set_timer(runtime.now_ms() + 10, lambda: fired.append("old"))
        runtime.set_timer(runtime.now_ms() + 30, lambda: fired.append("new"))
        await world.until(lambda: "new" in fired, "the second of two timers to fire")
        runtime.set_timer(inf, do_nothing)
        expect.that("old" not in fired, "set_timer() to cancel the timer before it")


async def a_timer_that_is_due_already_fires(world: World) -> None:
    fired: list[bool] = []
    async with world.client() as client:
        runtime = _runtime_of(client)
        runtime.set_timer(runtime.now_ms() - 50, lambda: fired.append(True))
        expect.that(not fired, "set_timer() to leave its callback to the loop")
        await world.until(lambda: fired, "a timer for a past time to fire")


async def infinity_clears_the_timer(world: World) -> None:
    fired: list[bool] = []
    async with world.client() as client:
        runtime = _primitives_of(client)
        for at_ms in (runtime.now_ms() + 10, inf):
            runtime.set_timer(at_ms, lambda: fired.append(True))
        await world.sleep(0.05)
        expect.that(not fired, "a timer that was cleared not to fire")


async def unwatch_ends_the_callbacks(world: World) -> None:
    heard: list[bool] = []

    def on_readable() -> None:
        heard.append(True)
        with suppress(OSError):
            sock.recv(1)

    async with world.client() as client:
        runtime = _runtime_of(client)
        with closing(runtime.make_socket(socket.AF_INET, socket.SOCK_DGRAM)) as sock:
            sock.setblocking(False)
            sock.bind(("127.0.0.1", 0))
            runtime.watch(sock, on_readable)
            try:
                sock.sendto(b"!", sock.getsockname())
                await world.until(lambda: heard, "watch() to announce a datagram")
            finally:
                runtime.unwatch(sock)
            await world.sleep(0.02)  # for a callback that was on its way
            heard.clear()
            sock.sendto(b"!", sock.getsockname())
            await world.sleep(0.05)
            expect.that(not heard, "unwatch() to take the socket out of the loop")


# watch and unwatch


async def every_reply_wakes_its_caller(world: World) -> None:
    async with world.client() as client:
        await client.warm_up()
        for costs in (range(1, 2), range(2, 20)):
            with _promptly("watch() to announce each reply"):
                calls = [world.spawn(client.check(ORDERS.per(cost).cost(cost))) for cost in costs]
                decisions = await world.results(calls)
            expect.equal([each.limits[0].used for each in decisions], list(costs))


async def two_sockets_are_watched_at_once(world: World) -> None:
    world.advise_new_port()
    world.delay(200)
    async with world.client() as client:
        await client.warm_up()
        with _promptly("watch() to announce replies to the old port and the new", after=0.2):
            slow = world.spawn(client.check(ORDERS))
            await world.until(
                lambda: all(replica.charges for replica in world.replicas), "a request to arrive"
            )
            world.delay(0)
            expect.all_granted([await client.check(ORDERS) for _ in range(2)])
            expect.all_granted(await world.results([slow]))
        expect.at_least(client.statistics().port_changes, 1)


async def a_descriptor_can_be_watched_again(world: World) -> None:
    for _ in range(2):
        async with world.client() as client:
            with _promptly("a reply on a descriptor that unwatch() has given up"):
                expect.granted(await world.finish(client.check(ORDERS)))


async def unwatch_accepts_a_socket_that_is_not_watched(world: World) -> None:
    async with world.client() as client:
        runtime = _runtime_of(client)
        with closing(runtime.make_socket(socket.AF_INET, socket.SOCK_DGRAM)) as sock:
            runtime.unwatch(sock)
        expect.granted(await client.check(ORDERS))


async def pitfall_over_1023_descriptors(world: World) -> None:
    if sys.platform == "win32":
        raise SkipTest("Windows doesn't number its sockets with its files")
    import resource

    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        raise SkipTest(f"this process may open only {hard} files")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        async with world.client() as client:
            expect.granted(await world.finish(client.check(ORDERS)))


# set_timer and now_ms


async def _time_out(world: World, client: AsyncClient) -> None:
    """Under a policy whose rounds take 50 ms, so that each timer sets the next."""
    with _promptly("set_timer() to end a silent request", after=0.15), expect.raises(TimedOut):
        await world.finish(client.check(ORDERS))


async def a_silent_request_ends_on_time(world: World) -> None:
    world.mute()
    async with world.client(default_request_policy(unit_ms=50)) as client:
        await client.warm_up()
        await _time_out(world, client)


async def a_short_timeout_ends_on_time_behind_a_long_wait(world: World) -> None:
    world.mute()
    async with world.client() as client:
        patient = world.spawn(client.check(ORDERS))
        await world.until(lambda: client.statistics().in_flight, "a request in flight")
        with _promptly("an earlier timer to fire", after=0.05), expect.raises(TimedOut):
            await world.finish(client.check(ORDERS, timeout=0.05))
        expect.that(not patient.done, "the patient call to be waiting still")
        client.close()


async def pitfall_the_wall_clock_steps(world: World) -> None:
    """It replaces `time.time`, so it misses a loop that took that function at import, or uses C."""
    from unittest import mock  # it loads `ssl`, which gevent must patch first

    world.mute()
    steps = itertools.cycle([3600, 3600, -7200])
    true_time = time.time()

    def stepping() -> float:
        return true_time + next(steps)

    async with world.client(default_request_policy(unit_ms=50)) as client:
        await client.warm_up()
        with mock.patch.multiple(time, time=stepping, time_ns=lambda: int(stepping() * 1e9)):
            await _time_out(world, client)


# run_in_worker


async def first_callers_share_one_lookup_that_blocks_nothing_else(world: World) -> None:
    resolver = world.resolver(hung=True)
    async with world.client(resolver=resolver) as client:
        callers = [world.spawn(client.check(ORDERS)) for _ in range(5)]
        await world.until(
            lambda: resolver.returned or (resolver.calls and client.statistics().queued == 5),
            "five calls queued behind a lookup",
        )
        expect.that(not resolver.returned, "the loop to run on during a lookup")
        resolver.hung = False
        expect.all_granted(await world.results(callers))
    expect.equal(resolver.calls, 1)


# Signals, wait and close


async def a_signal_only_schedules_its_waiter(world: World) -> None:
    async with world.client() as client:
        runtime = _runtime_of(client)
        waiter = world.spawn(_wait(runtime, signal := runtime.new_signal()))
        await world.sleep(0.02)
        expect.that(not waiter.done, "wait() to last until its signal is set")
        signal.set()
        expect.that(not waiter.done, "set() to return before the waiter runs")
        await world.results([waiter])


async def a_signal_may_be_set_early_and_twice(world: World) -> None:
    async with world.client() as client:
        runtime = client._store().runtime
        signal = runtime.new_signal()
        signal.set()
        signal.set()
        await world.sleep(0.01)
        with _promptly("wait() to end for a signal that was set before"):
            await world.finish(_wait(runtime, signal))


async def acquire_waits_for_a_token_and_holds_up_no_other_call(world: World) -> None:
    limit = Limit("paced", "1/200ms")
    async with world.client() as client:
        await client.warm_up()
        with _promptly("a wait with a timeout to end", after=0.2):
            callers = [world.spawn(client.acquire(limit)) for _ in range(2)]
            expect.granted(await client.check(ORDERS))
            expect.all_granted(await world.results(callers))


async def acquire_is_woken_by_a_clean_exit(world: World) -> None:
    async with world.client() as client:
        await client.check(HOURLY)
        waiters = [world.spawn(client.acquire(HOURLY)) for _ in range(3)]
        await world.until(lambda: client.statistics().denied, "the first waiter to be denied")
        await world.sleep(0.02)
    with _promptly("a signal to end a wait that has a timeout"):
        outcomes = await world.outcomes(waiters)
    expect.equal([type(each) for each in outcomes], [ClientClosed] * 3)


async def acquire_makes_way_when_it_is_cancelled(world: World) -> None:
    async def queue_behind(client: AsyncClient) -> Decision:
        await world.until(lambda: client.statistics().denied, "the first waiter to be denied")
        return await client.acquire(limit)

    limit = Limit("pair", "2/hour")
    async with world.client() as client:
        expect.granted(await client.check(limit))
        behind = world.spawn(queue_behind(client))
        try:
            await world.cancel(0.3, client.acquire(limit.cost(2), timeout=world.patience))
        except Denied:
            expect.that(False, "a cancellation to come out of wait()")
        expect.all_granted(await world.results([behind]))
    expect.equal(len(world.replicas[0].charges), 2)


async def calls_that_end_at_once_let_others_run(world: World) -> None:
    async with world.client() as client:
        _runtime_of(client)  # plain threads need no turns
        other, watch = world.spawn(_pause(world)), Stopwatch()
        while not other.done:
            expect.that(watch.seconds < world.patience, "a wait of no time to let others run")
            await client.acquire(timeout=0)


async def _pause(world: World) -> None:
    await world.sleep(0.01)


async def an_exception_leaves_the_block_bare_and_aborts_the_calls(world: World) -> None:
    world.mute()
    with expect.raises(KeyError):
        async with world.client() as client:
            await client.warm_up()
            callers = [world.spawn(client.check(ORDERS)) for _ in range(3)]
            await world.until(lambda: client.statistics().requests == 3, "every caller to ask")
            raise KeyError
    with _promptly("the waiters of a closed runtime to wake"):
        outcomes = await world.outcomes(callers)
    expect.equal([type(each) for each in outcomes], [ClientClosed] * 3)
