"""Start-up checks of what an application configures, with the spellings that people bring."""

import inspect
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import wraps
from typing import Any, TypeVar, cast

from ratelimitly_core.web.response import require_header_name
from ratelimitly_core.web.rules import NO_LOOP

_Method = TypeVar("_Method", bound=Callable[..., Any])

_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0", ""), False)


def read_switch(name: str, value: object) -> bool:
    """A value from the environment is text, in which "false" must not count as true."""
    if callable(value):
        raise TypeError(f"{name} must be True or False, not a function")
    if not isinstance(value, str):
        return bool(value)
    if (switch := _SWITCHES.get(value.strip().lower())) is None:
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return switch


def read_header_name(name: str) -> str:
    """Django's settings and WSGI write X-Real-IP as HTTP_X_REAL_IP."""
    if require_header_name(name).startswith("HTTP_"):
        return name.removeprefix("HTTP_").replace("_", "-")
    return name


def require_known(settings: Iterable[object], names: Collection[str]) -> None:
    for name in settings:
        if name not in names:
            by_lower_case = {each.lower(): each for each in names}
            close = get_close_matches(str(name).lower(), by_lower_case, 1, 0.7) or by_lower_case
            advice = ", ".join(by_lower_case[each] for each in close)
            raise TypeError(f"{name!r} is not a setting: use {advice}")


def with_porting_advice(method: _Method) -> _Method:
    """For Flask-Limiter's and slowapi's calls, which Python would refuse before `method` runs."""

    @wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if "key_func" in kwargs or ("app" in kwargs and len(args) > 1):
            raise TypeError(
                "there is no key_func: write Limiter(app, client=Client(url), "
                'on_unavailable="local"), which tells callers apart by address, and '
                "limit(..., key=function) for another key"
            )
        return method(*args, **kwargs)

    return cast(_Method, checked)


def require_arguments(name: str, function: object, *arguments: str) -> None:
    """Refuse a callback that the first request would fail to call with these arguments."""
    if not callable(function):
        return
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # some built-in functions have none
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        wanted = f"lambda {', '.join(arguments)}: ..." if arguments else "lambda: ..."
        shown = f"{getattr(function, '__name__', 'a function')}({', '.join(signature.parameters)})"
        raise TypeError(f"{name} must be a function like `{wanted}`, not {shown}") from None


def refuse_async(*callbacks: object) -> None:
    if any(map(inspect.iscoroutinefunction, callbacks)):
        raise TypeError(NO_LOOP)


def require_function(name: str, function: object, *arguments: str) -> None:
    """For an optional callback."""
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    require_arguments(name, function, *arguments)
