"""Records and commands on their way from any thread to a writer's machine, and callers who wait."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..steps import Signal
from ._buffer import BufferedRecord
from ._writer import SinkWriterMachine


@dataclass(slots=True, eq=False)
class SinkWaiter:
    """A caller's wait. It puts a new signal here before each look at `is_done`."""

    signal: Signal | None = None
    is_done: bool = False
    is_served: bool = False

    def finish(self) -> None:
        self.is_done = True
        if self.signal is not None:
            self.signal.set()


class SinkInbox:
    """Any thread appends to `items` and `joining`. The methods are for the machine's owner.

    Callers wait in one line for room, and in another for a flush. Only the head of each is looked
    at. `invites` is for callers that can be cancelled.
    """

    def __init__(self, machine: SinkWriterMachine[Any], *, invites: bool) -> None:
        self._machine = machine
        self._invites = invites
        self.items: deque[BufferedRecord | Callable[[], object]] = deque()
        # Writes that must wait. A command could be held up by an invitation, and so be overtaken.
        self.joining: deque[tuple[SinkWaiter, BufferedRecord]] = deque()
        self._writes: OrderedDict[SinkWaiter, BufferedRecord] = OrderedDict()
        self._flushes: OrderedDict[SinkWaiter, int] = OrderedDict()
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
        return [each.record for each in offers if each.state == "accepted" and not self.is_sealed]

    def join_flushes(self, waiter: SinkWaiter) -> None:
        self._flushes[waiter] = self._machine.flush()

    def leave(self, waiter: SinkWaiter) -> None:
        self._writes.pop(waiter, None)
        self._flushes.pop(waiter, None)
        waiter.finish()

    def serve(self) -> None:
        """Give out the room that there is, and end the flushes that are complete."""
        machine = self._machine
        self._line_up()
        room = machine.room if self.is_open else 0
        while self._writes and (len(self.items) < room or not self.is_open):
            waiter, offer = self._writes.popitem(last=False)
            if self.is_open and offer.state == "waiting":
                offer.state = "invited" if self._invites else "accepted"
                self.items.append(offer)
            waiter.finish()
        # Only now, so that no newcomer gets the room that a waiter was owed.
        self.room = room
        self.due_items, self.due_bytes = machine.due_after
        while self._flushes and machine.is_flushed(next(iter(self._flushes.values()))):
            waiter, _ = self._flushes.popitem(last=False)
            waiter.is_served = True
            waiter.finish()

    def dismiss(self) -> None:
        """End every wait, unserved."""
        self._line_up()
        for waiter in [*self._writes, *self._flushes]:
            self.leave(waiter)

    def _line_up(self) -> None:
        for _ in range(len(self.joining)):
            waiter, offer = self.joining.popleft()
            if not waiter.is_done:
                self._writes[waiter] = offer
