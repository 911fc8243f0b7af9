import pytest

from ratelimitly._notices import run_notices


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
