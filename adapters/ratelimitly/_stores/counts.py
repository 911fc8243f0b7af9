"""The statistics of a store that has no engine to keep them."""

from itertools import count
from typing import Any

from ratelimitly_core import Statistics

_OUTCOMES = "granted", "denied", "shed", "timeouts", "failed", "cancelled"


class Counts:
    """Threads share it without a lock. Reading a count adds one too, which is taken off."""

    def __init__(self) -> None:
        names = *_OUTCOMES, "reports_sent", "reports_failed"
        self.add = {name: count().__next__ for name in names}
        self._add_reading = {name: count().__next__ for name in names}

    def statistics(self, **levels: int) -> Statistics:
        totals: Any = {name: add() - self._add_reading[name]() for name, add in self.add.items()}
        return Statistics(requests=sum(totals[each] for each in _OUTCOMES), **totals | levels)
