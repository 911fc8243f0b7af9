"""The client for callback loops: the async client's own methods, each run by a `CallbackTask`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._runtimes.base import AsyncRuntime
from .._runtimes.callbacks import AwaitedCallbackRuntime, CallbackRuntime
from .asynchronous import AsyncClient
from .base import OwnClient
from .callback_task import CallbackTask

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _with_future(
    method: Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Result]],
) -> Callable[Concatenate["BaseCallbackClient", _Arguments], Future[_Result]]:
    @wraps(method)
    def start(
        self: "BaseCallbackClient", /, *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> Future[_Result]:
        store = self._store()
        coroutine = method(self, *arguments, **options)
        task = CallbackTask(coroutine, store.runtime.call_soon, store.is_current)
        if store.is_nested():  # in a signal handler or a finalizer
            task.resume_soon()
        else:
            task.start_now()
        return task.future

    signature = inspect.signature(method)
    returns = Future[signature.return_annotation]  # type: ignore[name-defined]
    vars(start)["__signature__"] = signature.replace(return_annotation=returns)
    start.__annotations__ = method.__annotations__ | {"return": returns}
    start.__qualname__ = f"BaseCallbackClient.{method.__name__}"
    start.__doc__ = f"As `AsyncClient.{method.__name__}`, but it returns a future."
    return start


class BaseCallbackClient(OwnClient, ABC):
    """A client with the usual arguments, for a loop without coroutines. Call it on that loop.

    Each call returns a `concurrent.futures.Future`, which is completed later, on the loop. It
    holds the result, or `Denied` or `NoDecision`. Wrong arguments are raised by the call itself.
    Testing the future itself, as in `if client.check(limit):`, raises `TypeError`.

    The future's `cancel()` withdraws the call, from any thread, and its callbacks still run on the
    loop. Tokens that the store had granted by then stay spent.

    `aclose()` lets requests in flight finish, and `close()` ends them in `ClientClosed`. Both end
    an `acquire` that is waiting for tokens in `ClientClosed`. There is no `admit`, as no block
    holds the work: time it yourself, and call `report`.
    """

    @abstractmethod
    def new_runtime(self) -> CallbackRuntime:
        """Called on the loop by the first call, and again after a fork or on another loop."""

    def _new_runtime(self) -> AsyncRuntime:
        return AwaitedCallbackRuntime(self.new_runtime())

    _take = AsyncClient._take

    check = _with_future(AsyncClient.check)
    peek = _with_future(AsyncClient.peek)
    acquire = _with_future(AsyncClient.acquire)
    spend = _with_future(AsyncClient.spend)
    settle = _with_future(AsyncClient.settle)
    reset = _with_future(AsyncClient.reset)
    report = _with_future(AsyncClient.report)
    warm_up = _with_future(AsyncClient.warm_up)
    check_rate_limit = _with_future(AsyncClient.check_rate_limit)
    report_latency = _with_future(AsyncClient.report_latency)
    aclose = _with_future(AsyncClient.aclose)
