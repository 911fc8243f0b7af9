"""What a judge says of one request, and the headers that go with it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from ratelimitly_core import Decision, LimitOutcome
from ratelimitly_core.ledger import tightness

from ._books import Books
from ._response import ResetHeaders, Response, count_headers

Outcome = Literal["exempt", "granted", "denied", "unavailable", "invalid"]
Clock = Callable[[], float]
# A decision on a request, with what its judge knows of earlier grants. Where limiters stack, a
# request collects several.
Standing = tuple[Decision, Books, Clock]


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
    _standings: Sequence[Standing] = ()
    _reset_headers: Sequence[ResetHeaders] = ()
    _rate_headers = False
    # The client's open `admit` block, or the function that reports to the stand-in.
    _block: Any = None
    _report_locally: Callable[[bool], None] | None = None

    def __init__(self, outcome: Outcome) -> None:
        self.outcome: Outcome = outcome

    @property
    def is_timing(self) -> bool:
        """Whether guards wait for the judge's `finish`."""
        return self._block is not None or self._report_locally is not None

    def headers(self, present: Iterable[str] = ()) -> dict[str, str]:
        """The headers for the response, apart from those whose names are `present` in it.

        Ask when the response starts: they show the tightest limit of all the request's judges.
        """
        headers = self._describe_tightest() if self.refusal is None else self.refusal.headers
        taken = {name.lower() for name in present} if headers else ()
        return {name: value for name, value in headers.items() if name.lower() not in taken}

    def _describe_tightest(self) -> dict[str, str]:
        candidates = [(each, it) for it in self._standings for each in it[0].limits]
        if not candidates:
            return {}
        outcome, standing = min(candidates, key=lambda candidate: tightness(candidate[0]))
        headers = count_headers(outcome) if self._rate_headers else {}
        if self._reset_headers:
            # After a denial the reset is the same moment as Retry-After.
            wait_ms = None if outcome.passed else longest_wait_ms(self._standings)
            reset_ms = _reset_ms(standing, outcome) if wait_ms is None else max(1, wait_ms)
            for style in self._reset_headers:
                headers |= style(outcome, reset_ms)
        return headers

    def __repr__(self) -> str:
        status = "" if self.refusal is None else f", refused with {self.refusal.status}"
        return f"<Verdict {self.outcome}{status}>"


def longest_wait_ms(standings: Iterable[Standing]) -> float | None:
    """A retry must also pass the limiters that granted this request, perhaps their last token."""
    waits_ms = [_wait_ms(*standing) for standing in standings]
    return None if None in waits_ms else max(filter(None, waits_ms), default=0)


def _wait_ms(decision: Decision, books: Books, clock: Clock) -> float | None:
    now_ms = clock()
    return books.consult(lambda grants: grants.wait_ms(decision, now_ms=now_ms))


def _reset_ms(standing: Standing, outcome: LimitOutcome) -> float:
    decision, books, clock = standing
    now_ms = clock()
    return books.consult(lambda grants: grants.reset_ms(decision, outcome, now_ms=now_ms))
