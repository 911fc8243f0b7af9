import pytest

from ratelimitly_core import r_client_derive_bucket_id as bucket_id
from ratelimitly_core import r_client_derive_latency_tracker_id as tracker_id


def test_any_kind_of_bytes_names_the_same_bucket_as_its_text():
    names = "é", b"\xc3\xa9", bytearray(b"\xc3\xa9"), memoryview(b"\xc3\xa9")
    assert len({bucket_id(name, 1, 1) for name in names}) == 1


def test_names_are_not_normalised_trimmed_or_cut_at_a_zero():
    names = "é", "e\u0301", "É", "é ", "é\0", "é\0x"
    assert len({bucket_id(name, 1, 1) for name in names}) == len(names)


@pytest.mark.parametrize(
    ("derive", "fields"),
    [
        (bucket_id, ["bucket_name", "window_size_ms", "rate_limit"]),
        (tracker_id, ["latency_tracker_name", "ttl_ms", "max_samples", "min_sample_threshold"]),
    ],
)
def test_each_argument_is_checked_and_named(derive, fields):
    name, *settings = fields
    good = {name: "name", **dict.fromkeys(settings, 0)}
    assert len(derive(**good)) == 16
    cases = [(name, None, TypeError), (name, "\ud800", ValueError)]
    for setting in settings:
        cases += [(setting, value, ValueError) for value in (-1, 2**32, 10**5000)]
        cases += [(setting, value, TypeError) for value in (True, 1.0, "1")]
    for field, value, error in cases:
        with pytest.raises(error, match=f"^{field} "):
            derive(**good | {field: value})
