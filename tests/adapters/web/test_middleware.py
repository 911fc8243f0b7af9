"""What both middlewares do."""

import logging
import time
from dataclasses import replace

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from ratelimitly import Decision, Denied, Guard, Limit, NoServers, TimedOut
from ratelimitly.local import new_auth_key
from ratelimitly.metrics import OpenTelemetryWebMetrics
from ratelimitly.web import Check, MiddlewareStatistics, Response, by_address, by_header

TWO = Limit("two", "2/hour")
TEN = Limit("ten", "10/hour")
BACKEND = Guard("backend", threshold_ms=30, min_sample_threshold=1)
LENIENT = Guard("lenient", threshold_ms=60_000, min_sample_threshold=1)
HOSTILE = "/a\r\nSet-Cookie: x=1\x1b[2J\x00\u2028é"


def offline(web):
    return web.new_client(resolver=lambda _: [])


def test_a_rate_denial_is_429_and_never_reaches_the_application(web):
    web.wrap([TWO])
    assert [web.ask().body for _ in range(2)] == [b"hello"] * 2
    denied = web.ask()
    assert (denied.status, denied.body) == (429, b"Too Many Requests\n")
    assert denied.headers == {
        "retry-after": "3600",
        "content-type": "text/plain; charset=utf-8",
        "content-length": "18",
    }
    assert [decision.limits[0].remaining for decision in web.decisions] == [1, 0]
    assert web.ask(method="HEAD") == replace(denied, body=b"")


def test_one_callback_picks_limits_cost_label_and_exemptions(web):
    def limits(request):
        if request.path == "/health":
            return "exempt"
        plan = TEN if request.header("X-Plan") == "pro" else TWO
        return Check(plan.cost(int(request.query)), label=request.method)

    web.wrap(limits)
    assert web.statuses(3, query="5", headers=[("x-plan", "pro")]) == [200, 200, 429]
    assert web.statuses(2, query="2", method="PUT") == [200, 429]
    assert web.statuses(2, "/health") == [200, 200]
    assert web.decisions[-1] is None
    assert web.cluster.replicas[0].statistics().labels == {"GET": 3, "PUT": 2}
    assert web.middleware.statistics() == MiddlewareStatistics(
        exempt=2, granted=3, denied=2, unavailable=0, invalid=0, refused=2, would_refuse=0
    )


def test_a_callback_that_forgets_to_return_exempts_nothing(web):
    web.wrap(lambda request: None)
    with pytest.raises(TypeError, match="'exempt', not NoneType"):
        web.ask()


def test_a_forged_forwarding_header_does_not_escape_the_limit(web):
    address = by_address()
    web.wrap(lambda request: [TWO.per(address(request))])
    forged = [web.ask(headers=[("X-Forwarded-For", f"10.0.0.{n}")]).status for n in range(3)]
    assert forged == [200, 200, 429]
    assert web.ask(peer="192.0.2.2").status == 200


def test_parts_from_a_request_cannot_share_a_bucket(web):
    one = Limit("one", "1/hour")
    web.wrap(lambda request: [one.per(*request.path.split("/"))])
    paths = ["/a:b/c", "/a/b:c", "/a\0/c", "/a\0x/c"]
    assert [web.ask(path).status for path in paths * 2] == [200] * 4 + [429] * 4


@pytest.mark.parametrize("collect", [list, iter])
@pytest.mark.parametrize("cost", ["65536", "-1", "lots", "inf"])
def test_a_cost_out_of_range_is_400(web, cost, collect):
    web.wrap(lambda request: collect(TEN.cost(int(float(n))) for n in request.query.split()))
    assert web.ask(query=cost).status == 400
    assert (web.middleware.statistics().invalid, web.decisions) == (1, [])


def test_a_request_that_leads_to_too_many_limits_is_400(web, caplog):
    web.wrap(lambda request: [TEN.per(each) for each in request.query], on_unavailable="allow")
    assert web.ask(query="x" * 50).status == 400
    assert (web.middleware.statistics().invalid, web.decisions) == (1, [])
    assert "RequestTooLarge" in caplog.text
    web.wrap([TEN.per(each) for each in range(50)])
    with pytest.raises(ValueError, match="datagram"):
        web.ask()


def test_a_cost_above_the_limit_is_refused_without_advice_to_retry(web):
    web.wrap([TEN.cost(11)])
    answer = web.ask()
    assert answer.status == 429
    assert "retry-after" not in answer.headers


@pytest.mark.parametrize(
    ("label", "sent"), [("x" + "é" * 5000, "x" + "é" * 63), ("a\udc80", "a?")], ids=["long", "lone"]
)
def test_any_label_can_be_sent(web, label, sent):
    web.wrap(Check(TEN, label=label))
    assert web.ask().status == 200
    assert web.cluster.replicas[0].charges[0].label == sent.encode()


def test_rate_headers_are_opt_in_and_yield_to_the_applications(web):
    web.wrap([TEN, TWO])
    assert "x-ratelimit-limit" not in web.ask().headers
    web.wrap([TEN, TWO], rate_headers=True)
    web.headers = [("x-ratelimit-limit", "mine")]
    for expected in ("mine", "2"):
        assert [each for each in web.ask().header_list if "ratelimit" in each[0]] == [
            ("x-ratelimit-limit", expected),
            ("x-ratelimit-remaining", "0"),
        ]


def test_a_stream_starts_once_and_arrives_whole(web):
    web.wrap([TEN, LENIENT], rate_headers=True)
    web.steps = [b"", b"a", b"b", b"c"]
    assert web.ask().body == b"abc"
    assert web.samples() == 1


def test_respond_replaces_every_kind_of_refusal(web):
    def respond(request, cause, response):
        causes.append(type(cause))
        return replace(response, body="{}", content_type="application/json")

    causes = []
    web.wrap(lambda request: [TWO.cost(int(request.query))], respond=respond)
    answers = [web.ask(query="3"), web.ask(query="x")]
    web.wrap([TWO], client=offline(web), respond=respond)
    answers.append(web.ask())
    assert causes == [Decision, ValueError, NoServers]
    assert [(each.status, each.body) for each in answers] == [(n, b"{}") for n in (429, 400, 503)]
    assert {each.headers["content-type"] for each in answers} == {"application/json"}


def test_request_text_is_escaped_in_headers(web):
    web.wrap(
        [TWO.cost(3)], respond=lambda request, *_: Response(429, headers={"X-At": request.path})
    )
    assert web.ask(HOSTILE).headers["x-at"] == "/a%0D%0ASet-Cookie: x=1%1B[2J%00%E2%80%A8%C3%A9"


def test_a_label_from_a_request_is_escaped_in_the_log(web, caplog):
    web.wrap(lambda request: Check(TWO.cost(3), label=request.path), shadow=True)
    assert web.ask(HOSTILE * 99).status == 200
    (line,) = caplog.messages
    assert "Set-Cookie" in line and line.isascii() and line.isprintable() and len(line) < 1000


def test_shadow_mode_counts_and_logs_but_changes_no_response(web, caplog):
    caplog.set_level(logging.INFO, "ratelimitly.web")
    key = by_header("X-Key")
    web.wrap(lambda request: [TWO.per(key(request))], shadow=True, rate_headers=True)
    answers = [web.ask("/a", headers=[("X-Key", "s3cret")]) for _ in range(5)]
    assert {(each.status, "x-ratelimit-limit" in each.headers) for each in answers} == {
        (200, False)
    }
    assert [bool(decision) for decision in web.decisions] == [True] * 2 + [False] * 3
    statistics = web.middleware.statistics()
    assert (statistics.denied, statistics.would_refuse, statistics.refused) == (3, 3, 0)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO", "INFO"]
    assert all(text in caplog.messages[0] for text in ("429", "2/hour of 'two'"))
    assert "s3cret" not in caplog.text


def test_shadow_mode_refuses_nothing_in_an_outage(web):
    web.wrap([TWO], client=offline(web), shadow=True)
    assert web.ask().status == 200
    assert web.middleware.statistics().would_refuse == 1


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.parametrize(
    ("choice", "statuses"), [("allow", [200] * 3), ("deny", [503] * 3), ("local", [200, 200, 429])]
)
def test_each_choice_without_a_decision(web, choice, statuses, as_callback):
    on_unavailable = (lambda request, error: choice) if as_callback else choice
    web.wrap([TWO], client=offline(web), on_unavailable=on_unavailable)
    assert web.statuses(3) == statuses
    assert web.middleware.statistics().unavailable == 3


def test_the_unavailable_callback_gets_the_error_and_may_answer(web):
    web.cluster.replicas[0].mute()
    web.wrap([TWO], timeout=0.05, on_unavailable=lambda _, error: Response(502, repr(type(error))))
    started = time.monotonic()
    answer = web.ask()
    assert time.monotonic() - started < 1.5  # the horizon is 1.8 s
    assert (answer.status, answer.body) == (502, repr(TimedOut).encode())


def test_callbacks_that_return_the_wrong_thing_are_told(web):
    web.wrap([TWO], client=offline(web), on_unavailable=lambda *_: True)
    with pytest.raises(TypeError, match="'local' or a Response"):
        web.ask()
    web.wrap([TWO.cost(3)], respond=lambda *_: "no")
    with pytest.raises(TypeError, match=r"ratelimitly\.web\.Response"):
        web.ask()


def test_a_closed_client_does_not_fail_open_in_silence(web, caplog):
    client = web.new_client()
    client.close()
    web.wrap([TWO], client=client, on_unavailable="allow")
    assert web.statuses(3) == [200] * 3
    assert ["closed" in line for line in caplog.messages] == [True]


def test_the_default_wait_covers_the_first_lookup(web):
    def slow_resolver(_):
        time.sleep(0.7)  # longer than the horizon and the allowance for the queue together
        return web.cluster.endpoints

    web.wrap([TWO], client=web.new_client(resolver=slow_resolver, unit_ms=130))
    assert web.ask().status == 200


def test_the_default_wait_follows_the_policy_once_started(web):
    client = web.new_client(unit_ms=200)
    check, timeouts, clock = client.check, [], [100]
    client.check = lambda *items, label, timeout: timeouts.append(timeout) or check(*items)
    client._now_ms = lambda: clock[0] * 1000
    web.wrap([TEN], client=client)
    for clock[0] in (100, 101, 102, 999):
        web.ask()
    assert timeouts == [2.85, 1.85, 0.85, 0.85]


@pytest.mark.parametrize("error", [TimedOut(), Denied(None), ValueError()], ids=type)
def test_the_applications_errors_are_its_own(web, error):
    web.wrap([TEN, LENIENT], on_unavailable="allow")
    web.steps = [error]
    with pytest.raises(type(error)) as caught:
        web.ask()
    assert caught.value is error
    assert len(web.decisions) == 1


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize(
    ("status", "steps"), [(200, [b"", 0.04, b"a"]), (200, [0.04]), (500, [0.04, b"a"])]
)
def test_a_slow_answer_trips_the_guard(web, status, steps, local):
    web.wrap([TEN, BACKEND], client=local and offline(web), on_unavailable="local")
    web.status, web.steps = status, steps
    assert web.ask().status == status
    shed = web.ask()
    assert (shed.status, shed.headers["retry-after"]) == (503, "10")
    assert web.samples() == (0 if local else 1)  # none for the request that was shed


def test_a_slow_crash_is_reported(web):
    web.wrap([BACKEND])
    web.steps = [0.04, OSError()]
    with pytest.raises(OSError):
        web.ask()
    assert web.ask().status == 503


def test_quick_failures_are_not_reported(web):
    web.wrap([LENIENT])
    for web.status in (401, 404, 500):
        assert web.ask().status == web.status
    web.status, web.steps = 200, [OSError()]
    with pytest.raises(OSError):
        web.ask()
    assert web.samples() == 0


def test_a_long_stream_is_timed_to_its_first_byte(web):
    web.wrap([LENIENT])
    web.steps = [b"first", 0.5, b"last"]
    web.ask()
    web.steps = [b""]
    web.ask()
    assert web.samples() == 2
    assert web.decisions[1].guards[0].latency_ms < 500


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"limits": []}, ValueError, "limits is empty"),
        ({"limits": ["100/second"]}, TypeError, "Limit or a Guard, not str"),
        ({"limits": "100/second"}, TypeError, "limits must be a list"),
        ({"on_unavailable": "open"}, ValueError, "'allow', 'deny', 'local'"),
        ({"on_unavailable": None}, TypeError, "on_unavailable"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"reset_headers": "draft-99"}, ValueError, "'x-ratelimit', 'draft-8'"),
        ({"reset_headers": True}, ValueError, "reset_headers"),
        ({"on_verdict": "metrics"}, TypeError, "on_verdict"),
        ({"enabled": lambda: True}, TypeError, "True or False"),
        ({"charge_if": 401}, TypeError, "lambda status"),
        ({"limits": Check(TWO, charge_if=bool)}, ValueError, "give tokens back"),
        ({"respond": 429}, TypeError, "respond"),
        ({"max_local_buckets": 0}, ValueError, "max_local_buckets"),
        ({"client": object()}, TypeError, "client must be"),
    ],
)
def test_bad_settings_fail_at_once(web, options, error, text):
    with pytest.raises(error, match=text):
        web.wrap(**{"limits": [TWO], **options})


def test_on_unavailable_has_no_default(web):
    with pytest.raises(TypeError, match="on_unavailable"):
        web.Middleware(web.app, client=web.new_client(), limits=[TWO])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Limit("api", "100/mintue"),
        lambda: Guard("database", threshold_ms=0),
        lambda: Limit("api", "1/49 days"),  # over the key's quota
    ],
)
def test_a_mistake_in_the_callbacks_own_limits_is_the_applications_error(web, mistake):
    key = new_auth_key(rate_window_size_ms_max=2**20)
    web.wrap(lambda request: [mistake()], client=web.new_client(auth_key=key))
    with pytest.raises(ValueError):
        web.ask()


def test_a_fixed_window_over_the_keys_quota_fails_at_once(web):
    client = web.new_client(auth_key=new_auth_key(rate_window_size_ms_max=2**20))
    with pytest.raises(ValueError, match="rate_window_size_ms_max"):
        web.wrap([TWO], client=client)


def test_stacked_middlewares_show_the_tightest_limit(web):
    for outer, inner in [(TWO.per(1), TEN), (TEN, TWO.per(2))]:
        web.wrap([inner], rate_headers=True)
        web.middleware = web.Middleware(
            web.middleware,
            client=web.clients[-1],
            limits=[outer],
            on_unavailable="deny",
            rate_headers=True,
        )
        assert [value for name, value in web.ask().header_list if "ratelimit" in name] == ["2", "1"]


def test_the_stand_in_knows_what_was_spent_before_the_outage(web):
    web.wrap([TWO], on_unavailable="local")
    assert web.ask().status == 200
    web.clients[0].close()
    assert web.statuses(2) == [200, 429]


def test_fallback_and_shadow_outcomes_are_metrics(web):
    reader = InMemoryMetricReader()
    metrics = OpenTelemetryWebMetrics(meter_provider=MeterProvider([reader]), attributes={"a": 1})
    web.wrap([TWO], on_unavailable="local", shadow=True, on_verdict=metrics)
    web.statuses(3)
    web.clients[0].close()
    web.ask()
    web.wrap([TWO], client=offline(web), on_verdict=metrics)
    web.ask()
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert metric.name == "ratelimitly.web.requests"
    assert {tuple(each.attributes.values()): each.value for each in metric.data.data_points} == {
        (1, "granted", "none", "served"): 2,
        (1, "denied", "none", "would_refuse"): 1,
        (1, "unavailable", "local", "would_refuse"): 1,
        (1, "unavailable", "deny", "refused"): 1,
    }


def test_a_listener_that_raises_changes_nothing(web, caplog):
    web.wrap([TWO], on_verdict=lambda verdict: 1 / 0)
    assert web.statuses(3) == [200, 200, 429]
    assert "ZeroDivisionError" in caplog.text


def test_a_check_that_the_service_cannot_refund_is_never_charged(web):
    web.wrap(lambda request: Check(TWO, charge_if=bool))
    with pytest.raises(ValueError, match="give tokens back"):
        web.ask()
    assert not web.cluster.replicas[0].charges
