"""What an application asks for: `Limit` and `Guard`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from struct import Struct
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
_pack_part_start = Struct("<BI").pack


@dataclass(frozen=True, init=False, repr=False)
class Limit:
    """A named rate, such as `Limit("checkout", "100/second")`.

    It names a bucket in the store. A token that is taken from the bucket returns one window later.
    Limits with the same name and rate share their bucket, in every process that uses the store, so
    changing the rate starts a fresh one. A limit is immutable, and its methods return new ones.

    Args:
        name: Any text that tells this limit from your others.
        rate: A count and a window, such as `"100/second"`, `"5 per 10 minutes"` or `"50/250ms"`.
            The units run from milliseconds to weeks, and a window is at most 49 days. A count of
            0 denies everything. A fraction keeps its pace: `"0.5/second"` is 1 in 2 seconds.
        unit: How many tokens the store counts as one. A cost is at most 65,535 units, so
            `unit=100` allows costs up to 6,553,500. The count rounds down to whole units, and each
            cost rounds up.

    Attributes:
        name: The name, as it was given.
        unit: The unit, as it was given.
        window_size_ms: The length of the window.
        rate_limit: The count, in units. `capacity` has it in tokens.
        tokens_requested: The cost, in units. `tokens` has it in tokens.
        bucket_id: The 16 bytes that name the bucket in the store.

    Raises:
        ValueError: The rate can't be read or is out of range.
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
        counts once, or each request would be charged twice. Pass them on with `*`.

        Args:
            name: The name of them all.
            rates: Up to 16 rates, with `;`, `|` or `,` between them.
            unit: As for `Limit`.
        """
        if not isinstance(rates, str):
            raise TypeError(
                f"rates must be a str like '200 per day; 50 per hour', not {type(rates).__name__}"
            )
        with _as_bad_limit():
            return tuple(dict.fromkeys(cls(name, rate, unit=unit) for rate in split_rates(rates)))

    @property
    def rate(self) -> str:
        """The rate in a standard spelling, such as `"5/10 minutes"`."""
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

        A part counts as its text, so `42` and `"42"` are the same user. `per(a, b)` is the same as
        `per(a).per(b)`. No part can imitate another's bucket, and none appears in the `repr`.

        For other languages: each part adds to the bucket's name the byte 0xFF, which UTF-8 never
        contains, then the part's length as a little-endian u32, and then its bytes.

        Args:
            *parts: One or more values, each a `str`, `bytes`, `int` or `UUID`.

        Raises:
            TypeError: There is no part, or one of another type, such as `None`.
        """
        if len(parts) == 1 and type(part := parts[0]) is str:
            data = part.encode("utf-8", "surrogatepass")
            return self._in_bucket(self._bucket_name + _pack_part_start(0xFF, len(data)) + data)
        _check_part_count(len(parts))
        pieces = [_pack_part_start(0xFF, len(data)) + data for data in map(_encode, parts)]
        return self._in_bucket(b"".join([self._bucket_name, *pieces]))

    def with_suffix(self, suffix: str | int | UUID) -> Limit:
        """The same rate in the bucket whose name is this one's with `suffix` added as plain text.

        That is how the Express, Spring and nginx integrations name a user's bucket. Unlike a part
        of `per`, a suffix can spell another limit's name: "rl:" and "a" is the bucket "rl:a".
        So use it only to share buckets with those.

        Raises:
            ValueError: This limit came from `per`.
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
        """The same bucket, asking for `tokens` from it instead of 1.

        Args:
            tokens: A whole number, up to 65,535 times the `unit`. A cost of 0 reads the bucket
                without taking from it. One above the `capacity` is never granted.

        Raises:
            ValueError: It is negative or too large.
        """
        unit = self.unit
        if type(tokens) is not int or not 0 <= tokens <= U16_MAX * unit:
            _check_cost(tokens, unit)
        limit = _new(Limit)
        limit.__dict__.update(
            self.__dict__, tokens_requested=-(-tokens // unit), _rounded_up_by=-tokens % unit
        )
        return limit

    def paced(self, burst: int = 1) -> Limit:
        """The same rate in small windows, so that its tokens can't all be taken at once.

        `Limit("api", "600/minute").paced(burst=3)` is 3 tokens in 300 ms, which is never over 600
        in a minute. Only whole bursts count, so choose one that divides the count: 10 a second in
        bursts of 3 is 9 a second. The small window rounds up to a whole millisecond.

        The result has a bucket of its own. It keeps the cost, and `per` may come before or after.

        Args:
            burst: The most tokens that are granted at once, and so the largest cost. If it is the
                `capacity` or more, the limit stays as it is.

        Raises:
            ValueError: `burst` is less than one `unit`, or than the tokens of one millisecond.
        """
        with _as_bad_limit():
            least_units = max(1, -(-self.rate_limit // self.window_size_ms))
            if require_int("burst", burst, 1, U32_MAX * self.unit) < least_units * self.unit:
                raise BadValue(
                    f"burst must be at least {least_units * self.unit:,} for {self!r}, as a "
                    "window holds whole units and lasts a millisecond or more"
                )
        rate_limit = burst // self.unit
        if rate_limit >= self.rate_limit:
            return self
        window_size_ms = -(-self.window_size_ms // (self.rate_limit // rate_limit))
        limit = _new(Limit)
        limit.__dict__.update(self.__dict__, rate_limit=rate_limit, window_size_ms=window_size_ms)
        return limit._in_bucket(self._bucket_name)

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

    Pass it to a client beside the limits. Its tracker gets samples from the client's `admit` and
    `report`, in every process that uses the store. The latency is the lowest of the live samples,
    so a guard fails only when they are all slow, and passes again as they expire.

    The name and the keyword settings make the tracker's id, so changing one starts a fresh tracker.
    Guards that differ only in `threshold_ms` share one.

    Args:
        name: Any text that names the backend.
        threshold_ms: The latency at which the guard fails, in whole milliseconds.
        ttl_ms: How long a sample lives.
        max_samples: How many of the newest samples the tracker keeps.
        min_sample_threshold: With fewer live samples than this, the guard passes.

    Attributes:
        latency_tracker_id: The 16 bytes that name the tracker in the store.

    Raises:
        ValueError: A number is out of range.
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
        """One measurement for this guard's tracker, to pass to a client's `report_latency`.

        The client's `report` does both in one call.

        Args:
            latency_ms: How long the backend took. It rounds down to a whole millisecond.
        """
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
