"""What the sync and async clients share: construction, settings, and reading arguments."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf
from typing import Generic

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
    ServiceLatencyReport,
    Statistics,
    parse_auth_key,
)
from ratelimitly_core._checks import require_number

from ._driver import Start
from ._environment import KEY_VARIABLE
from ._session import AnyDriver, Resolver, Session
from ._sockets import SocketFactory
from ._waiting import Wait


class BaseClient(Generic[AnyDriver]):
    _session: Session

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
                f"No API key: pass auth_key or set {KEY_VARIABLE}. For a local cluster and its "
                "key, run `ratelimitly serve`."
            )
        try:
            auth_info = parse_auth_key(os.environ[KEY_VARIABLE] if auth_key is None else auth_key)
        finally:
            del auth_key  # out of the reach of tools that print a traceback's locals
        self._session = Session(
            auth_info,
            dns_srv,
            policy,
            resolver=resolver,
            dns_server=dns_server,
            socket_factory=socket_factory,
            unix_ms=clock_ms,
            dns_refresh_interval_ms=dns_refresh_interval_ms,
            dns_wait_ms=dns_wait_ms,
            max_in_flight=max_in_flight,
            max_queued=max_queued,
            max_queue_ms=max_queue_ms,
            report_delay_ms=report_delay_ms,
            steering=steering,
        )
        # A loop keeps the sockets that it watches alive, so a dropped client must close them.
        weakref.finalize(self, self._session.abort, from_anywhere=True).atexit = False

    @property
    def auth_info(self) -> AuthKeyInfo:
        return self._session.auth_info

    @property
    def dns_srv(self) -> str:
        """The domain whose SRV records name the servers."""
        return self._session.dns_srv

    @dns_srv.setter
    def dns_srv(self, dns_srv: str) -> None:
        self._session.dns_srv = dns_srv

    @property
    def policy(self) -> RequestPolicy:
        """The policy for new requests. One assigned here is checked by the next request."""
        return self._session.engine.policy

    @policy.setter
    def policy(self, policy: RequestPolicy) -> None:
        self._session.engine.policy = policy

    def statistics(self) -> Statistics:
        """An immutable snapshot of this process's counters."""
        driver = self._session.driver
        if driver is not None and driver.pid != os.getpid():
            driver.retire()
        return self._session.engine.statistics()

    def close(self) -> None:
        """Close at once, from any thread. Calls that are waiting end without a decision."""
        self._session.abort()

    def __repr__(self) -> str:
        if not hasattr(self, "_session"):  # among a failed constructor's locals
            return object.__repr__(self)
        kind = type(self)
        state = " closed" if self._session.closed else ""
        return f"<{kind.__module__}.{kind.__name__} {self.dns_srv!r}{state}>"

    def _make_driver(self, session: Session) -> AnyDriver:
        raise NotImplementedError

    def _driver(self) -> AnyDriver:
        driver: AnyDriver | None = self._session.driver
        if driver is not None and driver.is_current():
            return driver
        return self._session.bind(self._make_driver)

    def _refuse(self, error: Exception) -> int:
        """The status for arguments that can't be encoded. The cause goes to the log."""
        if self._session.closed:
            return RCLIENT_ERR_CONFIG
        self._driver().warn("arguments", f"RCLIENT_ERR_PROTOCOL: {error}")
        return RCLIENT_ERR_PROTOCOL

    def _new_wait(self, limits: list[Limit], guards: list[Guard], timeout: float | None) -> Wait:
        seconds = inf if timeout is None else require_number("timeout", timeout, zero_allowed=True)
        horizon_ms = self.policy.calculate_horizon_ms()
        return Wait(self._driver().waiting_room, limits, guards, seconds * 1000, horizon_ms)

    def _report_work(self, guards: Iterable[Guard], latency_ms: float, failed: bool) -> None:
        # Trackers report their minimum, so a fast failure would make a sick backend look well.
        samples = {
            guard.latency_tracker_id: guard.sample(latency_ms)
            for guard in guards
            if not failed or latency_ms >= guard.threshold_ms
        }
        if samples:
            with suppress(Exception):  # the work's outcome must stand, whatever happens here
                self._driver().post(start_report(samples.values()))


def split(items: Iterable[Limit | Guard]) -> tuple[list[Limit], list[Guard]]:
    limits = []
    guards = []
    for item in items:
        if isinstance(item, Limit):
            limits.append(item)
        elif isinstance(item, Guard):
            guards.append(item)
        else:
            raise TypeError(
                f"limits must each be a Limit or a Guard, not {type(item).__name__}: "
                "pass them one by one, or unpack a list with *"
            )
    return limits, guards


def to_ms(timeout: float) -> float:
    return require_number("timeout", timeout) * 1000


def decision_from(outcome: Complete, limits: list[Limit], guards: list[Guard]) -> Decision:
    if outcome.result is None:
        raise outcome.error()
    return Decision(outcome.result, limits, guards)


def start_report(reports: Iterable[ServiceLatencyReport]) -> Start:
    return lambda engine, now_ms: engine.report(reports, now_ms=now_ms)


def start_sample(guard: Guard, latency_ms: float) -> Start:
    if not isinstance(guard, Guard):
        raise TypeError(f"guard must be a Guard, not {type(guard).__name__}")
    return start_report([guard.sample(latency_ms)])


def start_warm_up(engine: Engine, now_ms: float) -> int:
    return engine.warm_up(now_ms=now_ms)
