"""Redis as a store: who waits for an exchange, for how long, and what is owed after an outage."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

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
from ratelimitly_core.redis.decision import RedisDecision
from ratelimitly_core.redis.known_waits import KnownWaits
from ratelimitly_core.redis.operations import Conversation, Operations
from ratelimitly_core.redis.requests import GRANTED, Keys, Parts
from ratelimitly_core.settling import Spent
from ratelimitly_core.steps import Steps

from ..._lock import STATE_LOCK
from ..._runtimes.base import AsyncRuntime
from ..._runtimes.threads import ThreadRuntime
from ..base import Store
from ..counts import Counts
from ..settings import Settings
from .location import Location
from .loop_connection import LoopConnection, can_serve
from .routing import Router
from .server import Exchange, ScriptCall
from .waiting import Waiters

_Result = TypeVar("_Result")

_DEFAULT_PREFIX = "ratelimitly:"
_WARM_UP_MS = 5000
_DRAIN_POLL_SECONDS = 0.002
_MOST_BUCKETS_OWED = 16_384
_BUCKETS_IN_A_PAYMENT = 32


class RedisStore(Store):
    grants: KnownWaits

    def __init__(self, settings: Settings, runtime: Any, previous: Self | None) -> None:
        self.grants = KnownWaits()
        super().__init__(settings, runtime, previous)
        location: Location = settings.location
        prefixes = settings.key_prefix, location.key_prefix, _DEFAULT_PREFIX
        self._keys = Keys(next(each for each in prefixes if each is not None).encode())
        self._longest_ms = location.seconds * 1000
        self._lends_connections = type(runtime) is ThreadRuntime
        self._waiters = Waiters(runtime)
        self._router = Router(location, self._waiters)
        self._loop_connection = None
        if isinstance(runtime, AsyncRuntime) and runtime.batches_calls and can_serve(location):
            self._loop_connection = LoopConnection(
                location, self._router.first, runtime, self._waiters.resume
            )
            self._waiters.before_deadlines = self._loop_connection.catch_up
        self._operations = Operations(self._keys, self._router.run_script, self._router.slot_of)
        self._counts: Counts = previous._counts if previous else Counts()
        # What was spent while the server was out of reach. It changes under the lock.
        self._owed: dict[bytes, Amount] = previous._owed if previous else {}

    @classmethod
    def prepare(cls, settings: Settings) -> None:
        settings.dns_srv = settings.location.name

    def take(self, query: Query, operation: bytes = b"take") -> Decision:
        limits, guards, _, timeout_ms = query
        parts, reply = self._keys.of_request(limits, guards), None
        # redis-py's one way to wait for less than its socket's timeout can swallow an interrupt.
        is_patient = timeout_ms is None or timeout_ms >= self._longest_ms
        if self._lends_connections and is_patient and (server := self._router.server_for(parts)):
            reply = server.ask(self._router.command(operation, parts))
            if type(reply) is bytes:
                return self._decision(query, parts, operation, reply)
        exchange = self._exchange(operation, parts, timeout_ms, reply)
        try:
            self._waiters.block(exchange)
        except BaseException:
            self._withdraw(exchange, "cancelled")
            raise
        return self._decision(query, parts, operation, exchange.result or self._fail(exchange))

    async def take_async(self, query: Query, operation: bytes = b"take") -> Decision:
        if (pending := self.runtime.before_call()) is not None:
            await pending
        parts = self._keys.of_request(query[0], query[1])
        exchange = self._exchange(operation, parts, query[3], None)
        try:
            await self.runtime.wait(self._waiters.hand_over(exchange, self._loop_connection), None)
        except BaseException:
            self._withdraw(exchange, "cancelled")
            raise
        return self._decision(query, parts, operation, exchange.result or self._fail(exchange))

    def peek(self, query: Query) -> Steps[Decision]:
        take = self.take_async if isinstance(self.runtime, AsyncRuntime) else self.take
        decision: Decision = yield partial(take, query, b"peek")
        return decision

    def _exchange(
        self, operation: bytes, parts: Parts, timeout_ms: float | None, reply: object
    ) -> Exchange:
        """`reply` is what a first try got, if the caller has made one itself."""
        router = self._router
        if self.queue.closed:
            exchange = Exchange(_refuse(may_have_charged=reply is not None))
        elif server := router.server_for(parts):
            command = router.command(operation, parts)
            exchange = ScriptCall(server, command, router.run_script(operation, parts))
            if reply is not None:
                exchange.receive(reply)
        else:
            exchange = Exchange(self._operations.decide(operation, parts))
        if timeout_ms is None:
            exchange.deadline_ms = self.now_ms() + self._longest_ms
        else:
            exchange.deadline_ms = self.now_ms() + min(timeout_ms, self._longest_ms)
            exchange.has_callers_deadline = True
        return exchange

    def _decision(self, query: Query, parts: Parts, operation: bytes, data: bytes) -> Decision:
        spends = operation == b"take"
        decision = RedisDecision((self._keys, parts, query[0], query[1], spends, data))
        self._counts.add["granted" if data[0] == GRANTED else "denied"]()
        if self.queue.calls:
            self.grants.note(decision.reply(), now_ms=self.now_ms())
        if self._owed:
            self._pay()
        return decision

    def _fail(self, exchange: Exchange) -> NoReturn:
        exchange.is_withdrawn = True
        error = self._failure(exchange)
        self._withdraw(exchange, "timeouts" if isinstance(error, TimedOut) else "failed")
        raise error

    def _withdraw(self, exchange: Exchange, outcome: str) -> None:
        exchange.is_withdrawn = True
        self._waiters.exchanges.discard(exchange)
        self._counts.add[outcome]()

    def spend(self, amounts: list[Amount]) -> Steps[Spent]:
        outcomes = yield from self._call(self._operations.spend(amounts, self._keep))
        return self._sum_up(outcomes)

    def owe(self, amounts: list[Amount]) -> None:
        self._waiters.post(Exchange(self._operations.spend(amounts, self._keep)))

    def refund(self, grant: Decision, amounts: list[Amount]) -> Steps[bool]:
        is_refunded = yield from self._call(self._operations.refund(grant, amounts))
        self.tokens_returned([limit for limit, _ in amounts])
        return is_refunded

    def reset(self, limits: Sequence[Limit]) -> Steps[bool]:
        for limit in limits:
            STATE_LOCK.soon(self._owed.pop, limit.bucket_id, None)
        yield from self._call(self._operations.reset(limits))
        self.tokens_returned(limits)
        return True

    def report(self, samples: list[ServiceLatencyReport]) -> Steps[None]:
        return self._call(self._report(samples))

    def post_report(self, samples: list[ServiceLatencyReport]) -> None:
        self._waiters.post(Exchange(self._report(samples)))

    def _report(self, samples: list[ServiceLatencyReport]) -> Conversation[None]:
        try:
            yield from self._operations.report(samples)
        except NoDecision:
            self._counts.add["reports_failed"]()
            raise
        self._counts.add["reports_sent"]()

    def warm_up(self) -> Steps[None]:
        return self._call(self._operations.warm_up(), _WARM_UP_MS)

    def statistics(self) -> Statistics:
        in_flight, endpoints = len(self._waiters.exchanges), len(self._router.servers)
        return self._counts.statistics(in_flight=in_flight, endpoints=endpoints)

    def _call(self, plan: Conversation[_Result], least_wait_ms: float = 0) -> Steps[_Result]:
        """It is left to a thread, so that neither an interrupt nor a cancellation cuts it short."""
        exchange = Exchange(_refuse() if self.queue.closed else plan)
        exchange.deadline_ms = self.now_ms() + max(self._longest_ms, least_wait_ms)
        if isinstance(self.runtime, AsyncRuntime):
            yield partial(self.runtime.wait, self._waiters.hand_over(exchange), None)
        else:
            self._waiters.block(exchange)
        if exchange.server is not None or exchange.error is not None:
            raise self._failure(exchange)
        if self._owed:
            self._pay()
        result: _Result = exchange.result
        return result

    def _failure(self, exchange: Exchange) -> NoDecision:
        may_have_charged = exchange.was_sent or not exchange.is_withdrawn
        if self.queue.closed and exchange.error is None:
            return ClientClosed(may_have_charged=may_have_charged)
        error = exchange.error or TimedOut(
            f"{self.settings.location.name} did not answer in time: check its load and the network",
            may_have_charged=may_have_charged,
        )
        if not isinstance(error, ClientClosed):
            self.warn(type(error), f"no decision: {error}")
        return error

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
        self._lends_connections = False
        self._pay()
        deadline_ms = self.now_ms() + self._longest_ms
        yield self.runtime.checkpoint
        while self._waiters.exchanges and self.now_ms() < deadline_ms and not self.is_nested():
            yield partial(self.runtime.wait, self.runtime.new_signal(), _DRAIN_POLL_SECONDS)

    def _close(self, later: bool) -> None:
        self.queue.close()
        self._lends_connections = False
        self._close_connections()
        self._waiters.close()
        if owed := list(self._owed.values()):
            names = ", ".join(sorted({repr(limit.name) for limit, _ in owed})[:5])
            self.warn("closed", f"spend() has forgiven tokens that never reached Redis: {names}")
        self.runtime.close()

    def let_go(self) -> None:
        super().let_go()
        self._close_connections()

    def let_go_after_fork(self) -> None:
        super().let_go_after_fork()
        for server in self._router.servers:
            server.drop_connections()  # redis-py leaves them open for the parent
        if self._loop_connection:
            self._loop_connection.let_go_after_fork()

    def _close_connections(self) -> None:
        for server in self._router.servers:
            server.close()
        if self._loop_connection:
            self._loop_connection.close()


def _refuse(may_have_charged: bool = False) -> Conversation[Any]:
    raise ClientClosed(may_have_charged=may_have_charged)
    yield
