"""From a request's limits to a pass or a refusal, written once for sync and async judges."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from ..checks import BadLimit, RequestTooLarge
from ..decision import Decision
from ..errors import NoDecision
from ..limits import Guard, Limit
from ..steps import Steps
from .check import ChargeIf, Limits, as_check, is_exempt
from .outages import OutageLog
from .request import DECISION_KEY, Request, quoted
from .response import Response, plain_response, refusal_of, response_for
from .rules import Question, call
from .stand_in import StandIn
from .verdict import HeaderStyles, Outcome, RequestDecision, Verdict, enforced, longest_wait_ms

DECISIONS_KEY = "ratelimitly.decisions"
NO_REFUNDS = (
    "charge_if needs a store that can give tokens back, and the RateLimitly service can't: use "
    "Redis for this limit, or charge every request"
)
# A WebSocket's scope may be judged for each of its messages.
_MOST_DECISIONS = 16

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
    styles: HeaderStyles | None
    respond: Respond | None
    shadow: bool
    exempt_when: Callable[[Request], object] | None
    charge_if: ChargeIf | None
    on_verdict: Callable[[Verdict], object] | None
    enabled: bool = True

    client: Any
    is_async: bool
    can_refund: bool
    check: Callable[[Sequence[Limit | Guard], str | None], Any]
    now_ms: Callable[[], float]
    warn: Callable[[str, str], None]
    inform: Callable[[str], None]
    stand_in: StandIn
    outages: OutageLog

    counts: Counter[str] = field(default_factory=Counter)

    def decide(
        self, verdict: Verdict, limits: Limits | ChooseLimits, stack: Sequence[Verdict] = ()
    ) -> Steps[Verdict]:
        """`ask`, for limits as a middleware takes them."""
        choosing = self._choose(verdict, limits)
        return self.ask(verdict, choosing, stack, is_fixed=not callable(limits))

    def _choose(self, verdict: Verdict, limits: Limits | ChooseLimits) -> Steps[Question | None]:
        chosen = (yield from call(limits, verdict.request)) if callable(limits) else limits
        if is_exempt(chosen):
            return None
        check = as_check(chosen)
        verdict.route = verdict.route or check.label
        return check.limits, check.label, for_each(check.limits, check.charge_if or self.charge_if)

    def ask(
        self,
        verdict: Verdict,
        choosing: Steps[Question | None],
        stack: Sequence[Verdict],
        *,
        is_fixed: bool = False,
    ) -> Steps[Verdict]:
        """`stack` has the earlier verdicts whose tokens a refusal would give back."""
        try:
            is_free = not self.enabled or (
                self.exempt_when and (yield from call(self.exempt_when, verdict.request))
            )
            question = None if is_free else (yield from choosing)
        except (ValueError, OverflowError) as error:
            return (yield from self.refuse_invalid(verdict, error))
        if question is None:
            return self._announce(self._count(verdict, "exempt"))
        items, label, conditions = question
        if conditions and not self.can_refund:
            raise ValueError(NO_REFUNDS)

        try:
            decision: Decision = yield partial(self.check, items, label)
        except NoDecision as error:
            if (local := (yield from self._do_without_store(verdict, items, error))) is None:
                return verdict
            own, is_granted = local, bool(local.decision)
        except RequestTooLarge as error:
            if is_fixed:
                raise  # only a request that picks its own limits can be to blame
            return (yield from self.refuse_invalid(verdict, error))
        else:
            own = RequestDecision(decision, self.now_ms(), self)
            is_granted = bool(decision)
            self._count(verdict, "granted" if is_granted else "denied")
            if self.outages.is_ongoing and items:
                self.outages.end(own.decided_ms)
            if self.on_unavailable not in ("allow", "deny") and is_granted:
                self.stand_in.charge(decision._limits, own.decided_ms)

        decisions = self._keep(verdict, own)
        if not is_granted:
            return (yield from self._deny(verdict, own.decision, decisions, stack))
        own.conditions, guards = conditions, own.decision._guards
        verdict._needs_response = bool(conditions or guards or self.styles)
        if guards:
            report = self.stand_in.report if own.is_local else self.client._report_work
            verdict._report = lambda failed: report(guards, self.now_ms() - own.decided_ms, failed)
        return self._announce(verdict)

    def refuse_invalid(self, verdict: Verdict, error: ValueError | OverflowError) -> Steps[Verdict]:
        """For an error that came from the request, as that of `cost(int(header))` does."""
        if isinstance(error, BadLimit):
            raise error
        self._count(verdict, "invalid")
        if not self.shadow:
            self.warn("invalid", f"no limits for {_describe(verdict)}: {type(error).__name__}")
        return (yield from self._refuse(verdict, error, plain_response(400, {})))

    def finish(self, verdicts: Iterable[Verdict], status: int | None) -> Steps[None]:
        """`settle` for each of them."""
        for verdict in verdicts:
            if verdict._own is not None:
                yield from self.settle(verdict._own, status)

    def settle(self, own: RequestDecision, status: int | None) -> Steps[bool]:
        """Do the resets and, given a status, the refunds. Returns whether the store did a reset."""
        resets, own.to_reset = own.to_reset, ()
        refunds: list[Limit] = []
        if status is not None and own.conditions:
            conditions, own.conditions = own.conditions, {}
            free = {
                key for key, charge_if in conditions.items() if self._is_free(charge_if, status)
            }
            refunds = [each for each in own.decision._limits if each.bucket_id in free]
        if refunds := [each for each in refunds if each not in resets]:
            self.stand_in.refund(refunds, own.decided_ms)
            nothing = [each.cost(0) for each in refunds]
            if own.is_local or (yield partial(self.client.settle, own.decision, *nothing)):
                own.refunded = refunds
        if not resets:
            return False
        own.conditions = {
            key: charge_if
            for key, charge_if in own.conditions.items()
            if all(key != each.bucket_id for each in resets)
        }
        self.stand_in.reset(resets)
        is_emptied = bool((yield partial(self.client.reset, *resets)))
        if is_emptied or own.is_local:
            own.emptied = [*own.emptied, *resets]
        return is_emptied

    def _is_free(self, charge_if: ChargeIf, status: int) -> bool:
        try:
            return not charge_if(status)
        except Exception as error:  # the work is done, and its response must go out
            self.warn(
                "charge_if",
                f"charge_if({status}) failed, so it charges: {type(error).__name__}. Its argument "
                "is the response's status, as in `lambda status: status == 401`",
            )
            return False

    def _keep(self, verdict: Verdict, own: RequestDecision) -> list[RequestDecision]:
        """Put a decision where the application and the request's other judges find it."""
        raw = verdict.request.raw
        raw[DECISION_KEY] = verdict.decision = own.decision
        decisions: list[RequestDecision] = raw.setdefault(DECISIONS_KEY, [])
        decisions.append(own)
        del decisions[:-_MOST_DECISIONS]
        verdict._own, verdict._decisions, verdict._styles = own, decisions, self.styles
        return decisions

    def _deny(
        self,
        verdict: Verdict,
        denial: Decision,
        decisions: list[RequestDecision],
        stack: Sequence[Verdict],
    ) -> Steps[Verdict]:
        returning = [each._own for each in stack if each.decision and self.can_refund]
        standing = [each for each in enforced(decisions) if each not in returning]
        wait_ms = longest_wait_ms(standing)
        headers = self.styles.describe(enforced(decisions), wait_ms) if self.styles else {}
        return self._refuse(verdict, denial, refusal_of(denial, wait_ms, headers))

    def _do_without_store(
        self, verdict: Verdict, items: Sequence[Limit | Guard], error: NoDecision
    ) -> Steps[RequestDecision | None]:
        """The stand-in's decision, or else `None` and a verdict that is complete."""
        self._count(verdict, "unavailable")
        self.outages.begin(error, self.now_ms())
        choice: object = self.on_unavailable
        if callable(self.on_unavailable):
            choice = yield from call(self.on_unavailable, verdict.request, error)
        if isinstance(choice, Response):
            verdict.fallback, verdict._is_custom = "response", True
            yield from self._refuse(verdict, error, choice)
            return None
        if choice not in get_args(Choice):
            raise TypeError("on_unavailable() must return 'allow', 'deny', 'local' or a Response")
        verdict.fallback, now_ms = str(choice), self.now_ms()
        if choice == "local" and (decision := self.stand_in.take(items, now_ms)) is not None:
            own = RequestDecision(decision, now_ms, self)
            own.is_local = True
            return own
        if choice == "allow":
            self._announce(verdict)
        else:
            yield from self._refuse(verdict, error, response_for(error))
        return None

    def _refuse(
        self, verdict: Verdict, cause: Decision | Exception, response: Response
    ) -> Steps[Verdict]:
        verdict._needs_response = True
        # Paths, keys and the texts of errors stay out of the log: they can hold secrets.
        why = type(cause).__name__
        if isinstance(cause, Decision):
            why = ", ".join(map(_describe_limit, cause.denied_by)) or "the server"
        if self.shadow:
            self.counts["would_refuse"] += 1
            verdict.would_refuse = True
            self.warn(
                "shadow", f"shadow mode: {_describe(verdict)} would get {response.status}: {why}"
            )
            return self._announce(verdict)
        self.counts["refused"] += 1
        if self.respond is not None:
            verdict._is_custom = True
            response = yield from call(self.respond, verdict.request, cause, response)
            if not isinstance(response, Response):
                raise TypeError(
                    "respond() must return a ratelimitly.web.Response, not "
                    f"{type(response).__module__}.{type(response).__name__}"
                )
        verdict.refusal = response
        self.inform(f"refused {_describe(verdict)} with {response.status}: {why}")
        return self._announce(verdict)

    def _count(self, verdict: Verdict, outcome: Outcome) -> Verdict:
        verdict.outcome = outcome
        self.counts[outcome] += 1
        return verdict

    def _announce(self, verdict: Verdict) -> Verdict:
        if self.on_verdict is not None:
            try:
                self.on_verdict(verdict)
            except Exception as error:
                self.warn("on_verdict", f"on_verdict() failed: {type(error).__name__}")
        return verdict


def give_back(verdicts: Iterable[Verdict]) -> None:
    """A limit of their stack has refused the request, so these are refunded when they finish."""
    for verdict in verdicts:
        if verdict._own is not None:
            verdict._own.give_back()


def for_each(items: Iterable[Limit | Guard], charge_if: ChargeIf | None) -> Mapping[bytes, Any]:
    if charge_if is None:
        return {}
    return {each.bucket_id: charge_if for each in items if isinstance(each, Limit)}


def _describe(verdict: Verdict) -> str:
    return f"a request for {quoted(verdict.route)}" if verdict.route else "a request"


def _describe_limit(item: Limit | Guard) -> str:
    kind = item.rate if isinstance(item, Limit) else "the guard"
    return f"{kind} of {quoted(item.name)}"
