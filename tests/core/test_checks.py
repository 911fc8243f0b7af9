"""Numbers too large for a float, wherever a number is taken."""

from math import inf

import pytest

from ratelimitly import Limit
from ratelimitly.testing import SimulatedClient
from ratelimitly_core.checks import require_number

API = Limit("api", "5/minute")


@pytest.mark.parametrize("method", ["check", "acquire"])
def test_a_timeout_too_large_for_a_float_is_refused(method):
    with SimulatedClient() as client:
        with pytest.raises(ValueError, match=r"^timeout is too large"):
            getattr(client, method)(API, timeout=10**400)
        assert client.check(API).limits[0].used == 1


@pytest.mark.parametrize("method", ["check", "acquire"])
@pytest.mark.parametrize("power", [19, 300, 308])
def test_a_timeout_that_fits_a_float_works_even_if_its_milliseconds_do_not(method, power):
    with SimulatedClient() as client:
        assert getattr(client, method)(API, timeout=10**power)


@pytest.mark.parametrize("option", ["dns_wait_ms", "max_queue_ms", "report_delay_ms"])
def test_an_option_too_large_for_a_float_is_refused(option):
    with pytest.raises(ValueError, match=f"^{option} is too large"):
        SimulatedClient(**{option: 10**400})


@pytest.mark.parametrize("value", [1, 2**64 - 1, 0.5, inf])
def test_an_ordinary_number_comes_back_as_it_is(value):
    assert require_number("field", value) is value
