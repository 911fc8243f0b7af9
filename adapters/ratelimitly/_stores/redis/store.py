"""Redis as a store: who waits for an exchange, for how long, and what is owed after an outage."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar

from ratelimitly_core import (
    ClientClosed,
    Decision,
    Limit,
    NoDecision,
    ServiceLatencyReport,
    Statistics,
    TimedOut,
)
from ratelimitly_core.arguments import Amount, Query
from ratelimitly_core.redis.known_waits import KnownWaits
from ratelimitly_core.redis.operations import Operations, Plan
from ratelimitly_core.settling import Spent
from ratelimitly_core.steps import Steps

from ..._lock import STATE_LOCK
from ..._runners import run, run_async
from ..._runtimes.threads import Latch, ThreadRuntime
from ..._unpatched import unpatched
from ..base import FORGIVEN, Store
from ..settings import Settings
from .location import Location
from .routing import Router
from .server import Exchange
from .threads import Threads

_Result = TypeVar("_Result")

_DEFAULT_PREFIX = "ratelimitly:"
_WARM_UP_SECONDS = 5.0
_DRAIN_POLL_SECONDS = 0.002
_MOST_BUCKETS_OWED = 16_384
_BUCKETS_IN_A_PAYMENT = 32


class RedisStore(Store):
    grants: KnownWaits

    def __init__(self, settings: Settings, runtime: Any, previous: Self | None) -> None:
        self.grants = KnownWaits(runtime.now_ms, lambda: not self.queue.room.is_empty)
        super().__init__(settings, runtime, previous)
        location: Location = settings.location
        self._seconds = location.seconds
        self._callers_may_block = type(runtime) is ThreadRuntime
        self._threads = Threads(runtime)
        self._router = Router(location, self._threads)
        prefixes = settings.key_prefix, location.key_prefix, _DEFAULT_PREFIX
        prefix = next(each for each in prefixes if each is not None).encode()
        self._operations = Operations(prefix, self._router.run_script, self._router.slot_of)
        self._exchanges: set[Exchange] = set()
        self._counts: Counter[str] = previous._counts if previous else Counter()
        # What was spent while the server was out of reach. It changes under the lock.
        self._owed: dict[bytes, Amount] = previous._owed if previous else {}

    @classmethod
    def prepare(cls, settings: Settings) -> None:
        settings.dns_srv = settings.location.name

    def take(self, query: Query) -> Decision:
        return run(self._decide(query, True))

    async def take_async(self, query: Query) -> Decision:
        if (pending := self.runtime.before_call()) is not None:
            await pending
        return await run_async(self._decide(query, True))

    def peek(self, query: Query) -> Steps[Decision]:
        return self._decide(query, False)

    def _decide(self, query: Query, spends: bool) -> Steps[Decision]:
        limits, guards, _, timeout_ms = query
        seconds = self._seconds if timeout_ms is None else min(self._seconds, timeout_ms / 1000)
        plan, outcome = self._operations.decide(limits, guards, spends, self.grants), "cancelled"
        try:
            decision = yield from self._call(plan, seconds, may_withdraw=True)
            outcome = "granted" if decision else "denied"
        except NoDecision as error:
            outcome = "timeouts" if isinstance(error, TimedOut) else "failed"
            raise
        finally:
            self._count(outcome)
        return decision

    def spend(self, amounts: list[Amount]) -> Steps[Spent]:
        outcomes = yield from self._call(self._operations.spend(amounts, self._keep), self._seconds)
        for limit, spent in outcomes:
            if spent == "unpaid":
                self.warn("debts", FORGIVEN.format(limit.name))
                return spent
        return "carried" if any(spent == "carried" for _, spent in outcomes) else "charged"

    def owe(self, amounts: list[Amount]) -> None:
        self._post(self._operations.spend(amounts, self._keep))

    def refund(self, grant: Decision, amounts: list[Amount]) -> Steps[bool]:
        if not self._operations.is_receipt(grant._receipt, amounts):
            return False
        yield from self._call(self._operations.refund(grant._receipt, amounts), self._seconds)
        self.tokens_returned([limit for limit, _ in amounts])
        return True

    def reset(self, limits: Sequence[Limit]) -> Steps[bool]:
        for limit in limits:
            STATE_LOCK.soon(self._owed.pop, limit.bucket_id, None)
        yield from self._call(self._operations.reset(limits), self._seconds)
        self.tokens_returned(limits)
        return True

    def report(self, samples: list[ServiceLatencyReport]) -> Steps[None]:
        return self._call(self._report(samples), self._seconds)

    def post_report(self, samples: list[ServiceLatencyReport]) -> None:
        self._post(self._report(samples))

    def _report(self, samples: list[ServiceLatencyReport]) -> Plan[None]:
        try:
            yield from self._operations.report(samples)
        except NoDecision:
            self._count("reports_failed")
            raise
        self._count("reports_sent")

    def warm_up(self) -> Steps[None]:
        return self._call(self._operations.warm_up(), max(self._seconds, _WARM_UP_SECONDS))

    def statistics(self) -> Statistics:
        counts: dict[str, Any] = self._counts.copy()
        ends = ("granted", "denied", "timeouts", "failed", "cancelled")
        return Statistics(
            requests=sum(counts[each] for each in ends),
            in_flight=len(self._exchanges),
            endpoints=len(self._router.servers),
            **counts,
        )

    # Exchanges

    def _call(
        self, plan: Plan[_Result], seconds: float, *, may_withdraw: bool = False
    ) -> Steps[_Result]:
        """What may not be withdrawn is left to a thread, where no interrupt can cut it short."""
        if self.queue.closed:
            yield self.runtime.checkpoint
            raise ClientClosed
        deadline, exchange = monotonic() + seconds, Exchange(plan)
        try:
            self._exchanges.add(exchange)
            if may_withdraw and self._callers_may_block:
                exchange.run_here(deadline)
            if exchange.server is not None or not self._callers_may_block:
                yield from self._wait_for(exchange, deadline)
        finally:
            exchange.is_withdrawn = may_withdraw
            if may_withdraw or exchange.server is None:
                self._exchanges.discard(exchange)

        if (server := exchange.server) is not None:
            may_have_charged = exchange.was_sent or not may_withdraw
            if self.queue.closed:
                raise ClientClosed(may_have_charged=may_have_charged)
            cause = f"{server.name} did not answer within {seconds:.3g} s"
            error: NoDecision | None = TimedOut(
                f"{cause}: check its load and the network", may_have_charged=may_have_charged
            )
        else:
            error = exchange.error
        if error is not None:
            self.warn(type(error), f"no decision: {error}")
            raise error
        if self._owed:
            self._pay()
        result: _Result = exchange.result
        return result

    def _wait_for(self, exchange: Exchange, deadline: float) -> Steps[None]:
        if self.is_nested():  # the loop can't run, so this blocks its whole thread
            latch = Latch(unpatched("_thread", "allocate_lock"))
            wake, wait = latch.set, latch.wait
        else:
            signal = self.runtime.new_signal()
            wake = partial(self._threads.wake_after_batch, signal)
            wait = partial(self.runtime.wait, signal)
        exchange.on_end = partial(self._end, exchange, wake)
        exchange.hand_over()
        if exchange.server is None:
            self._threads.after_batch()
        if not self._threads.caller_is_one():
            yield partial(wait, max(0, deadline - monotonic()))

    def _post(self, plan: Plan[Any]) -> None:
        exchange = Exchange(plan)
        exchange.on_end = partial(self._exchanges.discard, exchange)
        self._exchanges.add(exchange)
        exchange.hand_over()

    def _end(self, exchange: Exchange, wake: Any) -> None:
        self._exchanges.discard(exchange)
        wake()

    def _count(self, name: str) -> None:
        STATE_LOCK.soon(self._add_one, name)

    def _add_one(self, name: str) -> None:
        self._counts[name] += 1

    # Debts of an outage, which the next call that is answered pays

    def _keep(self, amounts: list[Amount]) -> None:
        def add() -> None:
            for limit, tokens in amounts:
                _, earlier = self._owed.get(limit.bucket_id, (limit, 0))
                if earlier or len(self._owed) < _MOST_BUCKETS_OWED:
                    self._owed[limit.bucket_id] = limit, earlier + tokens

        STATE_LOCK.soon(add)

    def _pay(self) -> None:
        def take_all() -> list[Amount]:
            amounts = list(self._owed.values())
            self._owed.clear()
            return amounts

        def pay() -> None:
            amounts = STATE_LOCK.run(take_all)
            for first in range(0, len(amounts), _BUCKETS_IN_A_PAYMENT):
                self.owe(amounts[first : first + _BUCKETS_IN_A_PAYMENT])

        STATE_LOCK.now_or_after(pay)

    # The life cycle

    def drain(self) -> Steps[None]:
        self.queue.close()
        self._pay()
        deadline = monotonic() + self._seconds
        yield self.runtime.checkpoint
        while self._exchanges and monotonic() < deadline and not self.is_nested():
            yield partial(self.runtime.wait, self.runtime.new_signal(), _DRAIN_POLL_SECONDS)

    def _close(self, later: bool) -> None:
        self.queue.close()
        self._stop_threads()
        for exchange in self._exchanges.copy():
            exchange.on_end()
        self._threads.set_signals()
        if owed := list(self._owed.values()):
            names = ", ".join(sorted({repr(limit.name) for limit, _ in owed})[:5])
            self.warn("closed", f"spend() has forgiven tokens that never reached Redis: {names}")
        self.runtime.close()

    def let_go(self) -> None:
        super().let_go()
        self._stop_threads()

    def let_go_after_fork(self) -> None:
        super().let_go_after_fork()
        for server in self._router.servers:
            server.drop_connections()  # redis-py leaves them open for the parent

    def _stop_threads(self) -> None:
        for server in self._router.servers:
            server.close()
