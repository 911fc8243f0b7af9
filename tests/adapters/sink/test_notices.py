import pytest

from ratelimitly._notices import run_notices
from ratelimitly_core.flow import CircuitBreakerRateLimitingStrategy, StrategyGate


def test_a_listeners_error_is_logged_and_the_rest_still_run(caplog):
    ran = []
    run_notices([lambda: 1 / 0, lambda: ran.append(1)])
    (record,) = caplog.records
    assert (ran, record.exc_info[0]) == ([1], ZeroDivisionError)


def test_an_interrupt_reaches_the_caller():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_notices([interrupted])


def test_a_breakers_changes_are_logged_with_one_warning_for_an_outage(caplog):
    caplog.set_level("INFO", "ratelimitly")
    gate = StrategyGate(CircuitBreakerRateLimitingStrategy(1, 100, 1))
    for now_ms, outcome in ((0, "failed"), (100, "failed"), (200, "succeeded")):
        assert gate.try_enter("call", now_ms=now_ms)
        gate.leave("call", outcome, now_ms=now_ms)
    run_notices(gate.take_notices())
    assert [(each.levelname, each.message.partition("from ")[2]) for each in caplog.records] == [
        ("WARNING", "closed to open"),
        ("INFO", "open to half-open"),
        ("INFO", "half-open to open"),
        ("INFO", "open to half-open"),
        ("INFO", "half-open to closed"),
    ]
