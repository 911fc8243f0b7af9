"""When to follow a server's advice to change the source port."""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf

_PORTS = range(49152, 65536)
_MIN_INTERVAL_MS = 1000


def steering_ports(current_port: int) -> Iterator[int]:
    """The ports to try for a `ChangePort`: ascending from the current one, and wrapping."""
    if current_port not in _PORTS:
        return iter(_PORTS)
    return chain(range(current_port + 1, _PORTS.stop), range(_PORTS.start, current_port))


class _PortChange:
    def __init__(self, at_ms: float) -> None:
        self.at_ms = at_ms


class SteeringPace:
    """When the port last changed. Engines that share their servers share this too."""

    def __init__(self) -> None:
        self.last_change = _PortChange(-inf)

    def take_turn(self, now_ms: float) -> bool:
        """Whether a change is due, and is the caller's. One `setdefault` settles a race."""
        last = self.last_change
        if now_ms < last.at_ms + _MIN_INTERVAL_MS:
            return False
        change = _PortChange(now_ms)
        self.last_change = winner = vars(last).setdefault("successor", change)
        return winner is change


class Steering:
    """Settled, then binding, then draining the old port, then settled again."""

    def __init__(self, enabled: bool, pace: SteeringPace) -> None:
        if not isinstance(enabled, bool):
            raise TypeError("steering must be True or False")
        self.pace = pace
        self.binding = False
        self.draining: set[int] = set()
        self._enabled = enabled

    def heeds_advice(self, now_ms: float) -> bool:
        """Whether the port is to change now."""
        if not self._enabled or self.binding or self.draining:
            return False
        self.binding = self.pace.take_turn(now_ms)
        return self.binding

    def bound(self, old_handles: Iterable[int], now_ms: float) -> None:
        """The bind is over; the old port is still needed for `old_handles`."""
        self.binding = False
        self.pace.last_change.at_ms = now_ms
        self.draining = set(old_handles)

    def reset(self) -> None:
        self.binding = False
        self.draining = set()

    def was_last_on_old_port(self, handle: int) -> bool:
        """While draining: a request is gone."""
        self.draining.discard(handle)
        return not self.draining
