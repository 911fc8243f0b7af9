"""A strategy in front of a call or a client. `ratelimitly_core.flow` has the strategies."""

from types import SimpleNamespace
from typing import Any, Literal, Self

from ratelimitly_core import (
    RCLIENT_ERR_DNS,
    RCLIENT_ERR_IO,
    RCLIENT_ERR_NOMEM,
    RCLIENT_ERR_TIMEOUT,
    Complete,
    HeldBack,
    NoDecision,
)
from ratelimitly_core.flow import BasicRateLimitingStrategy, StrategyGate

from ._client.asynchronous import AsyncMethods
from ._client.interceptors import Outcome, Passage
from ._client.interfaces import AsyncClient, SyncClient
from ._client.sync import SyncMethods
from ._gate.gates import AsyncGate, Gate
from ._gate.shared import SharedGate
from ._gate.slots import AsyncSlot, Slot

__all__ = [
    "AsyncFlowControlledClient",
    "AsyncGate",
    "AsyncSlot",
    "FlowControlledClient",
    "Gate",
    "Slot",
]

_SILENCE = (RCLIENT_ERR_TIMEOUT, RCLIENT_ERR_IO, RCLIENT_ERR_DNS)


class _HeldBackOutcome(Complete):
    def error(self) -> NoDecision:
        return HeldBack()


_HELD_BACK = _HeldBackOutcome(0, RCLIENT_ERR_NOMEM, None)


class _StrategyInterceptor:
    def __init__(self, strategy: BasicRateLimitingStrategy) -> None:
        self._shared = SharedGate(StrategyGate(strategy))

    def before(self, passage: Passage) -> Complete | None:
        if not passage.needs_server:
            return None
        may_go = self._shared.ask(
            lambda gate, now_ms: gate.try_enter(passage, now_ms=now_ms),
            passage.now_ms,
            if_nested=True,  # the strategy is half-way through a method, so this goes uncounted
        )
        return None if may_go else _HELD_BACK

    def after(self, passage: Passage, outcome: Outcome) -> None:
        """A denial is an answer, and so a success. Only silence counts against the servers."""
        verdict: Literal["succeeded", "failed", "abandoned"] = "abandoned"
        if isinstance(outcome, Complete) and outcome.result is not None:
            verdict = "succeeded"
        elif isinstance(outcome, Complete) and outcome.status in _SILENCE:
            verdict = "failed"
        self._shared.order(
            lambda gate, now_ms: gate.leave(passage, verdict, now_ms=now_ms), passage.now_ms
        )


class FlowControlledClient(SyncMethods):
    """A sync client whose requests end at once, in `HeldBack`, while `strategy` blocks them.

    It shares the wrapped client's settings, counters and life: closing either closes both.
    """

    def __init__(self, client: SyncClient, strategy: BasicRateLimitingStrategy) -> None:
        if not isinstance(client, SyncMethods):
            raise TypeError(
                "client must be one of this library's sync clients; for an async one, use "
                "AsyncFlowControlledClient"
            )
        super().__init__(client._session, client)
        self._client = client
        self._interceptors = (_StrategyInterceptor(strategy),)

    def __enter__(self) -> Self:
        self._client.__enter__()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._client.__exit__(error_type, error, traceback)


class AsyncFlowControlledClient(AsyncMethods):
    """The same for an async client. A trio or anyio one may be started through either object."""

    def __init__(self, client: AsyncClient, strategy: BasicRateLimitingStrategy) -> None:
        if not isinstance(client, AsyncMethods):
            raise TypeError(
                "client must be one of this library's async clients; for a sync one, use "
                "FlowControlledClient"
            )
        super().__init__(client._session, client)
        self._client = client
        self._interceptors = (_StrategyInterceptor(strategy),)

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
