"""What kind of function a decorator has been given."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def is_async(function: Any) -> bool:
    return _is_or_calls(inspect.iscoroutinefunction, function)


def refuse_generator(decorator: str, function: Any) -> None:
    if _is_or_calls(inspect.isgeneratorfunction, function) or _is_or_calls(
        inspect.isasyncgenfunction, function
    ):
        raise TypeError(
            f"{decorator} can't time a generator from outside: use it as a block within"
        )


def _is_or_calls(is_kind: Callable[[object], bool], function: Any) -> bool:
    """An object runs its class's `__call__`, and a class only makes an instance."""
    while isinstance(function, functools.partial):
        function = function.func
    return is_kind(function) or (callable(function) and is_kind(type(function).__call__))
