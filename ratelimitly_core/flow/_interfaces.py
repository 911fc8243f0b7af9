"""What strategies, scalers and metrics sinks implement, and the values passed to them."""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar, cast, runtime_checkable

from . import _checks
from ._notices import CarriesNotices

# The maximum batch of a strategy that sets none.
ANY_SIZE = 2**31 - 1
DEFAULT_CEILING = 1_000_000
POLL_MS = 10

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RequestInfo(CarriesNotices):
    """A request that is about to start, with `batch_size` messages in it."""

    batch_size: int

    def __post_init__(self) -> None:
        _checks.integer("batch_size", self.batch_size, 0)


@dataclass(frozen=True, slots=True)
class ResultInfo(CarriesNotices):
    """How a request ended.

    `started_ms` is the `now_ms` at which it was registered. Without it a strategy has no
    latency to go by, and assumes that requests end in the order in which they began.
    `abandoned` marks a request whose caller gave up on it: its slot is freed, and nothing is
    concluded about the destination.
    """

    failed_messages: int
    batch_size: int
    started_ms: float | None = None
    abandoned: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _checks.integer("failed_messages", self.failed_messages, 0)
        _checks.integer("batch_size", self.batch_size, 0)
        _checks.in_order("failed_messages", self.failed_messages, "batch_size", self.batch_size)
        if self.started_ms is not None:
            _checks.number("started_ms", self.started_ms)

    @property
    def is_sample(self) -> bool:
        """Whether this says anything about the destination."""
        return self.batch_size > 0 and not self.abandoned

    def latency_ms(self, now_ms: float) -> float | None:
        """How long the request took if it ended at `now_ms`, or `None` without a start time."""
        return None if self.started_ms is None else max(0.0, now_ms - self.started_ms)


class PollTime(float):
    """A time to ask a strategy again, with no promise that its block ends then."""


@runtime_checkable
class BasicRateLimitingStrategy(Protocol):
    """Decides when the next request may start, and how large it may be: Flink's four methods.

    They are all that a strategy needs. While one without `ready_at_ms` blocks, it is asked again
    every 10 ms. Queries never change a decision, and strategies take no locks.
    """

    def register_in_flight_request(self, request: RequestInfo, now_ms: float) -> None:
        """Note that a request has started."""
        ...

    def register_completed_request(self, result: ResultInfo, now_ms: float) -> None:
        """Note that a request has ended. Raises `ValueError` if none of its size had started."""
        ...

    def should_block(self, request: RequestInfo, now_ms: float) -> bool:
        """Whether this request has to wait."""
        ...

    def get_max_batch_size(self, now_ms: float) -> int:
        """The largest batch worth asking about; 0 when every batch is blocked."""
        ...


@runtime_checkable
class RateLimitingStrategy(BasicRateLimitingStrategy, Protocol):
    """A strategy that also says when a block ends, as all of this package's do.

    When a batch within the maximum (or of 1, if the maximum is 0) is blocked, a request is in
    flight or `ready_at_ms` gives a time, so a caller always has something to wait for.
    """

    def ready_at_ms(self, request: RequestInfo, now_ms: float) -> float | None:
        """When waiting alone unblocks this request; `None` if it won't, or if it isn't blocked.

        A subclass that leaves this out is asked again every 10 ms.
        """
        return PollTime(now_ms + POLL_MS) if self.should_block(request, now_ms) else None


def ready_time(
    strategy: BasicRateLimitingStrategy, request: RequestInfo, now_ms: float
) -> float | None:
    """`ready_at_ms` for any strategy. One that lacks the method gets the protocol's default."""
    full = cast(RateLimitingStrategy, strategy)
    if hasattr(strategy, "ready_at_ms"):
        return full.ready_at_ms(request, now_ms)
    return RateLimitingStrategy.ready_at_ms(full, request, now_ms)


def checked_strategy(field: str, value: BasicRateLimitingStrategy) -> BasicRateLimitingStrategy:
    """Check an argument that should be a strategy, and return it."""
    if isinstance(value, type) or not isinstance(value, BasicRateLimitingStrategy):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(
            f"{field} must be a RateLimitingStrategy, not {found}: pass an object with "
            "register_in_flight_request, register_completed_request, should_block and "
            "get_max_batch_size"
        )
    return value


@runtime_checkable
class ScalingStrategy(Protocol[T]):
    """Moves a value up or down. A window's limit takes a `ScalingStrategy[int]`.

    Two members are optional. Strategies pass every latency to `record_latency(latency_ms)`, and
    start no higher than `ceiling`.
    """

    def scale_up(self, value: T) -> T: ...

    def scale_down(self, value: T) -> T: ...


@runtime_checkable
class FlowMetrics(Protocol):
    """Where `MetricsEnabledRateLimitingStrategy` sends its figures."""

    def increment(self, name: str) -> None:
        """Add one to a counter."""
        ...

    def set_gauge(self, name: str, value: float) -> None:
        """Replace a gauge's value."""
        ...

    def observe(self, name: str, value: float) -> None:
        """Add a value to a histogram."""
        ...
