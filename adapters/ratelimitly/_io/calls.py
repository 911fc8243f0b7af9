"""What a client hands to its driver, and what it gets back."""

from collections.abc import Callable, Sequence

from ratelimitly_core import (
    Complete,
    Engine,
    Guard,
    LatencyGuard,
    Limit,
    ResourceRequest,
    ServiceLatencyReport,
)
from ratelimitly_core.engine import Label, is_interrupt

from .runtime import Signal

# The arguments of `Engine.submit`, with the timeout in milliseconds last.
Request = tuple[
    Sequence[Limit | ResourceRequest] | None,
    Sequence[Guard | LatencyGuard] | None,
    Label,
    float | None,
]

# What begins a call: a request, or a function that gives the engine an input and returns a handle.
Start = Request | Callable[[Engine, float], int]


class Report:
    __slots__ = ("samples",)

    def __init__(self, samples: Sequence[ServiceLatencyReport] | None) -> None:
        self.samples = samples

    def __call__(self, engine: Engine, now_ms: float) -> int:
        return engine.report(self.samples, now_ms=now_ms)


def warm_up(engine: Engine, now_ms: float) -> int:
    return engine.warm_up(now_ms=now_ms)


def close_gracefully(engine: Engine, now_ms: float) -> int:
    return engine.close(now_ms=now_ms)


class Call:
    """One call under way. `signal` is set once it has its `outcome`."""

    __slots__ = ("handle", "outcome", "signal", "start")

    def __init__(self, start: Start, signal: Signal | None = None) -> None:
        self.start = start
        self.handle = 0
        self.outcome: Complete | None = None
        self.signal = signal


def is_refusal(error: BaseException) -> bool:
    """Whether the core refused some arguments, which leaves it as it was."""
    return isinstance(error, TypeError | ValueError) and not is_interrupt(error)
