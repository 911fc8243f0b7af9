"""What the sync and async clients share: construction, settings, and every method's steps."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from ratelimitly_core import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_PROTOCOL,
    RCLIENT_OK,
    AuthKeyInfo,
    Decision,
    Guard,
    HeldBack,
    InvalidKey,
    Limit,
    NoDecision,
    RateLimitResult,
    RequestPolicy,
    ServiceLatencyReport,
    Statistics,
)
from ratelimitly_core.arguments import (
    Amount,
    Query,
    amounts_of,
    read_official_query,
    read_official_reports,
    read_query,
)
from ratelimitly_core.checks import BadArgument, require_number
from ratelimitly_core.ledger import samples_for_work
from ratelimitly_core.no_decision import OnNoDecision, require_choice
from ratelimitly_core.settling import Spent, settle
from ratelimitly_core.steps import Steps
from ratelimitly_core.waiting.acquire import AcquireCall

from .._environment import KEY_VARIABLE, MEMORY
from .._runtimes.base import LONGEST_WAIT_SECONDS, ROUNDING_SECONDS, Runtime
from .._stores.base import Store
from .._stores.choice import choose_store
from .._stores.settings import FindServers, Settings, SocketFactory, Sources
from .interceptors import InterceptedCall, Interceptor, Purpose
from .life_cycle import Session

_Result = TypeVar("_Result")

Items = Sequence[Limit | Guard]
OfficialAnswer = tuple[int, RateLimitResult | None]


class BaseClient:
    """A session, seen through some interceptors. A wrapper shares the session of `inner`."""

    def __init__(self, session: Session, inner: BaseClient | None = None) -> None:
        self._session = session
        self._inner = inner
        self._interceptors: tuple[Interceptor, ...] = ()

    @property
    def auth_info(self) -> AuthKeyInfo:
        """The parsed API key and its quotas. A store without a key has the default ones."""
        return self._session.settings.auth_info

    @property
    def dns_srv(self) -> str:
        """The domain whose SRV records name the servers."""
        return self._session.settings.dns_srv

    @dns_srv.setter
    def dns_srv(self, dns_srv: str) -> None:
        self._session.settings.dns_srv = dns_srv

    @property
    def policy(self) -> RequestPolicy:
        """The policy for new requests. One assigned here is checked by the next request."""
        return self._session.settings.policy

    @policy.setter
    def policy(self, policy: RequestPolicy) -> None:
        self._session.settings.policy = policy

    def statistics(self) -> Statistics:
        """An immutable snapshot of this process's counters."""
        return self._session.statistics()

    def close(self) -> None:
        """Close at once, from any thread. Calls that are waiting end without a decision."""
        self._session.close()

    def __repr__(self) -> str:
        if not hasattr(self, "_session"):  # among a failed constructor's locals
            return object.__repr__(self)
        kind = type(self)
        state = " closed" if self._session.closed else ""
        return f"<{kind.__module__}.{kind.__name__} {self.dns_srv!r}{state}>"

    def _new_runtime(self) -> Runtime:
        assert self._inner is not None
        return self._inner._new_runtime()

    def _store(self) -> Store:
        binding = self._session.binding
        store = binding.store
        if store is None or binding.pid != os.getpid() or not store.is_current():
            store = self._session.bind(self._new_runtime)
        return store

    def _take(self, query: Query) -> Any:
        """A request through the interceptors, for a runner to call."""
        raise NotImplementedError

    # For the integrations

    @property
    def _can_refund(self) -> bool:
        """Whether `settle` can lower a cost, and `reset` can empty a bucket."""
        return self._session.store_class.can_refund

    @property
    def _has_own_deadline(self) -> bool:
        """Whether a call without `timeout` ends within about a second, whatever the load."""
        return self._session.settings.location is not None

    def _now_ms(self) -> float:
        return self._store().now_ms()

    def _latest_now_ms(self) -> float:
        """A cheaper `_now_ms`, for just after a call."""
        return (self._session.binding.store or self._store()).now_ms()

    def _pause(self, seconds: float) -> Any:
        """Sleep by this client's clock, perhaps for less. For a runner to call."""
        runtime = self._store().runtime
        return _sleep(runtime, runtime.new_signal(), seconds)

    def _report_work(self, guards: Iterable[Guard], latency_ms: float, failed: bool) -> None:
        if samples := samples_for_work(guards, latency_ms, failed=failed):
            # The work's outcome must stand, even if the client is now in use on another loop.
            store = self._session.notice_fork().store
            if store is not None and store.is_current():
                store.post_report(samples)

    # The methods

    def _check(self, take: Callable[[Query], Any], query: Query) -> Steps[Decision]:
        return self._intercept(_one_step(partial(take, query)), query, "decide")

    def _peek(self, items: Items, label: str | None, timeout: float | None) -> Steps[Decision]:
        query = read_query(items, label, timeout, self.auth_info)
        return self._intercept(self._store().peek(query), query, "peek")

    def _acquire(
        self,
        items: Items,
        label: str | None,
        timeout: float | None,
        on_no_decision: OnNoDecision,
        take: Callable[[Query], Any] | None = None,
    ) -> Steps[Decision]:
        """With `take`, the call waits in this client's line, but asks in its own way."""
        require_choice(on_no_decision, ("fail", "wait"))
        limits, guards, _, _ = read_query(items, label, None, self.auth_info)
        if timeout is not None:
            timeout = require_number("timeout", timeout, zero_allowed=True) * 1000
        store = self._store()
        runtime, queue, caller = store.runtime, store.queue, store.runtime.current_caller()
        if timeout == 0:  # it may be denied without asking, but must not starve the loop
            yield runtime.checkpoint
        # A signal handler or a finalizer must not wait behind the work that it interrupts.
        if store.is_nested():
            queue = store.new_queue(runtime := runtime.new_spare())
        elif caller in queue.callers:
            queue = store.new_queue(runtime)
        query, horizon_ms = (limits, guards, label, timeout), store.settings.horizon_ms()
        call = AcquireCall(query, on_no_decision, caller, horizon_ms, runtime.now_ms())
        return (yield from queue.acquire(call, take or self._take, partial(_sleep, runtime)))

    def _spend(self, amounts: list[Amount]) -> Steps[Spent]:
        store, amounts = self._store(), [each for each in amounts if each[1]]
        query = [limit for limit, _ in amounts], (), None, None
        try:
            return (yield from self._intercept(store.spend(amounts), query, "spend"))
        except HeldBack:
            store.owe(amounts)
        except NoDecision:
            pass  # the store has logged it, and owes the tokens
        return "unpaid"

    def _settle(self, decision: Decision, limits: Sequence[Limit]) -> Steps[bool]:
        def refund(grant: Decision, amounts: list[Amount]) -> Steps[bool]:
            return _unless_undecided(self._store().refund(grant, amounts))

        return settle(decision, limits, self._spend, refund)

    def _reset(self, limits: Sequence[Limit]) -> Steps[bool]:
        buckets = [limit for limit, _ in amounts_of(limits, "reset").values()]
        if not buckets:
            raise TypeError("reset() needs the limits whose buckets it is to empty")
        return _unless_undecided(self._store().reset(buckets))

    def _report(self, guard: Guard, latency_ms: float) -> Steps[bool]:
        if not isinstance(guard, Guard):
            raise TypeError(f"guard must be a Guard, not {type(guard).__name__}")
        return (yield from self._report_latency([guard.sample(latency_ms)])) == RCLIENT_OK

    def _check_rate_limit(self, query: Query) -> Steps[OfficialAnswer]:
        try:
            decision = yield partial(self._take, read_official_query(query, self.auth_info))
        except NoDecision as error:
            return error.status, None
        return RCLIENT_OK, decision._result

    def _report_latency(self, reports: Iterable[ServiceLatencyReport]) -> Steps[int]:
        try:
            yield from self._store().report(read_official_reports(reports, self.auth_info))
        except NoDecision as error:
            return error.status
        except BadArgument as error:
            return (yield from self._refuse(error))
        return RCLIENT_OK

    def _refuse(self, error: BadArgument) -> Steps[int]:
        """The status for arguments that can't be encoded. The cause goes to the log."""
        store = self._store()
        yield store.runtime.checkpoint
        if self._session.closed:
            return RCLIENT_ERR_CONFIG
        store.warn("arguments", f"RCLIENT_ERR_PROTOCOL: {error}")
        return RCLIENT_ERR_PROTOCOL

    def _intercept(self, steps: Steps[_Result], query: Query, purpose: Purpose) -> Steps[_Result]:
        if not self._interceptors:
            return steps
        needs_store = bool(query[0] or query[1]) and not self._session.closed
        call = InterceptedCall(self._store(), query[0], purpose, needs_store)
        return call.around(steps, self._all_interceptors())

    def _all_interceptors(self) -> tuple[Interceptor, ...]:
        inner = self._inner._all_interceptors() if self._inner else ()
        return self._interceptors + inner


class OwnClient(BaseClient):
    """A client with a session of its own, which is every one but the wrappers."""

    def __init__(
        self,
        auth_key: str | None = None,
        dns_srv: str | None = None,
        policy: RequestPolicy | None = None,
        *,
        key_prefix: str | None = None,
        resolver: FindServers | None = None,
        dns_server: str | None = None,
        dns_refresh_interval_ms: float = 300_000,
        dns_wait_ms: float = 2000,
        max_in_flight: int = 1024,
        max_queued: int = 65_536,
        max_queue_ms: float = 5000,
        report_delay_ms: float = 0,
        steering: bool = True,
        clock_ms: Callable[[], int] | None = None,
        socket_factory: SocketFactory | None = None,
    ) -> None:
        """Check the settings. Nothing is opened or looked up until the first call."""
        if auth_key is None and KEY_VARIABLE not in os.environ:
            raise InvalidKey(
                f"No API key: pass auth_key or set {KEY_VARIABLE}. For limits within this "
                f"process, use {MEMORY}, and to share them, a redis:// URL. For a local cluster "
                "and its key, run `ratelimitly serve`."
            )
        try:
            store_class, auth_info, location = choose_store(
                os.environ[KEY_VARIABLE] if auth_key is None else auth_key
            )
        finally:
            del auth_key  # out of the reach of tools that print a traceback's locals
        settings = Settings(
            auth_info,
            location,
            dns_srv,
            policy,
            self._sources(),
            key_prefix=key_prefix,
            resolver=resolver,
            dns_server=dns_server,
            socket_factory=socket_factory,
            clock_ms=clock_ms,
            dns_refresh_interval_ms=dns_refresh_interval_ms,
            dns_wait_ms=dns_wait_ms,
            max_in_flight=max_in_flight,
            max_queued=max_queued,
            max_queue_ms=max_queue_ms,
            report_delay_ms=report_delay_ms,
            steering=steering,
        )
        store_class.prepare(settings)
        super().__init__(Session(settings, store_class))
        # A loop keeps the sockets that it watches alive, so a dropped client must close them.
        weakref.finalize(self, self._session.close, later=True).atexit = False

    def _sources(self) -> Sources:
        return Sources()


def _sleep(runtime: Any, signal: object, seconds: float) -> Any:
    return runtime.wait(signal, min(seconds + ROUNDING_SECONDS, LONGEST_WAIT_SECONDS))


def _one_step(step: Callable[[], Any]) -> Steps[Any]:
    return (yield step)


def _unless_undecided(steps: Steps[bool]) -> Steps[bool]:
    try:
        return (yield from steps)
    except NoDecision:
        return False
