"""The checks that only flow control needs. Each returns its value, or names the field."""

from typing import TypeVar

from ..checks import require_int, require_number

T = TypeVar("T")

_LARGEST_FLOAT = 1.7e308
_LONGEST_SEQUENCE = 2**63 - 1


def integer(field: str, value: int, minimum: int = 1) -> int:
    return require_int(field, value, minimum, _LONGEST_SEQUENCE)


def number(field: str, value: float) -> float:
    """Of either sign, but finite."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{field} must be a number, not {type(value).__name__}")
    if not abs(value) <= _LARGEST_FLOAT:
        raise ValueError(f"{field} must be finite")
    return value


def positive(field: str, value: float) -> float:
    return require_number(field, number(field, value))


def not_negative(field: str, value: float) -> float:
    return require_number(field, number(field, value), zero_allowed=True)


def share(field: str, value: float) -> float:
    if not 0 <= number(field, value) <= 1:
        raise ValueError(f"{field} must be from 0 to 1, not {value}")
    return value


def shrinking_factor(field: str, value: float) -> float:
    if not 0 < number(field, value) < 1:
        raise ValueError(f"{field} must be above 0 and below 1, not {value}")
    return value


def in_order(low_field: str, low: float, high_field: str, high: float) -> None:
    if high < low:
        raise ValueError(f"{high_field} ({high}) must be at least {low_field} ({low})")


def function(field: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{field} must be callable, not {type(value).__name__}")
    return value


def instance(field: str, value: T, kind: type) -> T:
    # A class has every method of a protocol too, so isinstance alone would let it through.
    if isinstance(value, type) or not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{field} must be an instance of {kind.__name__}, not {found}")
    return value
