"""What a request is held to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..limits import Guard, Limit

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
