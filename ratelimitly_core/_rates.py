"""Rates as people write them: "100/second", "5 per minute", "50/250ms"."""

import re
from functools import lru_cache

from .checks import U32_MAX, BadValue

_UNITS = (
    ("week", 604_800_000, "w wk wks"),
    ("day", 86_400_000, "d"),
    ("hour", 3_600_000, "h hr hrs"),
    ("minute", 60_000, "m min mins"),
    ("second", 1000, "s sec secs"),
    ("millisecond", 1, "ms msec msecs"),
)
_UNIT_MS = {
    spelling: length_ms
    for name, length_ms, short_forms in _UNITS
    for spelling in (name, name + "s", *short_forms.split())
}
_UNCLEAR_UNITS = {
    **dict.fromkeys(("mo", "month", "months"), "months differ in length; write '30 days'"),
    **dict.fromkeys(("y", "yr", "year", "years"), "a window is at most 49 days"),
}
_MAX_TEXT_LENGTH = 100
_MAX_RATES = 16
_RATE = r"(\.?[0-9][0-9,._]*) ?(?:r|reqs?|requests?)? ?(?:/|per) ?([0-9.][0-9,._]*)? ?([a-z]*)"
# A comma after a digit groups thousands.
_BETWEEN_RATES = r"[;|]|(?<![0-9]),"
_WHOLE_NUMBER = r"[0-9]+(?:_[0-9]+)*|[1-9][0-9]{0,2}(?:,[0-9]{3})+"
# "1.500" is one and a half to some readers, and fifteen hundred to others.
_DECIMAL_OR_GROUPED = r"[1-9][0-9]{0,2}\.[0-9]{3}"


@lru_cache(maxsize=256)
def parse_rate(text: str, tokens_per_unit: int) -> tuple[int, int]:
    """Return the number of tokens and the window in milliseconds."""
    if len(text) > _MAX_TEXT_LENGTH:
        raise BadValue(f"rate must be at most {_MAX_TEXT_LENGTH} characters, like '100/second'")
    try:
        return _parse(" ".join(text.split()), tokens_per_unit)
    except ValueError as problem:
        raise BadValue(f"rate {text!r} can't be used: {problem}") from None


def split_rates(text: str) -> list[str]:
    """The single rates in a text such as "200 per day; 50 per hour"."""
    if len(text) > _MAX_RATES * _MAX_TEXT_LENGTH:
        raise BadValue(f"rates must be at most {_MAX_RATES * _MAX_TEXT_LENGTH:,} characters")
    rates = [rate for piece in re.split(_BETWEEN_RATES, text) if (rate := piece.strip())]
    if not 1 <= len(rates) <= _MAX_RATES:
        raise BadValue(
            f"rates must hold from 1 to {_MAX_RATES} rates, like '200 per day; 50 per hour', "
            f"not {len(rates)}"
        )
    return rates


def _parse(typed: str, tokens_per_unit: int) -> tuple[int, int]:
    text = typed.lower()
    match = re.fullmatch(_RATE, text)
    if match is None:
        if text.count("/") + text.count("per") > 1:
            raise ValueError("it holds more than one rate; use Limit.many, with ';' between them")
        raise ValueError("write a count and a window, like '100/second' or '5 per 10 minutes'")
    count_text, multiple_text, unit = match.groups()
    if unit == "m" and typed.endswith("M"):
        raise ValueError("a capital 'M' could mean minutes or months; write 'min', or '30 days'")
    if unit not in _UNIT_MS:
        cause = f"{unit!r} is not a unit" if unit else "the window has no unit"
        raise ValueError(_UNCLEAR_UNITS.get(unit, f"{cause}; use ms, s, min, hour, day or week"))
    count, window_ms = _whole_count(count_text, _window_ms(multiple_text or "1", _UNIT_MS[unit]))
    if count > U32_MAX * tokens_per_unit:
        raise ValueError(
            f"the count must be from 0 to {U32_MAX * tokens_per_unit:,}; for more, raise unit="
        )
    if 0 < count < tokens_per_unit:
        raise ValueError(f"the count is less than one unit of {tokens_per_unit:,}; lower unit=")
    if not 1 <= window_ms <= U32_MAX:
        raise ValueError(f"the window must be from 1 to {U32_MAX:,} ms (49 days)")
    return count, window_ms


def _whole_number(text: str) -> int:
    if not re.fullmatch(_WHOLE_NUMBER, text):
        raise ValueError(f"{text!r} is not a plain number; commas may only group thousands")
    return int(text.replace(",", ""))


def _fraction(text: str) -> tuple[int, int]:
    """A number's numerator and denominator."""
    if re.fullmatch(_DECIMAL_OR_GROUPED, text):
        raise ValueError(f"the '.' in {text!r} could mark decimals or thousands; avoid it")
    if not re.fullmatch(r"[0-9]*\.[0-9]+", text):
        return _whole_number(text), 1
    whole, _, decimals = text.partition(".")
    return int(whole + decimals), int("1" + "0" * len(decimals))


def _whole_count(text: str, window_ms: int) -> tuple[int, int]:
    """The same pace in whole tokens: 0.5 in a second is 1 in two, and 2.5 is 2 in 800 ms.

    Scaling the count up instead would let "0.333/s" grant 333 at once.
    """
    numerator, denominator = _fraction(text)
    if not numerator:
        return 0, window_ms
    count = max(1, numerator // denominator)
    return count, -(-window_ms * count * denominator // numerator)


def _window_ms(multiple: str, unit_ms: int) -> int:
    numerator, denominator = _fraction(multiple)
    window_ms, remainder = divmod(numerator * unit_ms, denominator)
    if remainder:
        raise ValueError("the window must be a whole number of milliseconds")
    return window_ms


def format_rate(count: int, window_ms: int) -> str:
    name, length_ms, _ = next(unit for unit in _UNITS if window_ms % unit[1] == 0)
    multiple = window_ms // length_ms
    return f"{count}/{name}" if multiple == 1 else f"{count}/{multiple} {name}s"
