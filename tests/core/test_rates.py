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
        ("5/m", 5, MINUTE, "5/minute"),
        ("20/5m", 20, 5 * MINUTE, "20/5 minutes"),
        ("10r/s", 10, 1000, "10/second"),
        ("30r/m", 30, MINUTE, "30/minute"),
        ("10 req/s", 10, 1000, "10/second"),
        ("10 Requests per Second", 10, 1000, "10/second"),
        ("0.5/s", 1, 2000, "1/2 seconds"),
        (".25/m", 1, 4 * MINUTE, "1/4 minutes"),
        ("0.333/s", 1, 3004, "1/3004 milliseconds"),
        ("2.5/s", 2, 800, "2/800 milliseconds"),
        ("10.0/s", 10, 1000, "10/second"),
        ("0.0/s", 0, 1000, "0/second"),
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
        ("10/M", "minutes or months"),
        ("10/3M ", "minutes or months"),
        ("10/mo", "months differ"),
        ("10/month", "months differ"),
        ("10/year", "49 days"),
        ("10/5", "no unit"),
        ("10/fortnight", "'fortnight' is not a unit"),
        ("1.000/hour", "decimals or thousands"),
        ("1.000.000/hour", "not a plain number"),
        ("0.1/week", "window must be from 1"),
        ("10k/s", "a count and a window"),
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


@pytest.mark.parametrize(
    "text",
    [
        "1,000 per day; 50 per hour",
        "1,000/day,50/hour",
        "1000/d , 50/h",
        "1000/day|50/hour",
        " 1000/day;\n 50/hour; ",
        "1000/day; 50/hour; 50/60min",
    ],
)
def test_many_makes_one_limit_for_each_different_rate(text):
    assert Limit.many("api", text) == (Limit("api", "1000/day"), Limit("api", "50/hour"))


def test_many_takes_from_one_to_sixteen_rates():
    assert Limit.many("api", "5/s") == (Limit("api", "5/s"),)
    assert len(Limit.many("api", ";".join(f"{count}/s" for count in range(16)))) == 16


@pytest.mark.parametrize(
    ("rates", "error", "cause"),
    [
        (" ; ", ValueError, "from 1 to 16 rates.* not 0"),
        ("1/s;" * 17, ValueError, "from 1 to 16 rates.* not 17"),
        (" " * 1601, ValueError, "at most 1,600 characters"),
        ("1/s; 5/fortnight", ValueError, "rate '5/fortnight' can't be used"),
        ("1/s 5/min", ValueError, "';' between them"),
        (["1/s"], TypeError, "rates must be a str .* not list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_many_names_what_is_wrong(rates, error, cause):
    with pytest.raises(error, match=cause):
        Limit.many("api", rates)
