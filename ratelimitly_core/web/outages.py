"""One line when the store stops deciding, and one when it decides again."""

from collections import deque
from collections.abc import Callable

from ..errors import NoDecision

# A store that loses a request now and then must not fill the log.
_MOST_OUTAGES, _WITHIN_MS = 3, 60_000
_EFFECTS = {
    "allow": "every request is served",
    "deny": "every limited request gets 503",
    "local": "each process keeps its own counts",
}


class OutageLog:
    def __init__(self, on_unavailable: object, warn: Callable[[str], None]) -> None:
        self._effect = "on_unavailable() decides"
        if isinstance(on_unavailable, str):
            self._effect = f"{_EFFECTS[on_unavailable]} (on_unavailable={on_unavailable!r})"
        self._warn = warn
        self._starts_ms: deque[float] = deque(maxlen=_MOST_OUTAGES)
        self._began_ms = 0.0
        self.is_ongoing = False

    def begin(self, error: NoDecision, now_ms: float) -> None:
        """An outage that is passed over is still told later, if it lasts."""
        starts_ms = self._starts_ms
        is_quiet = len(starts_ms) == _MOST_OUTAGES and now_ms < starts_ms[0] + _WITHIN_MS
        if not (self.is_ongoing or is_quiet):
            self.is_ongoing, self._began_ms = True, now_ms
            starts_ms.append(now_ms)
            self._warn(f"the store gives no decision, so {self._effect} until it does: {error}")

    def end(self, now_ms: float) -> None:
        if self.is_ongoing:
            self.is_ongoing = False
            seconds = max(0, now_ms - self._began_ms) / 1000
            self._warn(f"the store decides again, after an outage of {seconds:.1f} s")
