"""What `admit()` and `slot()` have in common: a `with` block that can also decorate a function."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ParamSpec, Self, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_NOT_YET_RUN = (AbstractContextManager, AbstractAsyncContextManager, Generator, AsyncGenerator)


class Block:
    """It is entered once. As a decorator, it gives each call a copy of itself."""

    _made_by: str
    """The method that returns it, for error messages."""
    _other_kind: str
    """What to use for an async function if this is sync, and the other way round."""
    _is_used = False

    def _copy(self) -> Self:
        raise NotImplementedError

    def _judge(self, result: object) -> None:
        """The decorated function has returned `result`."""

    def _claim(self) -> None:
        if self._is_used:
            raise RuntimeError(f"{self._made_by} is for one block: call it anew for each")
        self._is_used = True

    def _generator_error(self) -> TypeError:
        return TypeError(
            f"{self._made_by} can't time a context manager or a generator from outside: use it as "
            "a `with` block around the `yield` within"
        )


class SyncBlock(Block, AbstractContextManager[Any]):
    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if _is_generator(function):
            raise self._generator_error()
        if is_async(function):
            raise TypeError(f"this {self._made_by} would block the loop: use {self._other_kind}")
        # Only its result tells `@contextmanager` from a decorator that runs the generator.
        wraps_generator = _is_generator(inspect.unwrap(function))

        @functools.wraps(function)
        def decorated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with (block := self._copy()):
                result = function(*args, **kwargs)
                if wraps_generator and isinstance(result, _NOT_YET_RUN):
                    raise self._generator_error()
                block._judge(result)
            return result

        return decorated


class AsyncBlock(Block, AbstractAsyncContextManager[Any]):
    def __call__(
        self, function: Callable[_Arguments, Awaitable[_Result]]
    ) -> Callable[_Arguments, Coroutine[Any, Any, _Result]]:
        if _is_generator(function):
            raise self._generator_error()
        if not is_async(function):
            raise TypeError(
                f"this {self._made_by} decorates `async def` functions only: use {self._other_kind}"
            )

        @functools.wraps(function)
        async def decorated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            async with (block := self._copy()):
                result = await function(*args, **kwargs)
                block._judge(result)
            return result

        return decorated


def is_async(function: Any) -> bool:
    return _is_or_calls(function, inspect.iscoroutinefunction)


def _is_generator(function: Any) -> bool:
    return _is_or_calls(function, inspect.isgeneratorfunction, inspect.isasyncgenfunction)


def _is_or_calls(function: Any, *kinds: Callable[[object], bool]) -> bool:
    """An object runs its class's `__call__`, and a class only makes an instance."""
    while isinstance(function, functools.partial):
        function = function.func
    return callable(function) and any(
        is_kind(function) or is_kind(type(function).__call__) for is_kind in kinds
    )
