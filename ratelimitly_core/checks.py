"""Argument checks whose errors name the field and its allowed range.

The errors have classes of their own, because a signal handler can raise a plain `ValueError`.
"""

U16_MAX = 0xFFFF
U32_MAX = 0xFFFF_FFFF
U64_MAX = 0xFFFF_FFFF_FFFF_FFFF


class BadArgument(Exception):
    """An argument was refused before anything changed."""


class BadValue(BadArgument, ValueError):
    pass


class BadType(BadArgument, TypeError):
    pass


class BadLimit(BadValue):
    """A name, a rate or a threshold. An application writes those, and its callers don't."""


class BadCost(BadValue):
    pass


class RequestTooLarge(BadValue):
    pass


def require_int(field: str, value: object, lowest: int, highest: int = U32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise BadType(
            f"{field} must be an int from {lowest:,} to {highest:,}, not {type(value).__name__}"
        )
    if not lowest <= value <= highest:
        shown = f", not {value:,}" if value.bit_length() <= 128 else ""
        raise BadValue(f"{field} must be from {lowest:,} to {highest:,}{shown}")
    return value


def require_number(field: str, value: object, *, zero_allowed: bool = False) -> float:
    """Return a positive (or zero) number. Infinity passes; NaN does not.

    An int past 64 bits comes back as a float, so that no arithmetic on it can overflow.
    """
    if type(value) is float and value > 0.0:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise BadType(f"{field} must be a number, not {type(value).__name__}")
    if not (value >= 0 if zero_allowed else value > 0):
        raise BadValue(f"{field} must be {'0 or more' if zero_allowed else 'above 0'}")
    if isinstance(value, int) and value > U64_MAX:
        try:
            return float(value)
        except OverflowError:
            raise BadValue(f"{field} is too large: a float holds at most 1.7e308") from None
    return value


def require_bytes(field: str, value: object, length: int) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise BadType(f"{field} must be {length} bytes, not {type(value).__name__}")
    data = bytes(value)
    if len(data) != length:
        raise BadValue(f"{field} must be {length} bytes, not {len(data)}")
    return data


def text_or_bytes(field: str, value: object) -> bytes:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            raise BadValue(f"{field} has a lone surrogate, which UTF-8 can't encode") from None
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise BadType(f"{field} must be str or bytes, not {type(value).__name__}")
