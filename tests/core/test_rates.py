import pytest

from ratelimitly_core import Limit

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


@pytest.mark.parametrize(
    ("text", "count", "window_ms", "standard"),
    [
        ("100/second", 100, 1000, "100/second"),
        ("100/s", 100, 1000, "100/second"),
        ("5 per minute", 5, MINUTE, "5/minute"),
        ("10/5s", 10, 5000, "10/5 seconds"),
        ("1,000/hour", 1000, HOUR, "1000/hour"),
        ("20 per 2 days", 20, 2 * DAY, "20/2 days"),
        ("50/250ms", 50, 250, "50/250 milliseconds"),
        ("  5\tPER\n10   Minutes ", 5, 10 * MINUTE, "5/10 minutes"),
        ("5 / 60 SEC", 5, MINUTE, "5/minute"),
        ("1_000_000/wk", 10**6, 7 * DAY, "1000000/week"),
        ("3/1.5h", 3, 90 * MINUTE, "3/90 minutes"),
        ("3/.5s", 3, 500, "3/500 milliseconds"),
        ("3/0.001s", 3, 1, "3/millisecond"),
        ("0/day", 0, DAY, "0/day"),
        ("4,294,967,295/4294967295ms", 2**32 - 1, 2**32 - 1, "4294967295/4294967295 milliseconds"),
    ],
)
def test_rates_read_as_people_write_them(text, count, window_ms, standard):
    limit = Limit("name", text)
    assert (limit.rate_limit, limit.window_size_ms, limit.rate) == (count, window_ms, standard)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "a count and a window"),
        ("100", "a count and a window"),
        ("-1/s", "a count and a window"),
        ("1e3/s", "a count and a window"),
        ("1 000/s", "a count and a window"),
        ("\u0661\u0660/s", "a count and a window"),
        ("10/s; 100/min", "more than one rate"),
        ("10/m", "minutes or months"),
        ("10/month", "months differ"),
        ("10/year", "49 days"),
        ("10/5", "no unit"),
        ("10/fortnight", "'fortnight' is not a unit"),
        ("0.5/s", "whole number"),
        ("1.000/hour", "whole number"),
        ("1,5/s", "commas may only group thousands"),
        ("10/1,5s", "commas may only group thousands"),
        ("10/0,500s", "commas may only group thousands"),
        ("10/1.500s", "decimals or thousands"),
        ("10/0.5ms", "whole number of milliseconds"),
        ("10/0s", "window must be from 1"),
        ("10/4294967296ms", "window must be from 1"),
        ("4294967296/s", "count must be from 0"),
        ("9" * 5000 + "/s", "at most 100 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unclear_rate_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=f"^rate .*{cause}"):
        Limit("name", text)


@pytest.mark.parametrize("rate", [100, b"1/s", None, [1, "s"]])
def test_a_rate_is_text(rate):
    with pytest.raises(TypeError, match=r"^rate must be a str"):
        Limit("name", rate)
