"""What kind of function a decorator has been given."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

_NOT_YET_RUN = (AbstractContextManager, AbstractAsyncContextManager, Generator, AsyncGenerator)


def is_async(function: Any) -> bool:
    return _is_or_calls(inspect.iscoroutinefunction, function)


def refuse_generator(decorator: str, function: Any) -> None:
    if _is_or_calls(inspect.isgeneratorfunction, function) or _is_or_calls(
        inspect.isasyncgenfunction, function
    ):
        raise generator_error(decorator)


def has_not_run(function: Any, result: object) -> bool:
    """Only its result tells `@contextmanager` from a decorator that runs the generator."""
    if not (hasattr(function, "__wrapped__") and isinstance(result, _NOT_YET_RUN)):
        return False
    inner = inspect.unwrap(function)
    return inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)


def generator_error(decorator: str) -> TypeError:
    return TypeError(
        f"{decorator} can't time a context manager or a generator from outside: use it as a "
        "`with` block around the `yield` within"
    )


def _is_or_calls(is_kind: Callable[[object], bool], function: Any) -> bool:
    """An object runs its class's `__call__`, and a class only makes an instance."""
    while isinstance(function, functools.partial):
        function = function.func
    return is_kind(function) or (callable(function) and is_kind(type(function).__call__))
