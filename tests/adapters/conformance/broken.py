"""For each installed scenario, one of the docs' runtimes with the mistake that it is to catch."""

import selectors
import time
from contextlib import suppress
from functools import cache
from math import ceil, inf
from types import SimpleNamespace

from ratelimitly.embedding import BaseAsyncClient

from .runtimes import Selectors, Twisted, example

Loop = example("runtime_selectors.py")["Loop"]
_twisted = example("runtime_twisted.py")
TwistedRuntime, defer, reactor = (_twisted[name] for name in ("TwistedRuntime", "defer", "reactor"))
_shared_reactor = cache(Twisted)

_BROKEN = {}


def fails(scenario):
    return lambda runtime_class: _BROKEN.setdefault(scenario, runtime_class)


def harness_that_fails(scenario):
    runtime_class = _BROKEN[scenario]
    if issubclass(runtime_class, Loop):
        loop = runtime_class()
        loop.harness = Selectors(loop)
        return loop.harness

    class Client(BaseAsyncClient):
        new_runtime = runtime_class

    harness = _shared_reactor()
    harness.new_client = Client
    return harness


@fails("a_timer_fires_at_its_time")
class TakesTheTimeForUnixTime(Loop):
    def set_timer(self, at_ms, on_due):
        super().set_timer(self.now_ms() + at_ms - time.time() * 1000, on_due)


@fails("a_timer_replaces_the_one_before")
class NeverCancelsATimer(Loop):
    def set_timer(self, at_ms, on_due):
        if at_ms < inf:
            self.harness.call_later((at_ms - self.now_ms()) / 1000, on_due)


@fails("unwatch_ends_the_callbacks")
class NeverUnwatchesOnPoll(Loop):
    """As with a bare `select.poll`, a descriptor may be registered twice."""

    def __init__(self):
        super().__init__()
        self.selector = selectors.PollSelector()
        self.watch(self.wake_reader, lambda: self.wake_reader.recv(4096))

    def watch(self, sock, on_readable):
        with suppress(KeyError):
            self.selector.unregister(sock.fileno())
        super().watch(sock, on_readable)

    def unwatch(self, sock):
        pass


@fails("every_reply_wakes_its_caller")
class WatchesOnce(TwistedRuntime):
    def watch(self, sock, on_readable):
        super().watch(sock, lambda: self.unwatch(sock) or on_readable())


@fails("two_sockets_are_watched_at_once")
class WatchesOneSocket(TwistedRuntime):
    def watch(self, sock, on_readable):
        for other in list(self.readers):
            self.unwatch(other)
        super().watch(sock, on_readable)


@fails("a_descriptor_can_be_watched_again")
class NeverUnwatches(Loop):
    def unwatch(self, sock):
        pass


@fails("unwatch_accepts_a_socket_that_is_not_watched")
class UnwatchesStrictly(TwistedRuntime):
    def unwatch(self, sock):
        reactor.removeReader(self.readers.pop(sock))


@fails("pitfall_over_1023_descriptors")
class UsesSelect(Loop):
    def __init__(self):
        super().__init__()
        self.selector = selectors.SelectSelector()
        self.watch(self.wake_reader, lambda: self.wake_reader.recv(4096))


@fails("a_silent_request_ends_on_time")
class ClearsTheTimerAfterItsCallback(Loop):
    def set_timer(self, at_ms, on_due):
        super().set_timer(at_ms, lambda: on_due() or self.set_timer(inf, on_due))


@fails("a_short_timeout_ends_on_time_behind_a_long_wait")
class KeepsItsFirstTimer(Loop):
    def set_timer(self, at_ms, on_due):
        if not self.now_ms() < self.due_ms < inf:
            super().set_timer(at_ms, on_due)


@fails("a_timer_that_is_due_already_fires")
class IgnoresPastTimes(Loop):
    def set_timer(self, at_ms, on_due):
        super().set_timer(at_ms if at_ms > self.now_ms() else inf, on_due)


@fails("infinity_clears_the_timer")
class RoundsInfinity(Loop):
    def set_timer(self, at_ms, on_due):
        super().set_timer(ceil(at_ms), on_due)


@fails("pitfall_the_wall_clock_steps")
class FollowsTheWallClock(Loop):
    def now_ms(self):
        time.sleep(0.002)  # its loop spins, which need not take a core
        return time.time() * 1000


@fails("call_soon_runs_its_callback_later_and_on_the_loop")
class CallsAtOnce(Loop):
    def call_soon(self, callback):
        callback() if self.is_current() else super().call_soon(callback)


@fails("close_works_from_another_thread")
class SleepsThroughOtherThreads(Loop):
    def call_soon(self, callback):
        super().call_soon(callback) if self.is_current() else self.soon.append(callback)


@fails("first_callers_share_one_lookup_that_blocks_nothing_else")
class LooksUpOnTheLoop(TwistedRuntime):
    def run_in_worker(self, work):
        work()


@fails("a_signal_only_schedules_its_waiter")
class RunsItsWaiter(TwistedRuntime):
    def new_signal(self):
        done = defer.Deferred()
        return SimpleNamespace(done=done, set=lambda: done.called or done.callback(None))


@fails("a_signal_may_be_set_early_and_twice")
class ForgetsAnEarlySignal(TwistedRuntime):
    async def wait(self, signal, seconds):
        await super().wait(self.new_signal() if signal.done.called else signal, seconds)


@fails("acquire_waits_for_a_token_and_holds_up_no_other_call")
class WaitsWithoutTimeout(TwistedRuntime):
    async def wait(self, signal, seconds):
        await super().wait(signal, None if seconds else seconds)


@fails("acquire_is_woken_by_a_clean_exit")
class SleepsThroughItsSignal(TwistedRuntime):
    async def wait(self, signal, seconds):
        await super().wait(signal if seconds is None else self.new_signal(), seconds)


@fails("acquire_makes_way_when_it_is_cancelled")
class SwallowsCancellation(TwistedRuntime):
    async def wait(self, signal, seconds):
        with suppress(defer.CancelledError):
            await super().wait(signal, seconds)


@fails("calls_that_end_at_once_let_others_run")
class NeverYields(TwistedRuntime):
    async def wait(self, signal, seconds):
        if seconds == 0:
            time.sleep(0.01)  # its caller spins, which need not take a core
        else:
            await super().wait(signal, seconds)


@fails("an_exception_leaves_the_block_bare_and_aborts_the_calls")
class DropsWakeUpsWhenItCloses(TwistedRuntime):
    def __init__(self):
        super().__init__()
        self.pending = []

    def new_signal(self):
        signal = super().new_signal()
        return SimpleNamespace(done=signal.done, set=lambda: self.pending.append(signal.set()))

    def close(self):
        for call in self.pending:
            if call.active():
                call.cancel()
