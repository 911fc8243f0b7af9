"""Argument checks. Each returns its value, or raises an error that names the field."""

import math
from typing import TypeVar

T = TypeVar("T")

_LARGEST_FLOAT = int(1.7e308)
_LONGEST_SEQUENCE = 2**63 - 1


def integer(field: str, value: int, minimum: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{field} must be an integer, not {type(value).__name__}")
    if not minimum <= value <= _LARGEST_FLOAT:
        number(field, value)  # counts meet floats too, and such a value may be too long to print
        raise ValueError(f"{field} must be at least {minimum}, not {value}")
    return value


def length(field: str, value: int) -> int:
    if integer(field, value) > _LONGEST_SEQUENCE:
        raise ValueError(f"{field} must be at most {_LONGEST_SEQUENCE:,}")
    return value


def number(field: str, value: float) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{field} must be a number, not {type(value).__name__}")
    if isinstance(value, int) and abs(value) > _LARGEST_FLOAT:
        raise ValueError(f"{field} is too far from 0: a float holds at most 1.7e308")
    if not math.isfinite(value):
        raise ValueError(f"{field} must be finite, not {value}")
    return value


def positive(field: str, value: float) -> float:
    if number(field, value) <= 0:
        raise ValueError(f"{field} must be above 0, not {value}")
    return value


def not_negative(field: str, value: float) -> float:
    if number(field, value) < 0:
        raise ValueError(f"{field} must be 0 or more, not {value}")
    return value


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
