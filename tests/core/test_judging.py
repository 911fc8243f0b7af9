"""The web judge's steps, with a ledger for its store and a clock that each test sets."""

from inspect import isgenerator

import pytest

from ratelimitly._client.runners import run
from ratelimitly._lock import Lock
from ratelimitly_core import Decision, Guard, Limit, RateLimitResult, TimedOut
from ratelimitly_core.arguments import amounts_of, split
from ratelimitly_core.checks import BadLimit, RequestTooLarge
from ratelimitly_core.ledger import Ledger
from ratelimitly_core.web.check import Check
from ratelimitly_core.web.judging import DECISIONS_KEY, Judging, give_back
from ratelimitly_core.web.outages import OutageLog
from ratelimitly_core.web.request import DECISION_KEY, Request
from ratelimitly_core.web.response import Response, read_reset_headers
from ratelimitly_core.web.rules import BucketKinds, Naming, Rule, Stack
from ratelimitly_core.web.stand_in import StandIn
from ratelimitly_core.web.verdict import HeaderStyles, Verdict, headers_of

API, HOURLY = Limit("api", "2/10s"), Limit("hourly", "1/hour")
DATABASE = Guard("database", 50, min_sample_threshold=1)
STYLES = HeaderStyles(True, read_reset_headers("x-ratelimit"), unix_ms=lambda: 0)


def new_request():
    return Request({"type": "http", "path": "/secret"})


def if_401(status):
    return status == 401


def fail_with(error):
    def fail(*arguments):
        raise error

    return fail


class Site:
    """A judge, and the store that it asks. While `failure` is set, each check raises that."""

    def __init__(self, **settings):
        self.now_ms, self.failure, self.ledger = 1_000_000, None, Ledger(10, 10)
        self.labels, self.reports, self.verdicts = [], [], []
        self.warnings, self.log, self.outages = {}, [], []
        now_ms, warn = lambda: self.now_ms, self.warnings.__setitem__
        defaults = dict.fromkeys(["styles", "respond", "exempt_when", "charge_if"]) | {
            "on_unavailable": "deny",
            "shadow": False,
            "can_refund": True,
            "on_verdict": self.verdicts.append,
            "check": self._check,
        }
        self.judging = Judging(
            **defaults | settings,
            client=self,
            is_async=False,
            now_ms=now_ms,
            warn=warn,
            inform=self.log.append,
            stand_in=StandIn(10, Lock(), now_ms, warn),
            outages=OutageLog("deny", self.outages.append),
        )

    def decide(self, limits, *, after=(), route=None):
        """`after` has the verdicts of the limits that the same request has passed in its stack."""
        verdict = Verdict(after[0].request if after else new_request(), route)
        ask = self.judging.ask if isgenerator(limits) else self.judging.decide
        assert run(ask(verdict, limits, after)) is verdict
        assert self.judging.on_verdict != self.verdicts.append or self.verdicts.pop() is verdict
        return verdict

    def finish(self, verdict, status, resets=()):
        verdict._own.to_reset = resets
        return run(self.judging.settle(verdict._own, status))

    def used(self, *limits):
        return [self.ledger.used(each, now_ms=self.now_ms) for each in limits]

    def _check(self, items, label):
        self.labels.append(label)
        if self.failure:
            raise self.failure
        return self.ledger.take(*split(items), now_ms=self.now_ms)

    # What a judge uses of its client

    def settle(self, decision, *limits):
        if self.failure:
            return False
        for key, (limit, cost) in amounts_of(limits, "settle").items():
            tokens = decision._costs()[key][1] - cost
            self.ledger.refund(decision, (limit, tokens), now_ms=self.now_ms)
        return True

    def reset(self, *limits):
        for limit in () if self.failure else limits:
            self.ledger.reset(limit)
        return not self.failure

    def _report_work(self, *report):
        self.reports.append(report)


def status(verdict):
    return verdict.refusal and verdict.refusal.status


def question(*rules):
    naming = Naming(lambda request: "192.0.2.1", "", None, str)
    return Stack(BucketKinds(naming), new_request(), ()).collect("route", rules)


def test_a_request_passes_until_its_limit_is_used_up():
    site = Site(styles=STYLES)
    first, _, third = (site.decide(Check(API, label="search")) for _ in range(3))
    assert (first.outcome, first.refusal, first.route) == ("granted", None, "search")
    assert first.request.raw[DECISION_KEY] is first.decision and first.decision.granted
    assert first.headers()["X-RateLimit-Remaining"] == "1" and not first._is_unfinished
    assert (third.outcome, status(third), third._is_custom) == ("denied", 429, False)
    assert third.headers() == {
        "X-RateLimit-Limit": "2",
        "X-RateLimit-Remaining": "0",
        "X-RateLimit-Reset": "10",
        "Retry-After": "10",
    }
    assert site.judging.counts == {"granted": 2, "denied": 1, "refused": 1}
    assert site.labels == ["search"] * 3


def test_the_log_names_a_refusals_route_and_causes_but_no_key_or_path():
    site = Site()
    site.ledger.report([DATABASE.sample(60)], now_ms=site.now_ms)
    verdict = site.decide(Check(API.per("secret").cost(3), DATABASE, label="x"), route="search")
    [line] = site.log
    assert all(each in line for each in ("'search'", "429", "'api'", API.rate, "'database'"))
    assert "secret" not in line and "None" not in line and verdict.route == "search"


def test_a_denial_without_a_cause_is_the_servers():
    site = Site(check=lambda *_: Decision(RateLimitResult(False, 1, True, (), ()), [API]))
    assert status(site.decide(API)) == 503
    assert "server" in site.log[0]


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({"enabled": False}, API),
        ({"exempt_when": lambda request: request.path == "/secret"}, API),
        ({}, lambda request: request.path == "/secret" and "exempt"),
        ({}, question(Rule("1/second", methods="POST"))),
    ],
)
def test_the_store_is_not_asked_about_an_exempt_request(settings, limits):
    site = Site(**settings)
    verdict = site.decide(limits)
    assert (verdict.outcome, verdict.refusal, site.labels) == ("exempt", None, [])
    assert site.judging.counts == {"exempt": 1}


def test_the_rules_of_a_view_bring_their_label_and_their_condition():
    site = Site(exempt_when=lambda request: False)
    verdict = site.decide(question(Rule(Check(API, label="search"), charge_if=if_401)))
    assert (site.labels, site.used(API)) == (["search"], [1])
    site.finish(verdict, 200)
    assert site.used(API) == [0]


@pytest.mark.parametrize("error", [ValueError("secret"), OverflowError("secret")])
@pytest.mark.parametrize("shadow", [False, True])
def test_a_request_that_no_limits_can_be_made_of_gets_400(error, shadow):
    site = Site(shadow=shadow)
    verdict = site.decide(fail_with(error), route="search")
    assert (verdict.outcome, status(verdict)) == ("invalid", None if shadow else 400)
    [(topic, line)] = site.warnings.items()
    assert topic == ("shadow" if shadow else "invalid")
    assert type(error).__name__ in line and "search" in line and "secret" not in line


def test_a_request_is_not_blamed_for_the_applications_own_limits():
    site = Site(respond=lambda request, cause, response: Response(400, type(cause).__name__))
    with pytest.raises(BadLimit):
        site.decide(lambda request: Limit("api", "often"))
    site.failure = RequestTooLarge()
    with pytest.raises(RequestTooLarge):
        site.decide(API)
    for limits in (lambda request: API, question(Rule(API))):
        assert site.decide(limits).refusal.body == "RequestTooLarge"


def test_shadow_mode_counts_a_refusal_and_sends_none():
    site = Site(shadow=True, respond=fail_with(AssertionError))
    verdicts = [site.decide(HOURLY) for _ in range(3)]
    assert [each.would_refuse for each in verdicts] == [False, True, True]
    assert not any(each.refusal for each in verdicts) and "429" in site.warnings["shadow"]
    assert site.judging.counts == {"granted": 1, "denied": 2, "would_refuse": 2}


def test_respond_has_the_last_word_on_a_refusal():
    calls = []
    site = Site(respond=lambda *arguments: calls.append(arguments) or Response(418))
    verdict = site.decide(API.cost(3))
    [(request, cause, response)] = calls
    assert (request, cause, response.status) == (verdict.request, verdict.decision, 429)
    assert status(verdict) == 418 and verdict._is_custom is True
    with pytest.raises(TypeError, match=r"respond.*builtins\.int"):
        Site(respond=lambda *_: 429).decide(API.cost(3))


def test_an_error_in_on_verdict_is_only_logged():
    site = Site(on_verdict=fail_with(KeyError("secret")))
    assert site.decide(API).outcome == "granted"
    assert "KeyError" in site.warnings["on_verdict"]


@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.parametrize(
    ("choice", "statuses"), [("allow", [None, None]), ("deny", [503, 503]), ("local", [None, 429])]
)
def test_without_a_decision_the_applications_choice_applies(choice, statuses, is_function):
    site = Site(on_unavailable=(lambda request, error: choice) if is_function else choice)
    site.decide(API)
    site.failure = TimedOut()
    verdicts = [site.decide(API) for _ in statuses]
    assert [status(each) for each in verdicts] == statuses
    assert {(each.outcome, each.fallback) for each in verdicts} == {("unavailable", choice)}
    assert site.judging.counts["refused"] == len(site.log) == sum(map(bool, statuses))
    assert choice != "deny" or "TimedOut" in site.log[0]


@pytest.mark.parametrize(("choice", "counts"), [("allow", 0), ("deny", 0), ("local", 1)])
def test_the_stand_in_records_only_grants_and_only_if_it_may_be_needed(choice, counts):
    site = Site(on_unavailable=choice)
    site.decide(API)
    site.decide(API.cost(2))
    assert site.judging.stand_in.take([API.cost(0)], site.now_ms).limits[0].used == counts


def test_on_unavailable_may_write_the_response():
    calls, response = [], Response(418)
    site = Site(on_unavailable=lambda *arguments: calls.append(arguments) or response)
    site.failure = TimedOut()
    verdict = site.decide(API)
    assert calls == [(verdict.request, site.failure)] and "TimedOut" in site.log[0]
    assert (verdict.refusal, verdict.fallback, verdict._is_custom) == (response, "response", True)
    response = None
    with pytest.raises(TypeError, match="on_unavailable"):
        site.decide(API)


def test_an_outage_is_logged_once_and_ends_with_a_real_decision():
    site = Site()
    site.failure = failure = TimedOut()
    site.decide(API)
    site.decide(API)
    site.failure, site.now_ms = None, site.now_ms + 2500
    site.decide([])
    assert len(site.outages) == 1 and str(failure) in site.outages[0]
    site.decide(API)
    assert "2.5 s" in site.outages[1]


def test_the_works_latency_goes_to_whoever_granted_it():
    site = Site(on_unavailable="local")
    for failure in (None, TimedOut()):
        site.failure = failure
        verdict = site.decide(DATABASE)
        site.now_ms += 60
        verdict._stop_timing(500)
    assert site.reports == [([DATABASE], 60, True)]
    assert status(site.decide(DATABASE)) == 503


def test_charge_if_is_refused_by_a_store_that_gives_nothing_back():
    site = Site(can_refund=False)
    with pytest.raises(ValueError, match="charge_if"):
        site.decide(Check(API, charge_if=if_401))
    assert not site.labels and site.decide(API).decision


@pytest.mark.parametrize(("ended", "used"), [(200, 0), (401, 2), (None, 2)])
def test_a_response_that_charge_if_passes_over_is_free_in_the_store_and_the_stand_in(ended, used):
    site = Site(on_unavailable="local", charge_if=if_401, styles=STYLES)
    verdict = site.decide([API.cost(2), DATABASE])
    assert site.finish(verdict, ended) is False
    assert site.used(API) == [used] and bool(verdict._own.conditions) == (ended is None)
    assert verdict.headers()["X-RateLimit-Remaining"] == str(2 - used)
    site.failure = TimedOut()
    assert bool(site.decide(API).decision) == (not used)


@pytest.mark.parametrize(("is_local", "remaining"), [(False, "1"), (True, "2")])
def test_in_an_outage_only_a_local_grant_shows_its_refund(is_local, remaining):
    site = Site(on_unavailable="local", styles=STYLES)
    site.failure = TimedOut() if is_local else None
    verdict = site.decide(Check(API, charge_if=if_401))
    site.failure = TimedOut()
    site.finish(verdict, 200)
    assert verdict.headers()["X-RateLimit-Remaining"] == remaining


def test_a_charge_if_that_fails_charges():
    site = Site(charge_if=if_401)
    site.finish(site.decide(Check(API, charge_if=fail_with(KeyError("secret")))), 200)
    assert site.used(API) == [1] and "KeyError" in site.warnings["charge_if"]


def test_a_reset_empties_its_bucket_and_leaves_the_others_to_their_condition():
    site = Site(on_unavailable="local", charge_if=if_401)
    verdict = site.decide([API, HOURLY])
    assert site.finish(verdict, None, resets=[HOURLY]) is True
    assert site.used(API, HOURLY) == [1, 0]
    assert site.finish(verdict, 200) is False
    assert site.used(API) == [0] and verdict._own.refunded == [API]
    verdict = site.decide(HOURLY)
    site.failure = TimedOut()
    assert site.finish(verdict, 401, resets=[HOURLY]) is False
    assert not verdict._is_unfinished and site.decide(HOURLY).decision


@pytest.mark.parametrize(("can_refund", "wait", "used"), [(True, "10", 0), (False, "3600", 1)])
def test_a_refusal_gives_back_what_its_stack_took_or_else_waits_for_that(can_refund, wait, used):
    site = Site(can_refund=can_refund, styles=STYLES)
    site.decide(API.cost(2))
    stack = [site.decide(HOURLY), site.decide(lambda request: "exempt")]
    headers = site.decide(API, after=stack).headers()
    assert headers["Retry-After"] == headers["X-RateLimit-Reset"] == wait
    give_back(stack)
    site.finish(stack[0], 429)
    assert site.used(HOURLY) == [used]


def test_a_websocket_keeps_only_its_latest_decisions():
    site = Site()
    first = site.decide(API)
    *_, last = (site.decide(API, after=[first]) for _ in range(20))
    kept = first.request.raw[DECISIONS_KEY]
    assert len(kept) == 16 and kept[-1].decision is last.decision


@pytest.mark.parametrize(
    ("on_unavailable", "fails", "left"),
    [("deny", "never", "2"), ("deny", "in the reset", "0"), ("local", "all along", "2")],
)
def test_the_headers_show_a_bucket_that_the_request_has_emptied(on_unavailable, fails, left):
    site = Site(styles=STYLES, on_unavailable=on_unavailable)
    site.failure = TimedOut() if fails == "all along" else None
    site.decide(API)
    verdict = site.decide(API)
    site.failure = None if fails == "never" else TimedOut()
    site.finish(verdict, 200, resets=[API])
    assert verdict.headers()["X-RateLimit-Remaining"] == left
    assert verdict.headers()["X-RateLimit-Reset"] == ("0" if left == "2" else "10")


def test_a_response_gets_each_header_once_and_finishes_every_verdict():
    site = Site(styles=STYLES, charge_if=if_401)
    site.decide(HOURLY)
    stack = [site.decide(lambda request: "exempt")]
    stack.append(site.decide(API, after=stack))
    stack.append(site.decide(HOURLY, after=stack))
    headers = headers_of(stack, iter(["x-ratelimit-limit"]))
    assert headers.keys() == {"Retry-After", "X-RateLimit-Remaining", "X-RateLimit-Reset"}
    assert headers_of(stack[:1], []) == {} and "X-RateLimit-Limit" in headers_of(stack[:2], [])
    run(site.judging.finish(stack, 429))
    assert site.used(API, HOURLY) == [0, 1]
