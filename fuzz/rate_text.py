"""Any text is refused with a `ValueError` that names the rate, or gives a rate that reads back."""

from ratelimitly_core import Limit


def check(data):
    try:
        limit = Limit("name", data.decode("utf-8", "surrogateescape"))
    except ValueError as error:
        assert str(error).startswith("rate ")
        return
    assert 0 <= limit.rate_limit < 2**32
    assert 0 < limit.window_size_ms < 2**32
    assert Limit("name", limit.rate) == limit
