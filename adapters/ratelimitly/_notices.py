"""Running the calls that the core owes to users' listeners and to the log."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from ratelimitly_core.flow import LogNotice

from ._log import logger


def run_notices(notices: Iterable[Callable[[], object]]) -> None:
    """Call this with no lock held. Neither a listener nor a log handler can change anything."""
    for notice in notices:
        try:
            if isinstance(notice, LogNotice):
                logger.log(logging.WARNING if notice.is_warning else logging.INFO, notice.text)
            else:
                notice()
        except Exception:
            with suppress(Exception):
                logger.exception("a flow-control listener raised an exception, which is ignored")
