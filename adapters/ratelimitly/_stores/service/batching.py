"""Sending in groups the calls that a crowd makes just after it has been woken.

That spares each call a pass over the engine's events, and wakes the server less often.
"""

_CROWD = 16
_GROUP_SIZE = 32


class Batching:
    def __init__(self, enabled: bool) -> None:
        self.is_on = False
        self._enabled = enabled
        self._held = 0

    def starts_for(self, woken: int) -> bool:
        """Whether this many callers, woken at once, start it. The driver must then `stop` it."""
        if self.is_on or not self._enabled or woken < _CROWD:
            return False
        self.is_on = True
        return True

    def holds_call(self) -> bool:
        """While it is on: whether a new call waits for others, or completes a group."""
        self._held = (self._held + 1) % _GROUP_SIZE
        return self._held > 0

    def stop(self) -> None:
        self.is_on = False
        self._held = 0
