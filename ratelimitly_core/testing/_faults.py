"""Things that go wrong, as plain values. `Simulation` acts them out."""

from dataclasses import KW_ONLY, dataclass, fields
from math import inf, isfinite
from typing import Any, Literal, get_args

from ..checks import require_int, require_number

DatagramKind = Literal["request", "reply", "report"]


def require_time(field: str, value: object) -> float:
    if not isfinite(number := require_number(field, value, zero_allowed=True)):
        raise ValueError(f"{field} must be finite")
    return number


def require_probability(field: str, value: object) -> None:
    if require_number(field, value, zero_allowed=True) > 1:
        raise ValueError(f"{field} must be from 0 to 1, not {value}")


def short_repr(value: Any) -> str:
    """A dataclass without its defaults, so that a shrunk example shows only what matters."""
    ordered = sorted(fields(value), key=lambda each: each.name in ("after_ms", "for_ms"))
    shown = [
        f"{each.name}={getattr(value, each.name)!r}"
        for each in ordered
        if getattr(value, each.name) != each.default
    ]
    return f"{type(value).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False, kw_only=True)
class Fault:
    """The base of all faults.

    Most name a `replica` or a `client` by its index. Leave one out to mean all of them.

    `Drop`, `Delay`, `Duplicate`, `Reorder`, `Corrupt` and `FailSend` also pick datagrams by
    `kind`, which is "request", "reply" or "report". On each path between a client and a replica
    they let `skip` datagrams pass, and then affect the next `count`, each with `probability`.
    By default they affect all.

    Attributes:
        after_ms: How long after its injection it begins.
        for_ms: How long it lasts. The default is for ever.
    """

    after_ms: float = 0
    for_ms: float = inf

    def __post_init__(self) -> None:
        for name in ("after_ms", "jitter_ms", "gap_ms", "max_ms"):
            require_time(name, getattr(self, name, 0))
        require_number("for_ms", self.for_ms)
        for name in ("replica", "client", "count"):
            if (value := getattr(self, name, None)) is not None:
                require_int(name, value, 0)

    def __repr__(self) -> str:
        return short_repr(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # or hypothesis would print every field


@dataclass(frozen=True, repr=False)
class DatagramFault(Fault):
    """A fault that picks datagrams, as `Fault` describes."""

    kind: DatagramKind | None = None
    _: KW_ONLY
    replica: int | None = None
    client: int | None = None
    skip: int = 0
    count: int | None = None
    probability: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in (None, *get_args(DatagramKind)):
            raise ValueError(
                f"kind must be 'request', 'reply', 'report' or None, not {self.kind!r}"
            )
        require_int("skip", self.skip, 0)
        require_probability("probability", self.probability)


@dataclass(frozen=True, repr=False)
class Drop(DatagramFault):
    """Loses datagrams."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Delay(DatagramFault):
    """Holds datagrams up by `by_ms`, and by up to `jitter_ms` more."""

    by_ms: float
    jitter_ms: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_time("by_ms", self.by_ms)


@dataclass(frozen=True, repr=False, kw_only=True)
class Duplicate(DatagramFault):
    """Delivers datagrams twice, `gap_ms` apart."""

    gap_ms: float = 0


@dataclass(frozen=True, repr=False, kw_only=True)
class Reorder(DatagramFault):
    """Holds a datagram until the next one going the same way has passed it, or for `max_ms`."""

    max_ms: float = 50


@dataclass(frozen=True, repr=False)
class Corrupt(DatagramFault):
    """Flips a bit of datagrams, or cuts them short. A cookie key doesn't detect every flip."""


@dataclass(frozen=True, repr=False)
class FailSend(DatagramFault):
    """Makes the client's send raise `OSError`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind == "reply":
            raise ValueError("only a client's send can fail: use Drop for replies")


@dataclass(frozen=True, repr=False, kw_only=True)
class Partition(Fault):
    """Loses everything sent between `client` and `replica`; `None` means all of them."""

    replica: int | None = None
    client: int | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class Crash(Fault):
    """Takes `replica` down, or all of them. Each comes back empty, with a new and younger id."""

    replica: int | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class DnsFailure(Fault):
    """Makes lookups fail."""

    client: int | None = None


@dataclass(frozen=True, repr=False, kw_only=True)
class DnsChange(Fault):
    """Makes lookups list only `replicas`."""

    replicas: tuple[int, ...]
    client: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["replicas"] = tuple(require_int("replicas", n, 0) for n in self.replicas)


@dataclass(frozen=True, repr=False, kw_only=True)
class ClockSkew(Fault):
    """Sets a client's wall clock ahead by `by_ms`, or behind if that is negative."""

    by_ms: int
    client: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("by_ms", self.by_ms, -(10**12), 10**12)


@dataclass(frozen=True, repr=False, kw_only=True)
class Stall(Fault):
    """Freezes a client, as a long garbage collection would. Replies wait in its socket."""

    client: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.for_ms == inf:
            raise ValueError("a Stall needs a finite for_ms")
