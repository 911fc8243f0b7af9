"""What the sync and async clients share: construction, settings, and reading arguments."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from itertools import islice
from math import inf
from typing import Any, Generic, TypeVar

from ratelimitly_core import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_PROTOCOL,
    AuthKeyInfo,
    Complete,
    Decision,
    Engine,
    Guard,
    InvalidKey,
    Limit,
    RequestPolicy,
    Statistics,
    parse_auth_key,
)
from ratelimitly_core._checks import require_number
from ratelimitly_core.engine import is_interrupt
from ratelimitly_core.ledger import samples_for_work

from .._environment import KEY_VARIABLE, MEMORY, names_memory
from .._io.calls import Report, Request
from .._io.life_cycle import Session
from .._io.links import Link
from .._io.lobby import Visit
from .._io.settings import Resolver, Settings, Sources
from .._io.sockets import SocketFactory
from .interceptors import Interceptor, Passage, Purpose

_Link = TypeVar("_Link", bound=Link)
_Item = TypeVar("_Item")

_MORE_THAN_A_DATAGRAM_HOLDS = 100


class BaseClient(Generic[_Link]):
    """A session, seen through some interceptors. A wrapper shares the session of `inner`."""

    def __init__(self, session: Session, inner: BaseClient[_Link] | None = None) -> None:
        self._session = session
        self._inner = inner
        self._interceptors: tuple[Interceptor, ...] = ()

    @property
    def auth_info(self) -> AuthKeyInfo:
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
        self._session.abort()

    def __repr__(self) -> str:
        if not hasattr(self, "_session"):  # among a failed constructor's locals
            return object.__repr__(self)
        kind = type(self)
        state = " closed" if self._session.closed else ""
        return f"<{kind.__module__}.{kind.__name__} {self.dns_srv!r}{state}>"

    def _new_link(self, settings: Settings, engine: Engine) -> _Link:
        assert self._inner is not None
        return self._inner._new_link(settings, engine)

    def _link(self) -> _Link:
        binding = self._session.binding
        link: _Link | None = binding.link
        if link is None or binding.pid != os.getpid() or not link.is_current():
            link = self._session.bind(self._new_link)
        return link

    def _all_interceptors(self) -> tuple[Interceptor, ...]:
        inner = self._inner._all_interceptors() if self._inner else ()
        return self._interceptors + inner

    def _passage(self, link: Link, request: Request, purpose: Purpose) -> Passage:
        needs_server = bool(request[0] or request[1]) and not self._session.closed
        return Passage(self._all_interceptors(), link.now_ms, needs_server, request, purpose)

    def _refuse(self, error: Exception) -> int:
        """The status for arguments that can't be encoded. The cause goes to the log."""
        if is_interrupt(error):
            raise error
        if self._session.closed:
            return RCLIENT_ERR_CONFIG
        self._link().warn("arguments", f"RCLIENT_ERR_PROTOCOL: {error}")
        return RCLIENT_ERR_PROTOCOL

    def _visit(self, limits: list[Limit], guards: list[Guard], timeout: float | None) -> Visit:
        seconds = inf if timeout is None else require_number("timeout", timeout, zero_allowed=True)
        return self._link().visit(limits, guards, seconds * 1000)

    def _report_work(self, guards: Iterable[Guard], latency_ms: float, failed: bool) -> None:
        if samples := samples_for_work(guards, latency_ms, failed=failed):
            try:
                self._link().post(Report(samples))
            except Exception as error:  # the work's outcome must stand, whatever happens here
                if is_interrupt(error):
                    raise


class OwnClient(BaseClient[_Link]):
    """A client with a session of its own, which is every one but the wrappers."""

    def __init__(
        self,
        auth_key: str | None = None,
        dns_srv: str | None = None,
        policy: RequestPolicy | None = None,
        *,
        resolver: Resolver | None = None,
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
                f"process, use {MEMORY}. For a local cluster and its key, run `ratelimitly serve`."
            )
        try:
            auth_key = os.environ[KEY_VARIABLE] if auth_key is None else auth_key
            if in_memory := names_memory(auth_key):
                from .._memory.store import AUTH_INFO

                auth_info, dns_srv = AUTH_INFO, dns_srv or MEMORY
            else:
                auth_info = parse_auth_key(auth_key)
        finally:
            del auth_key  # out of the reach of tools that print a traceback's locals
        settings = Settings(
            auth_info,
            dns_srv,
            policy,
            self._sources(auth_info),
            in_memory=in_memory,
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
        super().__init__(Session(settings))
        # A loop keeps the sockets that it watches alive, so a dropped client must close them.
        weakref.finalize(self, self._session.abort, later=True).atexit = False

    def _sources(self, auth_info: AuthKeyInfo) -> Sources:
        return Sources.real(auth_info)


def split(items: Iterable[Limit | Guard]) -> tuple[list[Limit], list[Guard]]:
    limits = []
    guards = []
    for item in items:
        if isinstance(item, Limit):
            limits.append(item)
        elif isinstance(item, Guard):
            guards.append(item)
        else:
            advice = "pass them one by one, or unpack a list with *"
            if isinstance(item, int | float):
                advice = "give a timeout as timeout=, and a cost as limit.cost(...)"
            elif isinstance(item, str):
                advice = "give a rate as Limit(name, rate), and a user as limit.per(...)"
            raise TypeError(
                f"limits must each be a Limit or a Guard, not {type(item).__name__}: {advice}"
            )
    return limits, guards


def listed(items: Iterable[_Item] | None) -> list[_Item] | None:
    """Run a caller's iterable before the client's own work begins, and only so far."""
    if items is None or type(items) is list:
        return items
    return list(islice(items or (), _MORE_THAN_A_DATAGRAM_HOLDS))


def to_ms(timeout: float) -> float:
    return require_number("timeout", timeout) * 1000


def decision_from(outcome: Complete, limits: list[Limit], guards: list[Guard]) -> Decision:
    if outcome.result is None:
        raise outcome.error()
    return Decision(outcome.result, limits, guards)


def report_of(guard: Any, latency_ms: float) -> Report:
    if not isinstance(guard, Guard):
        raise TypeError(f"guard must be a Guard, not {type(guard).__name__}")
    return Report([guard.sample(latency_ms)])


def readings_of(limits: list[Limit]) -> list[Limit]:
    return [limit.cost(0) for limit in limits]
