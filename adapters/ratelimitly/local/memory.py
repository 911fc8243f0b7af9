"""The controls of the in-process store, which every `Client("memory://")` of a process shares."""

from .._memory.store import STORE

__all__ = ["advance", "reset"]


def reset() -> None:
    """Empty every bucket and tracker, and drop all debts. Calls waiting in `acquire` ask again."""
    STORE.reset()


def advance(seconds: float) -> None:
    """Put the store's clock forward, so that tokens return and latency samples expire.

    Calls that wait in `acquire` ask again. Their timeouts, like all other clocks, don't move.
    """
    STORE.advance(seconds)
