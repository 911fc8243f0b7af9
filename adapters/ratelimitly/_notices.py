"""Running the calls that the core owes to users' listeners."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ._log import logger


def run_notices(notices: Iterable[Callable[[], object]]) -> None:
    """Call this with no lock held. A listener's error is logged, and changes nothing."""
    for notice in notices:
        try:
            notice()
        except Exception:
            with suppress(Exception):  # the log handler may be what raised
                logger.exception("a flow-control listener raised an exception, which is ignored")
