"""What a request is held to, and whose fault it is when that can't be worked out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

from ratelimitly_core import Guard, Limit
from ratelimitly_core.engine import is_interrupt

_LONGEST_LABEL_BYTES = 128


@dataclass(frozen=True, init=False)
class Check:
    """The limits and guards for one request, and its label in the service's metrics.

    A label is cut to 128 bytes of UTF-8, so one made from a request can't fail the check.
    """

    limits: tuple[Limit | Guard, ...]
    label: str | None

    def __init__(self, *limits: Limit | Guard, label: str | None = None) -> None:
        for item in limits:
            if not isinstance(item, (Limit, Guard)):
                raise TypeError(
                    f"limits must each be a Limit or a Guard, not {type(item).__name__}"
                )
        if isinstance(label, str):
            label = label.encode(errors="replace")[:_LONGEST_LABEL_BYTES].decode(errors="ignore")
        elif label is not None:
            raise TypeError(f"label must be a str, not {type(label).__name__}")
        self.__dict__.update(limits=limits, label=label)


Limits = Check | Limit | Guard | Sequence[Limit | Guard]


def as_check(limits: object) -> Check:
    if isinstance(limits, Check):
        return limits
    if isinstance(limits, (Limit, Guard)):
        return Check(limits)
    if isinstance(limits, Iterable) and not isinstance(limits, (str, bytes)):
        return Check(*limits)
    raise TypeError(
        "limits must be a list of limits and guards, a Check, or a function that returns one of "
        f"those or 'exempt', not {type(limits).__name__}"
    )


def is_exempt(chosen: object) -> bool:
    return isinstance(chosen, str) and chosen == "exempt"


def is_callers_fault(error: ValueError | OverflowError) -> bool:
    """Whether a callback's error came from the request, as that of `cost(int(header))` does.

    Names, rates and thresholds are the application's own.
    """
    return not is_interrupt(error) and not was_raised_in(
        error, Limit.__init__, Limit.many, Guard.__post_init__
    )


def was_raised_in(error: BaseException, *functions: Callable[..., Any]) -> bool:
    codes = [function.__code__ for function in functions]
    return any(frame.f_code in codes for frame, _ in walk_tb(error.__traceback__))
