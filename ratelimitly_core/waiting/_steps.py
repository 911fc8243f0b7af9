"""What the waiting room tells a waiter to do next."""

from dataclasses import dataclass

from ..decision import Decision


@dataclass(frozen=True, slots=True)
class Ask:
    """Send the request now, and then call `decided`, `undecided` or `leave`."""

    timeout_ms: float | None
    """What is left of the waiter's time, or `None` if the request needs no timeout of its own."""


@dataclass(frozen=True, slots=True)
class Sleep:
    """Call `next_step` again at `until_ms`, or as soon as `take_woken` names this waiter."""

    until_ms: float
    """It is infinite when only another waiter's progress can help."""


@dataclass(frozen=True, slots=True)
class GiveUp:
    """The time is up, and the waiter has left."""

    denial: Decision
    """A server's last denial of this waiter, or else of one that waited for the same thing."""


Step = Ask | Sleep | GiveUp
"""What `WaitingRoom.next_step` returns."""
