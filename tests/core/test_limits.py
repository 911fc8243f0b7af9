import copy
import math
import pickle
from dataclasses import FrozenInstanceError
from enum import IntEnum, StrEnum
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly_core import (
    Guard,
    Limit,
    ServiceLatencyReport,
    r_client_derive_bucket_id,
    r_client_derive_latency_tracker_id,
)

API = Limit("api", "5/minute")


def test_a_limit_shares_the_bucket_that_the_official_functions_name():
    assert API.bucket_id == r_client_derive_bucket_id("api", 60_000, 5)
    assert API.tokens_requested == 1


def test_the_rate_is_part_of_the_bucket_but_its_spelling_is_not():
    assert Limit("api", "5 per 60s") == API
    assert Limit("api", "6/minute").bucket_id != API.bucket_id


def test_per_follows_the_documented_rule():
    name = b"api" + b"\xff\x03\0\0\0" + "né".encode() + b"\xff\x2c\x01\0\0" + b"x" * 300
    assert API.per("né", b"x" * 300).bucket_id == r_client_derive_bucket_id(name, 60_000, 5)
    assert API.per("a", "b") == API.per("a").per("b")


def test_a_part_counts_as_its_text():
    user = UUID(int=0xABC)
    assert API.per(user) == API.per("00000000-0000-0000-0000-000000000abc")
    same = 42, "42", b"42", IntEnum("Plan", {"A": 42}).A, StrEnum("Name", {"A": "42"}).A
    assert {API.per(part) for part in same} == {API.per("42")}


def test_users_text_cannot_name_another_bucket():
    limits = [
        API,
        API.per(""),
        API.per("", ""),
        API.per("a:b", "c"),
        API.per("a", "b:c"),
        API.per("a"),
        API.per("a\0"),
        API.per("a", "b"),
        API.per("ab"),
        API.per(b"a\xff\x01\0\0\0b"),
        API.per("\udcff"),
        API.per("\udcfe"),
        Limit("api\xff\x01\0\0\0a", "5/minute"),
        Limit("apia", "5/minute"),
    ]
    assert len({limit.bucket_id for limit in limits}) == len(limits)


@pytest.mark.parametrize("parts", [(), (None,), (True,), (1.5,), ("a", ["b"])])
def test_per_refuses_parts_without_one_clear_spelling(parts):
    with pytest.raises(TypeError, match=r"per\(\)"):
        API.per(*parts)


def test_per_takes_very_many_parts_and_refuses_more():
    name = b"api" + b"\xff\x01\0\0\0a" * 200_000
    assert API.per(*"a" * 200_000).bucket_id == r_client_derive_bucket_id(name, 60_000, 5)
    with pytest.raises(ValueError, match=r"^per\(\) takes at most 200,000 parts, not 300,000"):
        API.per(*"a" * 300_000)


def test_cost_changes_the_tokens_of_a_copy_only():
    for tokens in (0, 65_535):
        assert API.cost(tokens).tokens_requested == tokens
    assert API.cost(3).bucket_id == API.bucket_id
    assert API.cost(3).per("a") == API.per("a").cost(3)
    assert Limit("api", "5/minute") == API


@pytest.mark.parametrize(
    ("tokens", "error"),
    [(-1, ValueError), (65_536, ValueError), (1.0, TypeError), (True, TypeError)],
)
def test_a_bad_cost_is_told_the_range(tokens, error):
    with pytest.raises(error, match=r"^cost .* 0 to 65,535"):
        API.cost(tokens)


@pytest.mark.parametrize(("name", "error"), [(b"a", TypeError), ("\ud800", ValueError)])
def test_a_name_is_valid_text(name, error):
    with pytest.raises(error, match=r"^name "):
        Limit(name, "1/s")
    with pytest.raises(error, match=r"^name "):
        Guard(name, 1)


def test_a_repr_leaves_users_text_out():
    assert repr(API) == "Limit('api', '5/minute')"
    assert repr(API.per("token").cost(2)) == "Limit('api', '5/minute').per(...).cost(2)"


@pytest.mark.parametrize("value", [API.per("a").cost(2), Guard("db", 50, ttl_ms=1)])
def test_limits_and_guards_are_values(value):
    assert len({value, copy.deepcopy(value), pickle.loads(pickle.dumps(value))}) == 1
    with pytest.raises(FrozenInstanceError):
        value.name = "other"


def test_a_guards_settings_but_not_its_threshold_name_its_tracker():
    default = r_client_derive_latency_tracker_id("db", 10_000, 100, 5)
    assert Guard("db", 50).latency_tracker_id == Guard("db", 1).latency_tracker_id == default
    guard = Guard("db", 50, ttl_ms=1, max_samples=3, min_sample_threshold=2)
    assert guard.latency_tracker_id == r_client_derive_latency_tracker_id("db", 1, 3, 2)


@pytest.mark.parametrize(
    ("field", "value"),
    [("threshold_ms", 0), ("ttl_ms", 0), ("max_samples", 0), ("min_sample_threshold", -1)],
)
def test_a_guard_setting_out_of_range_is_refused(field, value):
    with pytest.raises(ValueError, match=f"^{field} must be from"):
        Guard("db", **{"threshold_ms": 50, field: value})


def test_a_guard_can_name_another_clients_tracker_whose_threshold_exceeds_its_samples():
    guard = Guard("g", 50, max_samples=4, min_sample_threshold=8)
    assert guard.latency_tracker_id == r_client_derive_latency_tracker_id("g", 10_000, 4, 8)


@pytest.mark.parametrize(
    ("latency", "sent"),
    [(0, 0), (49.99, 49), (float("inf"), 2**32 - 1), pytest.param(10**400, 2**32 - 1, id="huge")],
)
def test_a_sample_is_rounded_down_to_what_the_wire_holds(latency, sent):
    guard = Guard("db", 50)
    expected = ServiceLatencyReport(guard.latency_tracker_id, sent, 10_000, 100, 5)
    assert guard.sample(latency) == expected


@pytest.mark.parametrize(
    ("latency", "error"),
    [(-0.1, ValueError), (float("nan"), ValueError), ("1", TypeError), (True, TypeError)],
)
def test_a_sample_is_a_duration(latency, error):
    with pytest.raises(error, match=r"^latency_ms must"):
        Guard("db", 50).sample(latency)


LLM = Limit("llm", "2,000,050/minute", unit=100)


def test_a_unit_rounds_the_rate_down_and_names_the_bucket_by_what_is_sent():
    assert (LLM.rate_limit, LLM.capacity, LLM.rate) == (20_000, 2_000_000, "2000000/minute")
    assert LLM.bucket_id == r_client_derive_bucket_id("llm", 60_000, 20_000)
    assert (LLM.tokens, LLM.tokens_requested) == (1, 1)
    assert Limit("api", "5/minute", unit=1) == API
    assert Limit.many("llm", "2,000,000/minute", unit=100) == (LLM,)
    assert Limit("llm", "5,000,000,000/day", unit=1000).rate_limit == 5_000_000


@pytest.mark.parametrize(
    ("tokens", "sent"), [(0, 0), (1, 1), (100, 1), (101, 2), (120_000, 1200), (6_553_500, 65_535)]
)
def test_a_unit_rounds_each_cost_up(tokens, sent):
    limit = LLM.cost(7).cost(tokens).per("ada")
    assert (limit.tokens, limit.tokens_requested) == (tokens, sent)


def test_a_repr_shows_the_unit_and_the_cost_as_given():
    assert repr(LLM) == "Limit('llm', '2000000/minute', unit=100)"
    assert repr(LLM.cost(150)) == "Limit('llm', '2000000/minute', unit=100).cost(150)"


@pytest.mark.parametrize(
    ("limit", "tokens", "advice"),
    [
        (API, 120_000, r"0 to 65,535, not 120,000: .*unit=10\)"),
        (API, 655_350, r"unit=10\)"),
        (API, 655_351, r"unit=100\)"),
        (LLM, 6_553_501, r"0 to 6,553,500, .*unit=1000\)"),
        (API, 10**5000, "unit="),
        (LLM, -5, r"pass the true cost to settle\(\)"),
    ],
    ids=lambda _: "",
)
def test_a_cost_out_of_range_is_told_the_way_out(limit, tokens, advice):
    with pytest.raises(ValueError, match=advice):
        limit.cost(tokens)


@pytest.mark.parametrize(
    ("rate", "unit", "error", "cause"),
    [
        ("99/s", 100, ValueError, "less than one unit of 100"),
        ("5,000,000,000/day", 1, ValueError, "raise unit="),
        ("1/s", 0, ValueError, "^unit must be from 1"),
        ("1/s", 1.0, TypeError, "^unit must be an int"),
    ],
)
def test_a_unit_must_suit_its_rate(rate, unit, error, cause):
    with pytest.raises(error, match=cause):
        Limit("llm", rate, unit=unit)


def test_a_limit_that_was_pickled_before_units_still_works():
    old = copy.copy(API.cost(3))
    del vars(old)["unit"], vars(old)["_rounded_up_by"]
    assert pickle.loads(pickle.dumps(old)) == API.cost(3)
    assert (old.tokens, old.cost(2).tokens) == (3, 2)


def test_a_suffix_makes_the_flat_name_that_other_integrations_use():
    express = Limit("rl:", "5/minute")
    user = UUID(int=7)
    for suffix, name in [("né", "rl:né"), (42, "rl:42"), (user, f"rl:{user}"), ("", "rl:")]:
        assert express.with_suffix(suffix).bucket_id == r_client_derive_bucket_id(name, 60_000, 5)
    assert express.with_suffix("a").with_suffix(":b") == express.with_suffix("a:b")
    assert LLM.cost(150).with_suffix("a") == LLM.with_suffix("a").cost(150)


def test_a_suffix_is_hidden_and_cannot_imitate_a_part():
    limit = API.with_suffix("secret")
    assert (limit.name, repr(limit)) == ("api", "Limit('api', '5/minute').with_suffix(...)")
    assert repr(limit.per("a")) == "Limit('api', '5/minute').with_suffix(...).per(...)"
    for text in ("\xff\x01\0\0\0a", "\udcff\x01\0\0\0a"):
        assert API.with_suffix(text).bucket_id != API.per("a").bucket_id


@pytest.mark.parametrize("suffix", [b"a", None, True, 1.5])
def test_a_suffix_is_text(suffix):
    with pytest.raises(TypeError, match=r"^a suffix must be str, int or UUID, not "):
        API.with_suffix(suffix)


def test_a_suffix_cannot_follow_a_part():
    with pytest.raises(ValueError, match=r"per\(\) is not text"):
        API.per("a").with_suffix("b")


@pytest.mark.parametrize(
    ("rate", "burst", "paced"),
    [
        ("600/minute", 3, "3/300ms"),
        ("600/minute", 1, "1/100ms"),
        ("10/second", 3, "3/334ms"),
        ("10/second", 10, "10/second"),
        ("10/second", 99, "10/second"),
        ("0/second", 1, "0/second"),
    ],
)
def test_paced_is_the_same_rate_in_small_windows(rate, burst, paced):
    assert Limit("api", rate).paced(burst=burst) == Limit("api", paced)


@given(st.integers(1, 1000), st.integers(1000, 10**7), st.integers(1, 1000))
def test_paced_never_allows_more_in_the_first_window(count, window_ms, burst):
    paced = Limit("api", f"{count}/{window_ms}ms").paced(burst)
    assert paced.capacity == min(burst, count)
    assert paced.capacity * math.ceil(window_ms / paced.window_size_ms) <= count


def test_paced_commutes_with_the_other_methods_and_counts_in_tokens():
    tokens = Limit("llm", "60,000/minute", unit=100)
    assert tokens.paced(1050) == Limit("llm", "1000/second", unit=100)
    for change in (lambda it: it.per("a"), lambda it: it.with_suffix("a"), lambda it: it.cost(150)):
        assert change(tokens).paced(1000) == change(tokens.paced(1000)) != tokens.paced(1000)


@pytest.mark.parametrize(
    ("limit", "burst", "message"),
    [
        (API, 0, "burst must be from 1"),
        (API, 1.5, "burst must be an int"),
        (Limit("api", "10,000/second"), 9, "burst must be at least 10 for"),
        (Limit("llm", "60,000/minute", unit=100), 99, "burst must be at least 100 for"),
    ],
)
def test_a_burst_that_no_window_can_hold_is_refused(limit, burst, message):
    with pytest.raises((TypeError, ValueError), match=message):
        limit.paced(burst)
