"""What a judge says of one request, and the headers that go with it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..decision import Decision, LimitOutcome
from ..limits import Limit
from .check import ChargeIf
from .request import Request
from .response import RateStatus, ResetHeaders, Response, count_headers, room_left

Outcome = Literal["exempt", "granted", "denied", "unavailable", "invalid"]


class RequestDecision:
    """A decision on a request, and what is still to be done about its tokens.

    Where limits stack, a request has several. Its scope or environ holds them, so they don't
    refer to the request: that cycle would keep it alive until the collector runs.
    """

    # By bucket: the function of the response's status that says whether its tokens stay taken.
    conditions: Mapping[bytes, ChargeIf] = {}
    to_reset: Sequence[Limit] = ()
    refunded: Sequence[Limit] = ()
    emptied: Sequence[Limit] = ()
    is_local = False

    def __init__(self, decision: Decision, decided_ms: float, judging: Any) -> None:
        self.decision = decision
        self.decided_ms = decided_ms
        self.judging = judging

    def give_back(self) -> None:
        """Have all of a grant refunded, whatever the response's status."""
        if self.decision and self.judging.can_refund:
            self.conditions = {each.bucket_id: _never for each in self.decision._limits}

    def left_of(self, wait_ms: float) -> float:
        now_ms: float = self.judging.now_ms()
        return max(0, self.decided_ms + wait_ms - now_ms)

    def outcomes(self) -> Sequence[LimitOutcome]:
        """As they are after its refunds and resets."""
        return [self._as_settled(each) for each in self.decision.limits]

    def _as_settled(self, outcome: LimitOutcome) -> LimitOutcome:
        limit = outcome.limit
        if limit in self.emptied:
            return replace(outcome, used=0, reset_after=0)
        if limit not in self.refunded:
            return outcome
        used = outcome.used - limit.tokens_requested * limit.unit
        return replace(outcome, used=used, reset_after=outcome.reset_after if used else 0)


@dataclass(frozen=True)
class HeaderStyles:
    """The rate headers that a judge sends."""

    counts: bool
    resets: Sequence[ResetHeaders]
    unix_ms: Callable[[], float]

    def describe(
        self, decisions: Sequence[RequestDecision], wait_ms: float | None
    ) -> dict[str, str]:
        """After a denial the reset is `wait_ms`, so that it agrees with Retry-After."""
        candidates = [(outcome, each) for each in decisions for outcome in each.outcomes()]
        if not candidates:
            return {}
        tightest, its = min(candidates, key=lambda candidate: room_left(candidate[0]))
        headers = count_headers(tightest) if self.counts else {}
        if self.resets:
            reset_ms = its.left_of(tightest.reset_after * 1000) if wait_ms is None else wait_ms
            outcomes = [outcome for outcome, _ in candidates]
            status = RateStatus(tightest, outcomes, reset_ms, self.unix_ms())
            for style in self.resets:
                headers |= style(status)
        return headers


class Verdict:
    """What a judge says of one request. It may pass unless it has a `refusal`.

    Attributes:
        request: The `Request`. Its `native` is the framework's own, which knows the user.
        route: The route's name in an integration. Otherwise the check's label, or `None`.
        outcome: "granted" or "denied" by the store, or "unavailable" if it gave no decision.
            "exempt" if it was not asked, and "invalid" if no limits could be made of the request.
        fallback: What `on_unavailable` chose: "allow", "deny", "local" or "response".
        decision: The store's `Decision` or the local one, or `None`.
        refusal: The `Response` to send instead of doing the work, or `None`.
        would_refuse: Whether shadow mode held a refusal back.
    """

    outcome: Outcome = "exempt"
    decision: Decision | None = None
    fallback: str | None = None
    refusal: Response | None = None
    would_refuse: bool = False

    # Whether the application wrote the refusal, so that a framework must send it as it is.
    _is_custom = False
    # Whether its response has anything to do, short of a `reset` that is yet to come.
    _needs_response = False
    _own: RequestDecision | None = None
    # Those of all the request's judges, and how to describe them, if this one sends headers.
    _decisions: Sequence[RequestDecision] = ()
    _styles: HeaderStyles | None = None
    # Reports the request's latency to its guards, given whether it failed.
    _report: Callable[[bool], None] | None = None

    def __init__(self, request: Request, route: str | None = None) -> None:
        self.request = request
        self.route = route

    @property
    def is_timing(self) -> bool:
        """Whether guards wait for the judge's `finish`."""
        return self._report is not None

    @property
    def _is_unfinished(self) -> bool:
        own = self._own
        return bool(self._report or (own and (own.conditions or own.to_reset)))

    def _stop_timing(self, status: int | None) -> None:
        report, self._report = self._report, None
        if report is not None:
            # A quick 404 or 401 says as little for the backend's health as a quick crash does.
            report(status is None or status >= 400)

    def headers(self, present: Iterable[str] = ()) -> dict[str, str]:
        """The headers for the response, apart from those whose names are `present` in it.

        Ask when the response starts: they show the tightest limit of all the request's judges.
        """
        if self.refusal is not None:
            headers = dict(self.refusal.headers)
        elif self._styles is not None:
            decisions = enforced(self._decisions)
            is_denied = not all(each.decision for each in decisions)
            headers = self._styles.describe(
                decisions, longest_wait_ms(decisions) if is_denied else None
            )
        else:
            return {}
        taken = {name.lower() for name in present}
        return {name: value for name, value in headers.items() if name.lower() not in taken}

    def __repr__(self) -> str:
        status = "" if self.refusal is None else f", refused with {self.refusal.status}"
        return f"<Verdict {self.outcome}{status}>"


def headers_of(verdicts: Sequence[Verdict], present: Iterable[str]) -> dict[str, str]:
    """What a request's verdicts add to its response. The latest has the last word."""
    headers: dict[str, str] = {}
    for verdict in reversed(verdicts):
        if verdict._styles or verdict.refusal:
            present = list(present)
            headers |= verdict.headers([*present, *headers])
    return headers


def enforced(decisions: Iterable[RequestDecision]) -> list[RequestDecision]:
    return [each for each in decisions if not each.judging.shadow]


def longest_wait_ms(decisions: Iterable[RequestDecision]) -> float | None:
    """A retry must also pass the limiters that granted this request, perhaps their last token."""
    longest_ms = 1.0
    for each in decisions:
        if (wait_ms := each.decision._repeat_ms()) is None:
            return None
        if not each.refunded:
            longest_ms = max(longest_ms, each.left_of(wait_ms))
    return longest_ms


def _never(status: int) -> bool:
    return False
