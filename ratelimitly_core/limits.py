"""What an application asks for: `Limit` and `Guard`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from ._rates import format_rate, parse_rate, split_rates
from ._values import ServiceLatencyReport
from .checks import (
    U16_MAX,
    U32_MAX,
    BadCost,
    BadLimit,
    BadValue,
    require_int,
    require_number,
    text_or_bytes,
)
from .identifiers import bucket_id, r_client_derive_latency_tracker_id

if TYPE_CHECKING:
    from uuid import UUID

__all__ = ["Guard", "Limit"]

_MAX_PARTS = 200_000
_new = object.__new__


@dataclass(frozen=True, init=False, repr=False)
class Limit:
    """A named rate, such as `Limit("checkout", "100/second")`.

    The rate is part of the bucket's id, so changing it starts a fresh bucket.

    With `unit=100` the servers count hundreds of tokens, which allows costs over 65,535. The rate
    rounds down and each cost rounds up. `rate_limit` and `tokens_requested` are what is sent, and
    `capacity` and `tokens` are the same two in the caller's own tokens.
    """

    name: str
    rate_limit: int
    window_size_ms: int
    tokens_requested: int
    bucket_id: bytes
    _bucket_name: bytes
    # These two have defaults so that limits which were pickled without them still load.
    unit: int = 1
    _rounded_up_by: int = 0

    def __init__(self, name: str, rate: str, *, unit: int = 1) -> None:
        with _as_bad_limit():
            bucket_name = _encode_name(name)
            if not isinstance(rate, str):
                raise TypeError(f"rate must be a str like '100/second', not {type(rate).__name__}")
            count, window_size_ms = parse_rate(rate, require_int("unit", unit, 1))
        rate_limit = count // unit
        self.__dict__.update(
            name=name,
            rate_limit=rate_limit,
            window_size_ms=window_size_ms,
            tokens_requested=1,
            bucket_id=bucket_id(bucket_name, window_size_ms, rate_limit),
            _bucket_name=bucket_name,
            unit=unit,
            _rounded_up_by=unit - 1,
        )

    @classmethod
    def many(cls, name: str, rates: str, *, unit: int = 1) -> tuple[Limit, ...]:
        """A limit for each rate in a text such as "200 per day; 50 per hour".

        They share the name, and their rates keep their buckets apart. A rate that is repeated
        counts once, or each request would be charged twice.
        """
        if not isinstance(rates, str):
            raise TypeError(
                f"rates must be a str like '200 per day; 50 per hour', not {type(rates).__name__}"
            )
        with _as_bad_limit():
            return tuple(dict.fromkeys(cls(name, rate, unit=unit) for rate in split_rates(rates)))

    @property
    def rate(self) -> str:
        """The rate in a standard spelling."""
        return format_rate(self.capacity, self.window_size_ms)

    @property
    def capacity(self) -> int:
        """The tokens that one window holds."""
        return self.rate_limit * self.unit

    @property
    def tokens(self) -> int:
        """The cost, as it was given to `cost`."""
        return self.tokens_requested * self.unit - self._rounded_up_by

    def per(self, *parts: str | bytes | int | UUID) -> Limit:
        """The same rate in a bucket of its own for `parts`, such as a user's id.

        Each part adds to the bucket's name: the byte 0xFF, the part's length as a little-endian
        u32, and its bytes. UTF-8 never contains 0xFF, so no part can imitate another name.
        """
        bucket_name: bytes | bytearray = self._bucket_name
        if len(parts) != 1:
            _check_part_count(len(parts))
            bucket_name = bytearray(bucket_name)  # or each part would copy all before it
        for part in parts:
            data = part.encode("utf-8", "surrogatepass") if type(part) is str else _encode(part)
            bucket_name += (len(data) << 8 | 0xFF).to_bytes(5, "little") + data
        if type(bucket_name) is not bytes:
            bucket_name = bytes(bucket_name)
        return self._in_bucket(bucket_name)

    def with_suffix(self, suffix: str | int | UUID) -> Limit:
        """The same rate in the bucket whose name is this one's with `suffix` added as plain text.

        That is how the Express, Spring and nginx integrations name a user's bucket. Unlike a part
        of `per`, a suffix can spell another limit's name: "rl:" and "a" is the bucket "rl:a".
        """
        if isinstance(suffix, bytes):  # which could imitate a part of `per`
            raise TypeError("a suffix must be str, int or UUID, not bytes: decode it")
        if b"\xff" in self._bucket_name:
            raise ValueError("a name made by per() is not text, so it can't take a suffix")
        data = _encode(suffix, "a suffix must be str, int or UUID")
        return self._in_bucket(self._bucket_name + data)

    def _in_bucket(self, bucket_name: bytes) -> Limit:
        limit = _new(Limit)
        fields = limit.__dict__
        fields.update(self.__dict__)
        fields["_bucket_name"] = bucket_name
        fields["bucket_id"] = bucket_id(bucket_name, self.window_size_ms, self.rate_limit)
        return limit

    def cost(self, tokens: int) -> Limit:
        """The same bucket, asking for `tokens` from it. A cost of 0 reads without consuming."""
        unit = self.unit
        if type(tokens) is not int or not 0 <= tokens <= U16_MAX * unit:
            _check_cost(tokens, unit)
        limit = _new(Limit)
        limit.__dict__.update(
            self.__dict__, tokens_requested=-(-tokens // unit), _rounded_up_by=-tokens % unit
        )
        return limit

    def __repr__(self) -> str:
        # Parts and suffixes stay out: they are users' text, and can be API keys.
        text, has_parts, _ = self._bucket_name.partition(b"\xff")
        suffix = "" if text == self.name.encode() else ".with_suffix(...)"
        per = ".per(...)" if has_parts else ""
        cost = "" if self.tokens == 1 else f".cost({self.tokens})"
        unit = "" if self.unit == 1 else f", unit={self.unit}"
        return f"Limit({self.name!r}, {self.rate!r}{unit}){suffix}{per}{cost}"


@dataclass(frozen=True)
class Guard:
    """Lets requests through only while a backend's reported latency is below `threshold_ms`.

    The keyword settings are part of the tracker's id, so changing one starts a fresh tracker.
    """

    name: str
    threshold_ms: int
    _: KW_ONLY
    ttl_ms: int = field(default=10_000, repr=False)
    max_samples: int = field(default=100, repr=False)
    min_sample_threshold: int = field(default=5, repr=False)
    latency_tracker_id: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        with _as_bad_limit():
            require_int("threshold_ms", self.threshold_ms, 1)
            self.__dict__["latency_tracker_id"] = r_client_derive_latency_tracker_id(
                _encode_name(self.name),
                require_int("ttl_ms", self.ttl_ms, 1),
                require_int("max_samples", self.max_samples, 1),
                require_int("min_sample_threshold", self.min_sample_threshold, 0),
            )

    def sample(self, latency_ms: float) -> ServiceLatencyReport:
        """One measurement for this guard's tracker."""
        if isinstance(latency_ms, int) and latency_ms > U32_MAX:
            latency_ms = U32_MAX  # it may be too large for a float
        require_number("latency_ms", latency_ms, zero_allowed=True)
        # Rounding down keeps "below the threshold" exact.
        return ServiceLatencyReport(
            self.latency_tracker_id,
            int(min(latency_ms, U32_MAX)),
            self.ttl_ms,
            self.max_samples,
            self.min_sample_threshold,
        )


@contextmanager
def _as_bad_limit() -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise BadLimit(str(error)) from None


def _encode_name(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not {type(name).__name__}")
    return text_or_bytes("name", name)


def _check_cost(tokens: int, unit: int) -> None:
    try:
        require_int("cost", tokens, 0, U16_MAX * unit)
    except BadValue as error:
        advice = "to give tokens back, pass the true cost to settle()"
        if tokens > 0:
            larger_unit = 10 ** len(str(min(tokens - 1, U32_MAX * U16_MAX) // U16_MAX))
            advice = f"for larger costs, count in larger units, as Limit(..., unit={larger_unit})"
        raise BadCost(f"{error}: {advice}") from None


def _check_part_count(count: int) -> None:
    if not count:
        raise TypeError("per() needs at least one part, such as a user's id")
    if count > _MAX_PARTS:
        raise ValueError(
            f"per() takes at most {_MAX_PARTS:,} parts, not {count:,}: "
            "pass a long text as one part, without *"
        )


def _encode(
    part: object, rule: str = "each part of per() must be str, bytes, int or UUID"
) -> bytes:
    if isinstance(part, int) and not isinstance(part, bool):
        return b"%d" % part
    if isinstance(part, str):
        return part.encode("utf-8", "surrogatepass")
    if isinstance(part, bytes):
        return part
    from uuid import UUID  # slow to import, and loaded already if the part is one

    if isinstance(part, UUID):
        return str(part).encode()
    raise TypeError(f"{rule}, not {type(part).__name__}")
