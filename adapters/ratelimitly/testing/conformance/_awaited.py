"""Sync and callback runtimes behind the async methods, so that each scenario is written once.

Nothing in a scenario suspends on a sync runtime, so one `send` runs it to its end. On a callback
loop, the client's own runner steps it.
"""

from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Self, TypeVar, cast

from ... import AsyncClient
from ..._client.callback_task import CallbackTask
from ..._runtimes.callbacks import Wakeup
from ._harness import AsyncHarness, CallbackHarness, Harness, SyncHarness

_T = TypeVar("_T")


def as_async(harness: Harness) -> AsyncHarness:
    if isinstance(harness, AsyncHarness):
        return harness
    if isinstance(harness, SyncHarness):
        return _AwaitedSyncHarness(harness)
    if isinstance(harness, CallbackHarness):
        return _AwaitedCallbackHarness(harness)
    raise TypeError(
        "harness must be an instance of an AsyncHarness, a SyncHarness or a CallbackHarness, not "
        f"{harness!r:.80}"
    )


class _AwaitedClient:
    client: Any

    def __init__(self, client: object) -> None:
        vars(self)["client"] = client

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.client, name)
        is_call = iscoroutinefunction(getattr(AsyncClient, name, None))
        return partial(self._call, attribute) if is_call else attribute

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.client, name, value)

    def __repr__(self) -> str:
        return repr(self.client)


class _AwaitedSyncClient(_AwaitedClient):
    async def _call(self, method: Callable[..., _T], /, *arguments: Any, **options: Any) -> _T:
        return method(*arguments, **options)

    async def aclose(self) -> None:
        self.client.__exit__(None, None, None)

    async def __aenter__(self) -> Self:
        if self.client.__enter__() is not self.client:
            raise AssertionError("expected `with client` to give the client itself")
        return self

    async def __aexit__(self, *exc_info: Any) -> Any:
        return self.client.__exit__(*exc_info)


class _AwaitedSyncHarness(AsyncHarness):
    def __init__(self, harness: SyncHarness) -> None:
        self._harness = harness

    def new_client(self, *arguments: Any, **options: Any) -> AsyncClient:
        client = self._harness.new_client(*arguments, **options)
        return cast(AsyncClient, _AwaitedSyncClient(client))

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


class _AwaitedCallbackClient(_AwaitedClient):
    async def _call(
        self, method: Callable[..., Future[_T]], /, *arguments: Any, **options: Any
    ) -> _T:
        future = method(*arguments, **options)
        await _until_done(future)
        return future.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        if error_type is None:
            await self.aclose()
        else:
            self.close()


class _AwaitedCallbackHarness(AsyncHarness):
    def __init__(self, harness: CallbackHarness) -> None:
        self._harness = harness

    def new_client(self, *arguments: Any, **options: Any) -> AsyncClient:
        client = self._harness.new_client(*arguments, **options)
        return cast(AsyncClient, _AwaitedCallbackClient(client))

    def run(self, coroutine: Coroutine[Any, Any, None]) -> object:
        return self._harness.run(partial(self.start, coroutine))

    def sleep(self, seconds: float) -> Awaitable[None]:
        self._harness.call_later(seconds, (wakeup := Wakeup()).set)
        return wakeup

    def start(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        task = CallbackTask(coroutine, partial(self._harness.call_later, 0), lambda: False)
        task.resume_soon()
        return task.future

    async def cancel_after(self, seconds: float, coroutine: Coroutine[Any, Any, object]) -> bool:
        future = self.start(coroutine)
        self._harness.call_later(seconds, future.cancel)
        await _until_done(future)
        if not future.cancelled():
            future.result()
        return future.cancelled()


async def _until_done(future: Future[Any]) -> None:
    done = Wakeup()
    future.add_done_callback(lambda _: done.set())
    try:
        await done
    finally:
        future.cancel()  # if this coroutine is being cancelled
