"""What a request is held to."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..limits import Guard, Limit

ChargeIf = Callable[[int], object]

_LONGEST_LABEL_BYTES = 128


@dataclass(frozen=True, init=False)
class Check:
    """The limits and guards for one request, with their options.

    Args:
        limits: They are granted and charged together, or not at all.
        label: Names the request in the log and in the service's metrics. It is cut to 128 bytes
            of UTF-8, so one made from a request can't fail the check.
        charge_if: A function of the response's status. The tokens are taken before the work, and
            given back unless it returns true. The service can't do that.
    """

    limits: tuple[Limit | Guard, ...]
    label: str | None
    charge_if: ChargeIf | None

    def __init__(
        self, *limits: Limit | Guard, label: str | None = None, charge_if: ChargeIf | None = None
    ) -> None:
        for item in limits:
            if not isinstance(item, (Limit, Guard)):
                raise TypeError(
                    f"limits must each be a Limit or a Guard, not {type(item).__name__}"
                )
        if isinstance(label, str):
            label = label.encode(errors="replace")[:_LONGEST_LABEL_BYTES].decode(errors="ignore")
        elif label is not None:
            raise TypeError(f"label must be a str, not {type(label).__name__}")
        if charge_if is not None:
            require_charge_if(charge_if)
        self.__dict__.update(limits=limits, label=label, charge_if=charge_if)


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


def require_charge_if(charge_if: object) -> None:
    if charge_if is not None and (
        not callable(charge_if) or inspect.iscoroutinefunction(charge_if)
    ):
        raise TypeError("charge_if must be a plain function, like `lambda status: status == 401`")
