"""The one rule for a caller that has chosen what to do without a decision."""

from typing import Literal, get_args

from .errors import ClientClosed, NoDecision

OnNoDecision = Literal["wait", "send", "fail"]

RETRY_PAUSE_MS = 250
"""How long "wait" waits before it asks again."""


def require_choice(choice: OnNoDecision, allowed: tuple[str, ...] = get_args(OnNoDecision)) -> None:
    if choice not in allowed:
        *others, last = map(repr, allowed)
        raise ValueError(f"on_no_decision must be {', '.join(others)} or {last}, not {choice!r}")


def what_follows(error: BaseException, choice: OnNoDecision) -> OnNoDecision:
    """Only an outage can pass. A closed client never answers again, and other errors are faults."""
    is_outage = isinstance(error, NoDecision) and not isinstance(error, ClientClosed)
    return choice if is_outage else "fail"
