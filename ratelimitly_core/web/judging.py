"""From a request's limits to a pass or a refusal, written once for sync and async judges."""

from collections import Counter
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import isawaitable, iscoroutine
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from ..arguments import split
from ..checks import BadLimit, RequestTooLarge
from ..decision import Decision
from ..errors import ClientClosed, NoDecision
from ..ledger import Ledger, samples_for_work
from ..limits import Guard, Limit
from ..steps import SectionLock, Steps
from .check import Limits, as_check, is_exempt
from .request import DECISION_KEY, Request, quoted
from .response import ResetHeaders, Response, plain_response, refusal_of, response_for
from .verdict import Outcome, TimedDecision, Verdict, longest_wait_ms

NO_LOOP = "a sync client has no event loop: its callbacks must be plain functions"
_DECISIONS_KEY = "ratelimitly.decisions"
_MOST_DECISIONS = 8

_Value = TypeVar("_Value")
Choice = Literal["allow", "deny", "local"]
Raw = MutableMapping[str, Any]
Returned: TypeAlias = _Value | Awaitable[_Value]
ChooseLimits = Callable[[Request], Returned[Limits | Literal["exempt"]]]
OnUnavailable = Choice | Callable[[Request, NoDecision], Returned[Choice | Response]]
Respond = Callable[[Request, Decision | Exception, Response], Returned[Response]]


@dataclass(kw_only=True, eq=False)
class Judging:
    """One judge's settings, its counts and its stand-in, and the world that it is given."""

    on_unavailable: OnUnavailable
    rate_headers: bool
    reset_headers: Sequence[ResetHeaders]
    respond: Respond | None
    shadow: bool
    on_verdict: Callable[[Verdict], object] | None

    check: Callable[[Sequence[Limit | Guard], str | None], Any]
    report: Callable[[Sequence[Guard], float, bool], None]
    now_ms: Callable[[], float]
    unix_ms: Callable[[], float]
    log: Callable[[str, str], None]
    lock: SectionLock

    stand_in: Ledger
    """It decides for "local", and so also records what the store grants."""

    counts: Counter[str] = field(default_factory=Counter)

    def decide(self, raw: Raw, limits: Limits | ChooseLimits) -> Steps[Verdict]:
        try:
            chosen = (yield from _call(limits, Request(raw))) if callable(limits) else limits
            check = None if is_exempt(chosen) else as_check(chosen)
        except (ValueError, OverflowError) as error:
            return (yield from self.refuse_invalid(Request(raw), error))
        if check is None:
            return self._announce(self._start("exempt"))

        try:
            decision: Decision = yield partial(self.check, check.limits, check.label)
        except NoDecision as error:
            return (yield from self._do_without_store(raw, check.limits, error))
        except RequestTooLarge as error:
            if not callable(limits):  # only a request that picks its own limits can be to blame
                raise
            return (yield from self.refuse_invalid(Request(raw), error))
        verdict = self._start("granted" if decision else "denied")
        if decision and self.on_unavailable not in ("allow", "deny"):
            self._use_stand_in(self.stand_in.charge, decision._limits)
        return (yield from self._follow(raw, verdict, decision, self.report))

    def refuse_invalid(self, request: Request, error: ValueError | OverflowError) -> Steps[Verdict]:
        """For an error that came from the request, as that of `cost(int(header))` does."""
        if isinstance(error, BadLimit):
            raise error
        self.log("invalid", f"limits() failed for {request!r}: {quoted(repr(error))}")
        verdict = self._start("invalid")
        return (yield from self._refuse(request, verdict, error, plain_response(400, {})))

    def _follow(
        self,
        raw: Raw,
        verdict: Verdict,
        decision: Decision,
        report: Callable[[Sequence[Guard], float, bool], None],
    ) -> Steps[Verdict]:
        """Put a decision where the application and the request's other judges find it."""
        raw[DECISION_KEY] = verdict.decision = decision
        now_ms = self.now_ms()
        decisions: list[TimedDecision] = [] if self.shadow else raw.setdefault(_DECISIONS_KEY, [])
        decisions.append(TimedDecision(decision, now_ms, self.now_ms))
        del decisions[:-_MOST_DECISIONS]
        if (self.rate_headers or self.reset_headers) and not self.shadow:
            verdict._decisions, verdict._unix_ms = decisions, self.unix_ms
            verdict._rate_headers, verdict._reset_headers = self.rate_headers, self.reset_headers
        if not decision:
            response = refusal_of(decision, longest_wait_ms(decisions), verdict.headers())
            return (yield from self._refuse(Request(raw), verdict, decision, response))
        if guards := decision._guards:
            verdict._report = lambda failed: report(guards, self.now_ms() - now_ms, failed)
        return self._announce(verdict)

    def _do_without_store(
        self, raw: Raw, items: Sequence[Limit | Guard], error: NoDecision
    ) -> Steps[Verdict]:
        request, verdict = Request(raw), self._start("unavailable")
        if isinstance(error, ClientClosed):  # the one cause that the client doesn't log
            self.log("closed", f"on_unavailable decides every request, as {error}")
        choice: object = self.on_unavailable
        if callable(self.on_unavailable):
            choice = yield from _call(self.on_unavailable, request, error)
        if isinstance(choice, Response):
            verdict.fallback, verdict._is_custom = "response", True
            return (yield from self._refuse(request, verdict, error, choice))
        if choice not in get_args(Choice):
            raise TypeError("on_unavailable() must return 'allow', 'deny', 'local' or a Response")
        verdict.fallback = str(choice)
        if choice == "allow":
            return self._announce(verdict)
        if choice == "local" and (decision := self._decide_locally(items)) is not None:
            return (yield from self._follow(raw, verdict, decision, self._report_locally))
        return (yield from self._refuse(request, verdict, error, response_for(error)))

    def _decide_locally(self, items: Sequence[Limit | Guard]) -> Decision | None:
        decision: Decision | None = self._use_stand_in(self.stand_in.take, *split(items))
        return decision

    def _report_locally(self, guards: Sequence[Guard], latency_ms: float, failed: bool) -> None:
        samples = samples_for_work(guards, latency_ms, failed=failed)
        self._use_stand_in(self.stand_in.report, samples)

    def _use_stand_in(self, method: Callable[..., Any], *arguments: object) -> Any:
        """The method's answer, or `None` for a request that has interrupted a critical section."""
        stand_in, now_ms = self.stand_in, self.now_ms()

        def step() -> tuple[Any, bool]:
            evictions = stand_in.evictions
            stand_in.expire(now_ms=now_ms)
            return method(*arguments, now_ms=now_ms), stand_in.evictions > evictions

        try:
            answer, has_evicted = self.lock.run(step)
        except NoDecision:
            return None
        if has_evicted:
            self.log(
                "evicted",
                "the 'local' stand-in is full, and has forgotten a live bucket. In an outage its "
                "caller would start afresh: raise max_local_buckets",
            )
        return answer

    def _refuse(
        self, request: Request, verdict: Verdict, cause: Decision | Exception, response: Response
    ) -> Steps[Verdict]:
        if self.shadow:
            self._count("would_refuse")
            verdict.would_refuse = True
            why = quoted(repr(cause) if isinstance(cause, Decision) else type(cause).__name__)
            self.log("shadow", f"shadow mode: {request!r} would get {response.status}: {why}")
            return self._announce(verdict)
        self._count("refused")
        if self.respond is not None:
            verdict._is_custom = True
            response = yield from _call(self.respond, request, cause, response)
            if not isinstance(response, Response):
                raise TypeError(
                    "respond() must return a ratelimitly.web.Response, not "
                    f"{type(response).__module__}.{type(response).__name__}"
                )
        verdict.refusal = response
        return self._announce(verdict)

    def _start(self, outcome: Outcome) -> Verdict:
        self._count(outcome)
        return Verdict(outcome)

    def _count(self, name: str) -> None:
        self.lock.soon(self.counts.update, (name,))

    def _announce(self, verdict: Verdict) -> Verdict:
        if self.on_verdict is not None:
            try:
                self.on_verdict(verdict)
            except Exception as error:
                self.log("on_verdict", f"on_verdict() failed: {quoted(repr(error))}")
        return verdict


def _call(callback: Callable[..., Any], *arguments: object) -> Steps[Any]:
    """One of the user's callbacks. Only an async runner awaits what it returns."""
    result = yield partial(callback, *arguments)
    if isawaitable(result):
        if iscoroutine(result):
            result.close()
        raise TypeError(NO_LOOP)
    return result
