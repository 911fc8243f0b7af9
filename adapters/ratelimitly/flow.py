"""A flow-control strategy in front of a client. The strategies are in `ratelimitly_core.flow`."""

import threading
from types import SimpleNamespace
from typing import Any, Self

from ratelimitly_core import (
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_TIMEOUT,
    Complete,
    HeldBack,
    NoDecision,
)
from ratelimitly_core.flow import RateLimitingStrategy, RequestInfo, ResultInfo
from ratelimitly_core.flow._composition import end_wait
from ratelimitly_core.wire._client import Guards, Label, Resources

from ._async import AsyncBase
from ._driver import AsyncDriver, SyncDriver
from ._interfaces import AsyncClient, SyncClient
from ._sync import SyncBase

__all__ = ["AsyncFlowControlledClient", "FlowControlledClient"]

_ONE_REQUEST = RequestInfo(1)
_SILENCE = (RCLIENT_ERR_TIMEOUT, RCLIENT_ERR_IO, RCLIENT_ERR_DNS)


class _HeldBackOutcome(Complete):
    def error(self) -> NoDecision:
        return HeldBack()


_HELD_BACK = _HeldBackOutcome(0, RCLIENT_ERR_NOMEM, None)


class _Gate:
    """Tells one strategy of each request, as a batch of one message."""

    def __init__(self, strategy: RateLimitingStrategy) -> None:
        if not isinstance(strategy, RateLimitingStrategy):
            raise TypeError(
                f"strategy must be a RateLimitingStrategy, not {type(strategy).__name__}"
            )
        self._strategy = strategy
        # Reentrant: a breaker's callback may log, and so let another greenlet of this thread in.
        self._lock = threading.RLock()

    def enter(self, now_ms: float) -> bool:
        with self._lock:
            if self._strategy.should_block(_ONE_REQUEST, now_ms):
                end_wait(self._strategy)
                return False
            self._strategy.register_in_flight_request(_ONE_REQUEST, now_ms)
            return True

    def leave(self, outcome: Complete | None, started_ms: float, now_ms: float) -> None:
        """A denial is an answer, and so a success. Only silence counts against the servers."""
        failed = outcome is not None and outcome.status in _SILENCE
        answered = outcome is not None and outcome.result is not None
        result = ResultInfo(int(failed), 1, started_ms, abandoned=not (failed or answered))
        with self._lock:
            self._strategy.register_completed_request(result, now_ms)


class FlowControlledClient(SyncBase):
    """A sync client whose requests end at once, in `HeldBack`, while `strategy` blocks them.

    It shares the wrapped client's settings, counters and life: closing either closes both.
    """

    def __init__(self, client: SyncClient, strategy: RateLimitingStrategy) -> None:
        if not isinstance(client, SyncBase):
            raise TypeError(
                "client must be one of this library's sync clients; for an async one, use "
                "AsyncFlowControlledClient"
            )
        self._client = client
        self._session = client._session
        self._gate = _Gate(strategy)

    def _driver(self) -> SyncDriver:
        return self._client._driver()

    def _request(
        self,
        resources: Resources | None,
        guards: Guards | None,
        label: Label,
        timeout_ms: float | None,
    ) -> Complete:
        if self._session.closed or not (resources or guards):  # no server is involved
            return self._client._request(resources, guards, label, timeout_ms)
        now_ms = self._driver().now_ms
        started_ms = now_ms()
        if not self._gate.enter(started_ms):
            return _HELD_BACK
        outcome = None
        try:
            outcome = self._client._request(resources, guards, label, timeout_ms)
        finally:
            self._gate.leave(outcome, started_ms, now_ms())
        return outcome


class AsyncFlowControlledClient(AsyncBase):
    """The same for an async client. A trio or anyio one may be started through either object."""

    def __init__(self, client: AsyncClient, strategy: RateLimitingStrategy) -> None:
        if not isinstance(client, AsyncBase):
            raise TypeError(
                "client must be one of this library's async clients; for a sync one, use "
                "FlowControlledClient"
            )
        self._client = client
        self._session = client._session
        self._gate = _Gate(strategy)

    def _driver(self) -> AsyncDriver:
        return self._client._driver()

    async def _request(
        self,
        resources: Resources | None,
        guards: Guards | None,
        label: Label,
        timeout_ms: float | None,
    ) -> Complete:
        if self._session.closed or not (resources or guards):  # no server is involved
            return await self._client._request(resources, guards, label, timeout_ms)
        driver = self._driver()
        started_ms = driver.now_ms()
        if not self._gate.enter(started_ms):
            await driver.checkpoint()
            return _HELD_BACK
        outcome = None
        try:
            outcome = await self._client._request(resources, guards, label, timeout_ms)
        finally:
            self._gate.leave(outcome, started_ms, driver.now_ms())
        return outcome

    async def serve(self, *, task_status: Any = None) -> None:
        """The `serve` of a wrapped trio or anyio client. It hands this wrapper to the starter."""
        serve = getattr(self._client, "serve", None)
        if serve is None:
            raise TypeError("only trio and anyio clients have serve(): use `async with` instead")
        if task_status is None:
            await serve()
        else:
            await serve(task_status=SimpleNamespace(started=lambda _: task_status.started(self)))

    async def aclose(self) -> None:
        await self._client.aclose()

    async def __aenter__(self) -> Self:
        await self._client.__aenter__()
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        await self._client.__aexit__(error_type, error, traceback)
