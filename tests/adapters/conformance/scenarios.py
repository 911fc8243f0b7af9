"""Every scenario, by name: the public coroutine functions of these modules."""

import inspect

from . import cancellation, closing, discovery, pitfalls, policy, reports, steering

SCENARIOS = {
    name: function
    for module in (policy, discovery, steering, reports, cancellation, closing, pitfalls)
    for name, function in vars(module).items()
    if inspect.iscoroutinefunction(function) and not name.startswith("_")
}
