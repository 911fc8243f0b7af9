"""What a client hands to its driver, and what it gets back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ratelimitly_core import Complete, Engine, ServiceLatencyReport, default_request_policy
from ratelimitly_core.arguments import Query
from ratelimitly_core.steps import Signal

from ..settings import Settings

# What begins a call: a request, or a function that gives the engine an input and returns a handle.
Start = Query | Callable[[Engine, float], int]

_FITS_ANY_KEY = default_request_policy(unit_ms=1)


def new_engine(settings: Settings, **changes: Any) -> Engine:
    """Drivers assign the client's policy later, so that an unfit one fails call by call."""
    sources = settings.sources
    make = sources.new_engine or partial(
        Engine, settings.auth_info, random_bytes=sources.random_bytes
    )
    engine: Engine = make(
        _FITS_ANY_KEY, dns_srv=settings.dns_srv, **settings.engine_options | changes
    )
    return engine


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


class DriverCall:
    """One call under way. `signal` is set once it has its `outcome`."""

    __slots__ = ("handle", "outcome", "signal", "start")

    def __init__(self, start: Start, signal: Signal | None = None) -> None:
        self.start = start
        self.handle = 0
        self.outcome: Complete | None = None
        self.signal = signal
