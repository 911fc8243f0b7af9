"""Adding up the statistics of the engines that serve one client."""

from collections import Counter
from contextlib import suppress
from dataclasses import fields, replace

from ratelimitly_core import Statistics

_NOT_ADDED = ("dropped", "window", "endpoints")


def add_up(first: Statistics, *others: Statistics) -> Statistics:
    """`window` and `endpoints` stay those of `first`."""
    everyone = (first, *others)
    dropped: Counter[str] = Counter()
    for each in everyone:
        dropped.update(each.dropped)
    sums = {
        field.name: sum([getattr(each, field.name) for each in everyone])
        for field in fields(Statistics)
        if field.name not in _NOT_ADDED
    }
    return replace(first, dropped=type(first.dropped)(dropped), **sums)  # type: ignore[call-arg]


class Totals:
    """What engines that are gone have counted."""

    def __init__(self) -> None:
        self._kept: list[Statistics] = []

    def add(self, statistics: Statistics) -> None:
        # Only single calls touch the list, so threads that race here lose nothing.
        with suppress(IndexError):
            statistics = add_up(statistics, self._kept.pop())
        self._kept.append(statistics)

    def plus(self, first: Statistics, *others: Statistics) -> Statistics:
        return add_up(first, *others, *self._kept) if others or self._kept else first
