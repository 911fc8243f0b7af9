"""What a judge says of one request, and the headers that go with it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from ..decision import Decision
from .response import ResetHeaders, Response, count_headers, tightness

Outcome = Literal["exempt", "granted", "denied", "unavailable", "invalid"]


class TimedDecision(NamedTuple):
    """A decision on a request, and when it came. Where limiters stack, a request has several."""

    decision: Decision
    decided_ms: float
    now_ms: Callable[[], float]

    def left_of(self, wait_ms: float) -> float:
        return max(0, self.decided_ms + wait_ms - self.now_ms())


class Verdict:
    """A request may pass unless it has a `refusal`.

    `outcome` is what came of asking the servers. `fallback` is what `on_unavailable` then chose:
    "allow", "deny", "local" or "response". `decision` is the servers' or the stand-in's.
    `would_refuse` is true where shadow mode held a refusal back.
    """

    decision: Decision | None = None
    fallback: str | None = None
    refusal: Response | None = None
    would_refuse: bool = False

    # Whether the application wrote the refusal, so that a framework must send it as it is.
    _is_custom = False
    _decisions: Sequence[TimedDecision] = ()
    _reset_headers: Sequence[ResetHeaders] = ()
    _rate_headers = False
    _unix_ms: Callable[[], float]
    # Reports the request's latency to its guards, given whether it failed.
    _report: Callable[[bool], None] | None = None

    def __init__(self, outcome: Outcome) -> None:
        self.outcome: Outcome = outcome

    @property
    def is_timing(self) -> bool:
        """Whether guards wait for the judge's `finish`."""
        return self._report is not None

    def headers(self, present: Iterable[str] = ()) -> dict[str, str]:
        """The headers for the response, apart from those whose names are `present` in it.

        Ask when the response starts: they show the tightest limit of all the request's judges.
        """
        headers = self._describe_tightest() if self.refusal is None else self.refusal.headers
        taken = {name.lower() for name in present} if headers else ()
        return {name: value for name, value in headers.items() if name.lower() not in taken}

    def _describe_tightest(self) -> dict[str, str]:
        candidates = [(each, it) for it in self._decisions for each in it.decision.limits]
        if not candidates:
            return {}
        outcome, timed = min(candidates, key=lambda candidate: tightness(candidate[0]))
        headers = count_headers(outcome) if self._rate_headers else {}
        if self._reset_headers:
            # After a denial the reset is the same moment as Retry-After.
            wait_ms = None if outcome.passed else longest_wait_ms(self._decisions)
            reset_ms = (
                timed.left_of(outcome.reset_after * 1000) if wait_ms is None else max(1, wait_ms)
            )
            for style in self._reset_headers:
                headers |= style(outcome, reset_ms, self._unix_ms())
        return headers

    def __repr__(self) -> str:
        status = "" if self.refusal is None else f", refused with {self.refusal.status}"
        return f"<Verdict {self.outcome}{status}>"


def longest_wait_ms(decisions: Iterable[TimedDecision]) -> float | None:
    """A retry must also pass the limiters that granted this request, perhaps their last token."""
    longest_ms = 0.0
    for timed in decisions:
        if (wait_ms := timed.decision._repeat_ms()) is None:
            return None
        longest_ms = max(longest_ms, timed.left_of(wait_ms))
    return longest_ms
