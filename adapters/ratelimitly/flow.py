"""A strategy in front of a call or a client. `ratelimitly_core.flow` has the strategies."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Literal, Self

from ratelimitly_core import HeldBack, NoServers, SendFailed, TimedOut
from ratelimitly_core.flow import BasicRateLimitingStrategy, StrategyGate

from ._client.asynchronous import AsyncClient
from ._client.interceptors import InterceptedCall
from ._client.sync import SyncClient
from ._gate.gates import AsyncGate, Gate
from ._gate.shared import SharedGate
from ._gate.slots import AsyncSlot, Slot
from ._lock import LockBusy

__all__ = [
    "AsyncFlowControlledClient",
    "AsyncGate",
    "AsyncSlot",
    "FlowControlledClient",
    "Gate",
    "Slot",
]


class _StrategyInterceptor:
    def __init__(self, strategy: BasicRateLimitingStrategy) -> None:
        self._shared = SharedGate(StrategyGate(strategy))

    def before(self, call: InterceptedCall) -> None:
        def try_enter(gate: StrategyGate, now_ms: float) -> bool:
            return gate.try_enter(call, now_ms=now_ms)

        with suppress(LockBusy):  # a strategy is half-way through a method, so this goes uncounted
            if call.needs_store and not self._shared.ask(try_enter, call.now_ms):
                raise HeldBack

    def after(self, call: InterceptedCall, outcome: object) -> None:
        """A denial is an answer, and so a success. Only silence counts against the store."""
        verdict: Literal["succeeded", "failed", "abandoned"] = "succeeded"
        if isinstance(outcome, BaseException):
            is_silence = isinstance(outcome, TimedOut | SendFailed | NoServers)
            verdict = "failed" if is_silence else "abandoned"
        self._shared.tell(
            lambda gate, now_ms: gate.leave(call, verdict, now_ms=now_ms), call.now_ms
        )


class FlowControlledClient(SyncClient):
    """A sync client whose requests end at once, in `HeldBack`, while `strategy` blocks them.

    With a circuit breaker, calls during an outage fail at once instead of at their timeouts. Only
    silence from the store is a failure: a denial is an answer. It shares the wrapped client's
    settings, counters and life, so closing either closes both.

    Args:
        client: Any of this library's sync clients.
        strategy: What decides whether a request may be sent. Give it to nothing else.
    """

    def __init__(self, client: SyncClient, strategy: BasicRateLimitingStrategy) -> None:
        if not isinstance(client, SyncClient):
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


class AsyncFlowControlledClient(AsyncClient):
    """`FlowControlledClient` for an async client.

    A trio or anyio client may be started through either object.
    """

    def __init__(self, client: AsyncClient, strategy: BasicRateLimitingStrategy) -> None:
        if not isinstance(client, AsyncClient):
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
