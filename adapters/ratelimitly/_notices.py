"""Running the calls that the core owes to users' listeners."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from ratelimitly_core.engine import is_interrupt
from ratelimitly_core.flow import BreakerChange, State

from ._log import logger


def run_notices(notices: Iterable[Callable[[], object]]) -> None:
    """Call this with no lock held. A listener's error is logged, and changes nothing."""
    for notice in notices:
        if isinstance(notice, BreakerChange):
            _try_to_log(_log_change, notice)
        try:
            notice()
        except Exception as error:
            if is_interrupt(error):
                raise
            _try_to_log(
                logger.exception, "a flow-control listener raised an exception, which is ignored"
            )


def _try_to_log(log: Callable[[Any], None], what: object) -> None:
    """A broken log handler must cost no listener its call, and no caller its answer."""
    try:
        log(what)
    except Exception as error:
        if is_interrupt(error):
            raise


def _log_change(change: BreakerChange) -> None:
    # One warning for an outage, however many probes fail during it.
    level = logging.WARNING if change.old is State.CLOSED else logging.INFO
    old, new = (state.value.replace("_", "-") for state in (change.old, change.new))
    logger.log(level, "a circuit breaker went from %s to %s", old, new)
