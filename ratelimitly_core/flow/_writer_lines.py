"""A writer's callers who wait for room or for a flush. Only the head of each line is looked at."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from ..steps import Signal
from ._buffer import BufferedRecord
from ._writer import SinkWriterMachine
from ._writer_inbox import SinkInbox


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


class SinkLines:
    """For the machine's owner, but for `join_writes`. `invites` is for callers that can cancel."""

    def __init__(self, machine: SinkWriterMachine[Any], inbox: SinkInbox, *, invites: bool) -> None:
        self._machine = machine
        self._inbox = inbox
        self._invites = invites
        self._joining: deque[tuple[SinkWaiter, BufferedRecord]] = deque()
        self._writes: OrderedDict[SinkWaiter, BufferedRecord] = OrderedDict()
        self._flushes: OrderedDict[SinkWaiter, int] = OrderedDict()

    def join_writes(self, waiter: SinkWaiter, offer: BufferedRecord) -> None:
        """For any thread. A command could be held up by an invitation, and so be overtaken."""
        self._joining.append((waiter, offer))

    def join_flushes(self, waiter: SinkWaiter) -> None:
        self._flushes[waiter] = self._machine.flush()

    def leave(self, waiter: SinkWaiter) -> None:
        self._writes.pop(waiter, None)
        self._flushes.pop(waiter, None)
        waiter.finish()

    def serve(self) -> None:
        machine, inbox = self._machine, self._inbox
        self._line_up()
        room = machine.room if inbox.is_open else 0
        while self._writes and (len(inbox.items) < room or not inbox.is_open):
            waiter, offer = self._writes.popitem(last=False)
            if inbox.is_open and offer.state == "waiting":
                offer.state = "invited" if self._invites else "accepted"
                inbox.items.append(offer)
            waiter.finish()
        # Only now, so that no newcomer gets the room that a waiter was owed.
        inbox.room = room
        inbox.due_items, inbox.due_bytes = machine.due_after
        while self._flushes and machine.is_flushed(next(iter(self._flushes.values()))):
            waiter, _ = self._flushes.popitem(last=False)
            waiter.is_served = True
            waiter.finish()

    def dismiss(self) -> None:
        self._line_up()
        for waiter in [*self._writes, *self._flushes]:
            self.leave(waiter)

    def _line_up(self) -> None:
        for _ in range(len(self._joining)):
            waiter, offer = self._joining.popleft()
            if not waiter.is_done:
                self._writes[waiter] = offer
