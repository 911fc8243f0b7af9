"""Telling an exception that broke in from one that the called code raised."""

import inspect
from types import FrameType


def is_interrupt(error: BaseException) -> bool:
    """Whether a caught exception is Ctrl-C, a cancellation, or came from a signal handler.

    A handler can raise any type, such as `TimeoutError`, which is also an `OSError`. Code that
    catches a call's errors asks this first, and raises again if the answer is yes.
    """
    if not isinstance(error, Exception):
        return True
    entry = error.__traceback__
    while entry := entry and entry.tb_next:
        if _is_a_handler(entry.tb_frame):
            return True
    return False


def _is_a_handler(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts. An ordinary call passes no frame."""
    names, rest, _, values = inspect.getargvalues(frame)
    # A handler that has no use for its two arguments may have deleted them.
    if len(names) >= 2 and names[-1] not in values and names[-2] not in values:
        return True
    arguments = [values.get(name) for name in names]
    if rest is not None and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return FrameType in map(type, arguments)
