"""Log lines that callers can cause, and must not be able to turn into a flood of warnings."""

import logging
from time import monotonic

from .._log import Throttle

logger = logging.getLogger("ratelimitly.web")


def log_sparingly(throttle: Throttle, topic: str, message: str) -> None:
    """It takes no lock: a race costs at most one more warning."""
    warning = throttle.admit(topic, message, monotonic() * 1000)
    logger.log(logging.WARNING if warning else logging.INFO, "%s", warning or message)
