"""Records and commands on their way from any thread to a writer's machine, without a lock."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from ._buffer import BufferedRecord
from ._writer import SinkWriterMachine


class SinkInbox:
    """Any thread appends to `items`. Only the machine's owner calls what takes them out."""

    def __init__(self, machine: SinkWriterMachine[Any]) -> None:
        self._machine = machine
        self.items: deque[BufferedRecord | Callable[[], object]] = deque()
        self.is_open = True  # an offer that was appended while this held will be taken
        self.is_sealed = False  # the last such offer has been taken
        # How many items the buffer has room for, and how many items or bytes call for a step.
        self.room = machine.room
        self.due_items: float = 1
        self.due_bytes: float = math.inf

    @property
    def has_work(self) -> bool:
        return bool(self.items) and getattr(self.items[0], "state", None) != "invited"

    def work_through(self) -> None:
        items, take = self.items, self._machine._take
        for _ in range(len(items)):
            item = items[0]
            if not isinstance(item, BufferedRecord):
                items.popleft()
                item()
                continue
            if item.state == "invited":
                return
            if item.state == "accepted" and not self.is_sealed:
                self.room -= 1
                take(item)
            items.popleft()

    def shut(self) -> None:
        if self.is_open:
            self.is_open, self.room = False, 0
            self.items.append(self._seal)

    def _seal(self) -> None:
        self.is_sealed = True

    def records(self) -> list[Any]:
        """Those that are accepted, and have yet to reach the machine."""
        offers = [item for item in self.items.copy() if isinstance(item, BufferedRecord)]
        return (
            [] if self.is_sealed else [each.record for each in offers if each.state == "accepted"]
        )
