"""The controls of the in-process store, which every `Client("memory://")` of a process shares."""

from ratelimitly_core.checks import require_number

from .._stores.memory import PROCESS

__all__ = ["advance", "reset"]

_LONGEST_ADVANCE_SECONDS = 10**9  # the clock must still tell milliseconds apart


def reset() -> None:
    """Empty every bucket and tracker. Calls that wait in `acquire` ask again."""
    PROCESS.return_tokens(PROCESS.empty, None)


def advance(seconds: float) -> None:
    """Put the store's clock forward, so that tokens return and latency samples expire.

    Calls that wait in `acquire` ask again. Their timeouts, like all other clocks, don't move.
    """
    if require_number("seconds", seconds, zero_allowed=True) > _LONGEST_ADVANCE_SECONDS:
        raise ValueError(
            f"seconds must be at most {_LONGEST_ADVANCE_SECONDS:,}: to empty the store, "
            "call reset()"
        )

    def skip_ahead() -> None:
        PROCESS.ahead_ms += seconds * 1000

    PROCESS.return_tokens(skip_ahead, None)
