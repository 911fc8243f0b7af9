"""Logging that an outage can't turn into a flood."""

import logging

logger = logging.getLogger("ratelimitly")

_QUIET_MS = 30_000


class Throttle:
    """Lets one message on each topic through every 30 seconds, and counts the rest."""

    def __init__(self) -> None:
        self._topics: dict[object, tuple[float, int]] = {}

    def admit(self, topic: object, message: str, now_ms: float) -> str | None:
        """The line to log, or `None` to stay quiet."""
        quiet_until_ms, skipped = self._topics.get(topic, (now_ms, 0))
        if now_ms < quiet_until_ms:
            self._topics[topic] = quiet_until_ms, skipped + 1
            return None
        self._topics[topic] = now_ms + _QUIET_MS, 0
        return (
            f"{message} ({skipped} more like this since the last message)" if skipped else message
        )
