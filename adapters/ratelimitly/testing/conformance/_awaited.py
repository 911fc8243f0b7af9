"""A sync runtime behind the async methods, so that each scenario is written once.

Nothing in a scenario suspends on a sync runtime, so one `send` runs it to its end.
"""

from collections.abc import Coroutine
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar, cast

from ... import AsyncClient, Decision, SyncClient
from ._harness import AsyncHarness, SyncHarness

_T = TypeVar("_T")

_CALLS = {"acquire", "check", "check_rate_limit", "report", "report_latency", "warm_up"}
_CALLS |= {"peek", "spend"}


def as_async(harness: AsyncHarness | SyncHarness) -> AsyncHarness:
    if isinstance(harness, AsyncHarness):
        return harness
    if isinstance(harness, SyncHarness):
        return _AwaitedHarness(harness)
    raise TypeError(
        f"harness must be an instance of an AsyncHarness or a SyncHarness, not {harness!r:.80}"
    )


def awaited(client: SyncClient) -> AsyncClient:
    return cast(AsyncClient, AwaitedClient(client))


class AwaitedClient:
    client: SyncClient

    def __init__(self, client: SyncClient) -> None:
        vars(self)["client"] = client

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.client, name)
        if name not in _CALLS:
            return attribute

        async def call(*arguments: Any, **options: Any) -> Any:
            return attribute(*arguments, **options)

        return call

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.client, name, value)

    def __repr__(self) -> str:
        return repr(self.client)

    def admit(self, *arguments: Any, **options: Any) -> "_AwaitedBlock":
        return _AwaitedBlock(self.client.admit(*arguments, **options))

    async def aclose(self) -> None:
        self.client.__exit__(None, None, None)

    async def __aenter__(self) -> Self:
        if self.client.__enter__() is not self.client:
            raise AssertionError("expected `with client` to give the client itself")
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        return self.client.__exit__(*exc_info)


class _AwaitedBlock:
    def __init__(self, block: AbstractContextManager[Decision]) -> None:
        self._block = block

    async def __aenter__(self) -> Decision:
        return self._block.__enter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return self._block.__exit__(*exc_info)


class _AwaitedHarness(AsyncHarness):
    def __init__(self, harness: SyncHarness) -> None:
        self._harness = harness

    def new_client(self, *arguments: Any, **options: Any) -> AsyncClient:
        return awaited(self._harness.new_client(*arguments, **options))

    def run(self, coroutine: Coroutine[Any, Any, None]) -> object:
        return self._harness.run(lambda: _finish(coroutine))

    async def sleep(self, seconds: float) -> None:
        self._harness.sleep(seconds)

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._harness.start(lambda: _finish(coroutine))

    async def cancel_after(self, seconds: float, coroutine: Coroutine[Any, Any, object]) -> bool:
        return self._harness.cancel_after(seconds, lambda: _finish(coroutine))


def _finish(coroutine: Coroutine[Any, Any, _T]) -> _T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(_T, stop.value)
    raise AssertionError("expected nothing to suspend on a sync runtime")
