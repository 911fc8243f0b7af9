"""When to follow a server's advice to change the source port."""

from collections.abc import Iterator
from itertools import chain
from math import inf

_PORTS = range(49152, 65536)
_MIN_INTERVAL_MS = 1000


def steering_ports(current_port: int) -> Iterator[int]:
    """The ports to try for a `ChangePort`: ascending from the current one, and wrapping."""
    if current_port not in _PORTS:
        return iter(_PORTS)
    return chain(range(current_port + 1, _PORTS.stop), range(_PORTS.start, current_port))


class Steering:
    """Settled, then binding, then draining the old port, then settled again."""

    def __init__(self, enabled: bool) -> None:
        self.heed_advice_at_ms = -inf if enabled else inf
        self.binding = False
        self.draining = 0
        self._last_old_handle = 0
        self._changed_ms = -inf

    def begin(self) -> None:
        self.heed_advice_at_ms = inf
        self.binding = True

    def bound(self, old_handles: list[int], now_ms: float) -> None:
        """The bind is over; the old port is still needed for `old_handles`."""
        self.binding = False
        self._changed_ms = now_ms
        self._last_old_handle = max(old_handles, default=0)
        self.draining = len(old_handles)
        self._settle_if_drained()

    def request_ended(self, handle: int) -> bool:
        """While draining: whether this was the last request that needed the old port."""
        # Requests are first sent in the order of their handles.
        if handle <= self._last_old_handle:
            self.draining -= 1
            self._settle_if_drained()
        return not self.draining

    def _settle_if_drained(self) -> None:
        if not self.draining:
            self.heed_advice_at_ms = self._changed_ms + _MIN_INTERVAL_MS
