"""`memory://`: one ledger for the whole process, under a lock. A forked child keeps a copy."""

from collections.abc import Callable, Sequence
from os import getpid
from time import monotonic
from typing import Any, Self
from weakref import WeakSet

from ratelimitly_core import (
    ClientClosed,
    Decision,
    Limit,
    NoDecision,
    ServiceLatencyReport,
    Shed,
    Statistics,
)
from ratelimitly_core.arguments import Amount, Query
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.settling import Spent
from ratelimitly_core.steps import Steps

from .._environment import MEMORY
from .._lock import STATE_LOCK, LockBusy
from .._runtimes.base import AsyncRuntime
from .base import Store
from .counts import Counts
from .settings import NO_KEY, Settings
from .virtual_clock import VirtualClock, current_virtual_clock

_SERVER_ID = 1
_NOTICE = "memory:// is in use: its limits hold for this process only, and end with it"
_FULL = (
    f"memory:// is full: it holds {NO_KEY.rate_buckets_max:,} live buckets and "
    f"{NO_KEY.latency_services_max:,} guards. Use fewer or shorter limits, or a shared store"
)


class ProcessLedger:
    """What every `memory://` client of this process shares. Use it under the lock."""

    def __init__(self) -> None:
        self.stores: WeakSet[MemoryStore] = WeakSet()
        self.announced_in = 0
        self.ahead_ms = 0.0
        self._virtual_clock: VirtualClock | None = None
        self._seconds: Callable[[], float] = monotonic
        self.empty()

    def empty(self) -> None:
        self.ledger = Ledger(
            NO_KEY.rate_buckets_max,
            NO_KEY.latency_services_max,
            max_samples=NO_KEY.latency_buffer_size_max,
            when_full="refuse",
        )

    def now_ms(self) -> float:
        if self._virtual_clock is None:
            return monotonic() * 1000 + self.ahead_ms
        # A test's loop sets the pace while it runs. Time goes on from where the other clock was.
        seconds = self._virtual_clock.seconds if self._virtual_clock.is_running() else monotonic
        if seconds != self._seconds:
            gap_ms = (self._seconds() - seconds()) * 1000
            self._seconds, self.ahead_ms = seconds, self.ahead_ms + gap_ms
        return seconds() * 1000 + self.ahead_ms

    def follow(self, clock: VirtualClock) -> None:
        self._virtual_clock = clock
        self.now_ms()

    def return_tokens(self, change: Callable[[], object], limits: Sequence[Limit] | None) -> None:
        """Take the lock and make a change, which any client's waiters may be glad of."""
        STATE_LOCK.run(change)
        for store in STATE_LOCK.run(lambda: list(self.stores)):
            store.tokens_returned(limits)

    # The `KnownGrants` of a waiting room, whose clock is its loop's and not the ledger's

    def used(self, limit: Limit, *, now_ms: float) -> int:
        return self.ledger.used(limit, now_ms=self.now_ms())

    def wait_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        own_ms = self.now_ms()
        return self.ledger.returned_by_ms(limit, tokens, now_ms=own_ms) - own_ms

    def returned_by_ms(self, limit: Limit, tokens: float, *, now_ms: float) -> float:
        return now_ms + self.wait_ms(limit, tokens, now_ms=now_ms)


PROCESS = ProcessLedger()


class MemoryStore(Store):
    grants = PROCESS

    def __init__(self, settings: Settings, runtime: Any, previous: Self | None) -> None:
        super().__init__(settings, runtime, previous)
        self._counts: Counts = previous._counts if previous else Counts()
        STATE_LOCK.soon(PROCESS.stores.add, self)
        if isinstance(runtime, AsyncRuntime) and (clock := current_virtual_clock()):
            STATE_LOCK.soon(PROCESS.follow, clock)
        if PROCESS.announced_in != getpid():
            PROCESS.announced_in = getpid()
            runtime.log(_NOTICE)

    @classmethod
    def prepare(cls, settings: Settings) -> None:
        settings.dns_srv = MEMORY

    def take(self, query: Query) -> Decision:
        self.runtime.checkpoint()
        return self._decide(query)

    async def take_async(self, query: Query) -> Decision:
        if (pending := self.runtime.before_call()) is not None:
            await pending
        try:
            return self._decide(query)
        finally:
            await self.runtime.yield_to_others()

    def peek(self, query: Query) -> Steps[Decision]:
        yield self.runtime.checkpoint
        return self._decide(query, spends=False)

    def spend(self, amounts: list[Amount]) -> Steps[Spent]:
        spent: Spent = "unpaid"
        try:
            if not self.queue.closed:
                spent = self._spend(amounts)
        except LockBusy:
            self.owe(amounts)
        yield self.runtime.checkpoint  # last, so that a cancellation costs no count
        return spent

    def owe(self, amounts: list[Amount]) -> None:
        STATE_LOCK.now_or_after(lambda: self._spend(amounts))

    def refund(self, grant: Decision, amounts: list[Amount]) -> Steps[bool]:
        def refund_each() -> None:
            for amount in amounts:
                PROCESS.ledger.refund(grant, amount, now_ms=PROCESS.now_ms())

        self._require_open()
        is_ours = type(grant._receipt) is tuple
        if is_ours:
            PROCESS.return_tokens(refund_each, [limit for limit, _ in amounts])
        yield self.runtime.checkpoint
        return is_ours

    def reset(self, limits: Sequence[Limit]) -> Steps[bool]:
        def reset_each() -> None:
            for limit in limits:
                PROCESS.ledger.reset(limit)

        yield from self.warm_up()
        PROCESS.return_tokens(reset_each, limits)
        return True

    def report(self, samples: list[ServiceLatencyReport]) -> Steps[None]:
        yield from self.warm_up()
        if samples and STATE_LOCK.run(self._enter_samples, samples) < len(samples):
            raise self._warn_of(Shed(_FULL))

    def post_report(self, samples: list[ServiceLatencyReport]) -> None:
        STATE_LOCK.soon(self._enter_samples, samples)

    def warm_up(self) -> Steps[None]:
        yield self.runtime.checkpoint
        self._require_open()

    def statistics(self) -> Statistics:
        return self._counts.statistics()

    def drain(self) -> Steps[None]:
        self.queue.close()
        yield self.runtime.checkpoint

    def _close(self, later: bool) -> None:
        self.queue.close()
        self.runtime.close()

    def _require_open(self) -> None:
        if self.queue.closed:
            raise ClientClosed

    def _decide(self, query: Query, *, spends: bool = True) -> Decision:
        if self.queue.closed:
            self._counts.add["failed"]()
            raise ClientClosed
        try:
            return STATE_LOCK.run(self._take, query[0], query[1], spends)
        except Shed as error:
            self._counts.add["shed"]()
            self._warn_of(error)
            raise

    def _spend(self, amounts: list[Amount]) -> Spent:
        return self._sum_up(STATE_LOCK.run(self._spend_each, amounts))

    def _warn_of(self, error: NoDecision) -> NoDecision:
        if not isinstance(error, LockBusy):  # a log handler may need the lock's holder to go on
            self.warn("full", f"no decision: {error}")
        return error

    # Under the lock

    def _take(self, limits: Sequence[Limit], guards: Sequence[Any], spends: bool) -> Decision:
        ledger, now_ms = PROCESS.ledger, PROCESS.now_ms()
        ledger.expire(now_ms=now_ms)
        if guards and not ledger.has_room_for((), guards, now_ms=now_ms):
            raise Shed(_FULL)
        server_id = _SERVER_ID if limits or guards else 0
        decision = ledger.take(limits, guards, now_ms=now_ms, server_id=server_id, spends=spends)
        if decision._result.success:
            self._counts.add["granted"]()
        elif ledger.has_room_for(limits, (), now_ms=now_ms):
            self._counts.add["denied"]()
        else:
            raise Shed(_FULL)
        return decision

    def _spend_each(self, amounts: list[Amount]) -> list[tuple[Limit, Spent]]:
        return [(each[0], PROCESS.ledger.spend(each, now_ms=PROCESS.now_ms())) for each in amounts]

    def _enter_samples(self, samples: list[ServiceLatencyReport]) -> int:
        kept = PROCESS.ledger.report(samples, now_ms=PROCESS.now_ms())
        self._counts.add["reports_sent" if kept == len(samples) else "reports_failed"]()
        return kept
