"""Running the calls that the core owes to users' listeners."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from ratelimitly_core.flow import BreakerChange, State

from ._log import logger


def run_notices(notices: Iterable[Callable[[], object]]) -> None:
    """Call this with no lock held. Neither a listener nor a log handler can change anything."""
    for notice in notices:
        if isinstance(notice, BreakerChange):
            with suppress(Exception):
                _log_change(notice)
        try:
            notice()
        except Exception:
            with suppress(Exception):
                logger.exception("a flow-control listener raised an exception, which is ignored")


def _log_change(change: BreakerChange) -> None:
    # One warning for an outage, however many probes fail during it.
    level = logging.WARNING if change.old is State.CLOSED else logging.INFO
    old, new = (state.value.replace("_", "-") for state in (change.old, change.new))
    logger.log(level, "a circuit breaker went from %s to %s", old, new)
