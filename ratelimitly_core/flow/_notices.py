"""Putting off a strategy's calls to its listeners until its caller is ready for them.

A gate or a writer marks each request and result with a list, and a strategy adds its notices to
that list instead of calling. The mark travels with the value, so it reaches a breaker at any depth,
inside a user's own wrapper too, and the strategy is unchanged for anyone who calls it directly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

Notice = Callable[[], object]


@dataclass(frozen=True, slots=True)
class LogNotice:
    """A notice with a line for the driver to log, since the core has no log."""

    text: str
    is_warning: bool = True

    def __call__(self) -> None:
        """A driver that logs nothing can run it like any other notice."""


class CarriesNotices:
    # A slot and not a field, so that equality, `repr`, `asdict` and copies never see it.
    __slots__ = ("_notices",)


Carrier = TypeVar("Carrier", bound=CarriesNotices)


def collecting(notices: list[Notice], carrier: Carrier) -> Carrier:
    """Make the notices about `carrier` go to `notices`."""
    object.__setattr__(carrier, "_notices", notices)
    return carrier


def notify(carrier: CarriesNotices, notice: Notice) -> None:
    notices = getattr(carrier, "_notices", None)
    if notices is None:
        notice()
    else:
        notices.append(notice)


def take(notices: list[Notice]) -> list[Notice]:
    """Empty the list in place, since carriers keep pointing to it."""
    taken, notices[:] = notices[:], []
    return taken
