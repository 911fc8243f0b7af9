"""Every scenario, by name: the public coroutine functions of these modules."""

import inspect
from collections.abc import Awaitable, Callable

from .._world import World
from . import (
    admission,
    cancellation,
    closing,
    discovery,
    flow,
    pitfalls,
    policy,
    reports,
    steering,
    waiting,
)

_MODULES = (
    *(policy, discovery, steering, reports, waiting, admission, flow),
    *(cancellation, closing, pitfalls),
)

BY_NAME: dict[str, Callable[[World], Awaitable[None]]] = {
    name: function
    for module in _MODULES
    for name, function in vars(module).items()
    if inspect.iscoroutinefunction(function) and not name.startswith("_")
}
