"""What `admit` returns: a context manager that is also a decorator."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, Self, TypeVar

from ratelimitly_core import Decision, Denied, Guard, Limit
from ratelimitly_core.arguments import split

from .._decorating import generator_error, has_not_run, is_async, refuse_generator

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _Block:
    def __init__(
        self,
        client: Any,
        items: tuple[Limit | Guard, ...],
        label: str | None,
        timeout: float | None,
        wait: bool,
    ) -> None:
        if not isinstance(wait, bool):
            raise TypeError(
                f"wait must be True or False, not {type(wait).__name__}: give seconds as timeout="
            )
        self._client = client
        self._items = items
        self._guards = split(items)[1]
        self._label = label
        self._timeout = timeout
        self._wait = wait
        self._used = False
        self._started_ms = 0.0

    def _copy(self) -> Self:
        return type(self)(self._client, self._items, self._label, self._timeout, self._wait)

    def _ask(self) -> Any:
        ask = self._client.acquire if self._wait else self._client.check
        return ask(*self._items, label=self._label, timeout=self._timeout)

    def _claim(self) -> None:
        if self._used:
            raise RuntimeError("admit() times one block: call it anew for each")
        self._used = True

    def _start(self, decision: Decision) -> Decision:
        if not decision:
            raise Denied(decision)
        self._now_ms: Callable[[], float] = self._client._store().now_ms
        self._started_ms = self._now_ms()
        return decision

    def _finish(self, failed: bool) -> None:
        if self._guards:
            self._client._report_work(self._guards, self._now_ms() - self._started_ms, failed)


class Admission(_Block):
    def __enter__(self) -> Decision:
        self._claim()
        return self._start(self._ask())

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._finish(failed=error_type is not None)

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        refuse_generator("admit()", function)
        if is_async(function):
            raise TypeError("a sync client's admit() would block the loop: use an async client")

        @functools.wraps(function)
        def admitted(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self._copy():
                result = function(*args, **kwargs)
                if has_not_run(function, result):
                    raise generator_error("admit()")
                return result

        return admitted


class AsyncAdmission(_Block):
    async def __aenter__(self) -> Decision:
        self._claim()
        return self._start(await self._ask())

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._finish(failed=error_type is not None)

    def __call__(
        self, function: Callable[_Arguments, Awaitable[_Result]]
    ) -> Callable[_Arguments, Coroutine[Any, Any, _Result]]:
        refuse_generator("admit()", function)
        if not is_async(function):
            raise TypeError("an async client's admit() decorates `async def` functions only")

        @functools.wraps(function)
        async def admitted(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            async with self._copy():
                result: _Result = await function(*args, **kwargs)
                return result

        return admitted
