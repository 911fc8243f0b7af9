"""The service as a store. Its replies carry no reset time, and it can give no token back."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Self

from ratelimitly_core import Complete, Decision, Engine, Limit, ServiceLatencyReport, Statistics
from ratelimitly_core.arguments import Amount, Query
from ratelimitly_core.ledger import OwnGrants
from ratelimitly_core.settling import Spent
from ratelimitly_core.steps import Steps
from ratelimitly_core.waiting.debts import pay_what_fits

from ..._lock import STATE_LOCK, LockBusy
from ..._runtimes.base import AsyncRuntime
from ..._runtimes.threads import ThreadRuntime
from ..base import Store
from ..settings import Settings
from .calls import Report, Start, new_engine, warm_up
from .debts import DebtPayer, Link
from .links import AsyncLink, SyncLoopLink
from .pool import Pool

_LONGEST_LAST_PAYMENT_SECONDS = 5.0


class ServiceStore(Store):
    can_refund = False
    grants: OwnGrants

    def __init__(self, settings: Settings, runtime: Any, previous: Self | None) -> None:
        self.grants = previous.grants if previous else OwnGrants()
        super().__init__(settings, runtime, previous)
        self.engine: Engine = previous.engine if previous else new_engine(settings)
        self._warned_of: set[str] = previous._warned_of if previous else set()
        self._link: Link
        if isinstance(runtime, ThreadRuntime):
            self._link = pool = Pool(settings, self.engine, self.queue.callers)
            self.is_current = pool.is_current
        else:
            link_class = AsyncLink if isinstance(runtime, AsyncRuntime) else SyncLoopLink
            self._link = link_class(settings, self.engine, runtime)
        self._ask: Callable[[Start], Any] = self._link.call
        self.take_official = self._ask
        self._payer = DebtPayer(self.queue, self._link, self.grants, self.now_ms)
        if previous and (owed := previous._payer.take_all()):
            self.owe(owed)

    @classmethod
    def prepare(cls, settings: Settings) -> None:
        if settings.auth_info.auth_type == "aes":
            import_module("cryptography.hazmat.primitives.ciphers.aead")
        if settings.resolver is None:
            import_module(".dns_queries", __package__)

    def take(self, query: Query) -> Decision:
        asked_ms = self.now_ms()
        return self._read(self._ask(query), query, asked_ms)

    async def take_async(self, query: Query) -> Decision:
        asked_ms = self.now_ms()
        return self._read(await self._ask(query), query, asked_ms)

    def _read(self, outcome: Complete, query: Query, asked_ms: float) -> Decision:
        if (result := outcome.result) is None:
            raise outcome.error()
        decision, now_ms = Decision(result, query[0], query[1]), self.now_ms()
        decision._waits = partial(self._wait_ms, now_ms)
        if not result.success:
            decision._known_waits()
        elif self.grants.enter(query[0], asked_ms=asked_ms, now_ms=now_ms):
            STATE_LOCK.soon(self.grants.catch_up, now_ms)
        return decision

    def _wait_ms(self, decided_ms: float, limit: Limit, tokens: int) -> float:
        try:
            return STATE_LOCK.run(partial(self.grants.wait_ms, limit, tokens, now_ms=decided_ms))
        except LockBusy:
            return limit.window_size_ms

    def peek(self, query: Query) -> Steps[Decision]:
        readings = [limit.cost(0) for limit in query[0]]
        outcome = yield from self._call((readings, *query[1:]))
        assert outcome.result is not None
        prediction = Decision(outcome.result, readings, query[1]).supposing(query[0])
        prediction._waits = partial(self._wait_ms, self.now_ms())
        prediction._known_waits()
        return prediction

    def spend(self, amounts: list[Amount]) -> Steps[Spent]:
        is_async = isinstance(self.runtime, AsyncRuntime)
        try:
            if is_async:
                yield self.runtime.checkpoint
        except BaseException:  # the task was cancelled already
            self.owe(amounts)
            raise
        return (
            yield from pay_what_fits(amounts, self.take_async if is_async else self.take, self.owe)
        )

    def owe(self, amounts: list[Amount]) -> None:
        if not self.queue.closed:
            self._payer.owe(amounts)

    def refund(self, grant: Decision, amounts: list[Amount]) -> Steps[bool]:
        return self._refuse("settle() can't refund a cost that is below its estimate")

    def reset(self, limits: Sequence[Limit]) -> Steps[bool]:
        return self._refuse("reset() can't empty a bucket")

    def _refuse(self, what: str) -> Steps[bool]:
        if what not in self._warned_of:
            self._warned_of.add(what)
            self.warn(what, f"{what}: the service gives no token back. This is said only once")
        yield self.runtime.checkpoint
        return False

    def report(self, samples: list[ServiceLatencyReport]) -> Steps[None]:
        yield from self._call(Report(samples))

    def post_report(self, samples: list[ServiceLatencyReport]) -> None:
        self._link.post(Report(samples))

    def warm_up(self) -> Steps[None]:
        yield from self._call(warm_up)

    def _call(self, start: Start) -> Steps[Complete]:
        outcome: Complete = yield partial(self._ask, start)
        if outcome.status:
            raise outcome.error()
        return outcome

    def statistics(self) -> Statistics:
        return self._link.statistics()

    def drain(self) -> Steps[None]:
        self.queue.close()
        if self._payer.owes and not self.is_nested():
            self._payer.pay_now(paid := self.runtime.new_signal())
            yield partial(self.runtime.wait, paid, _LONGEST_LAST_PAYMENT_SECONDS)
        yield self._link.drain

    def _close(self, later: bool) -> None:
        self.queue.close()
        self._link.abort(later=later)
        STATE_LOCK.now_or_after(partial(self._payer.give_up, "the client was closed"))

    def let_go(self) -> None:
        self._link.let_go()

    def let_go_after_fork(self) -> None:
        self._link.let_go_after_fork()
        super().let_go_after_fork()

    def is_nested(self) -> bool:
        return self._link.is_nested()

    def warn(self, topic: object, message: str) -> None:
        self._link.warn(topic, message)
