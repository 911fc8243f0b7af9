from dataclasses import FrozenInstanceError, replace

import pytest

from ratelimitly_core import (
    ExponentialSchedule,
    FixedSchedule,
    LinearSchedule,
    RequestPolicy,
    Schedule,
    default_request_policy,
)

U32 = 2**32 - 1


class Listed(Schedule):
    def __init__(self, *gaps):
        self.gaps = gaps

    def get_gap(self, round_index):
        return self.gaps[round_index]


@pytest.mark.parametrize(
    ("schedule", "gaps", "last"),
    [
        (FixedSchedule(3), [3, 3, 3], 3),
        (LinearSchedule(2, 3, 10), [2, 5, 8, 10, 10], 10),
        (LinearSchedule(1, 1, U32), [1, 2, 3], U32),
        (ExponentialSchedule(2, 3, 60), [2, 6, 18, 54, 60, 60], 60),
        (ExponentialSchedule(1, 2, U32), [2**k for k in range(32)] + [U32], U32),
        (ExponentialSchedule(U32, U32, U32), [U32, U32], U32),
    ],
)
def test_gaps(schedule, gaps, last):
    assert [schedule.get_gap(k) for k in range(len(gaps))] == gaps
    assert schedule.get_gap(U32) == last
    with pytest.raises(ValueError, match=r"^round_index must"):
        schedule.get_gap(-1)


def test_every_number_is_checked_at_both_ends_of_its_range():
    policy = default_request_policy()
    for good, field, lowest, highest in [
        (FixedSchedule(1), "units", 1, U32),
        (LinearSchedule(1, 1, U32), "initial_units", 1, U32),
        (LinearSchedule(1, 1, 1), "step_units", 1, U32),
        (LinearSchedule(5, 1, 5), "maximum_units", 5, U32),
        (ExponentialSchedule(1, 2, U32), "initial_units", 1, U32),
        (ExponentialSchedule(1, 2, 1), "factor", 2, U32),
        (ExponentialSchedule(5, 2, 5), "maximum_units", 5, U32),
        (policy, "unit_ms", 1, 2**64 - 1),
        (policy, "replay_count", 0, 65_535),
        (policy, "final_receive_units", 0, U32),
    ]:
        for value in (lowest, highest):
            assert getattr(replace(good, **{field: value}), field) == value
        for value in (lowest - 1, highest + 1):
            with pytest.raises(ValueError, match=f"^{field} must be from {lowest} to {highest:,}"):
                replace(good, **{field: value})
        for value in (True, float(lowest), None):
            with pytest.raises(TypeError, match=f"^{field} must be an int"):
                replace(good, **{field: value})


def test_the_schedule_and_the_flag_have_their_own_types():
    with pytest.raises(TypeError, match=r"^replay_gap must be a Schedule, such as FixedSchedule"):
        RequestPolicy(1, 1, 1)
    with pytest.raises(TypeError, match=r"^completion_delivery must be True or False$"):
        RequestPolicy(1, 1, FixedSchedule(1), 1, 1)


def test_the_default_policy():
    policy = default_request_policy()
    assert policy == RequestPolicy(20, 1, FixedSchedule(1), 1, True)
    assert policy.calculate_horizon_ms() == 60
    assert default_request_policy(unit_ms=7).calculate_horizon_ms() == 21
    with pytest.raises(FrozenInstanceError):
        policy.unit_ms = 1


@pytest.mark.parametrize(
    ("policy", "horizon_ms"),
    [
        (RequestPolicy(1, 0, FixedSchedule(1), 0), 1),
        (RequestPolicy(10, 2, LinearSchedule(1, 2, 4), 3), 10 * (1 + 3 + 4 + 3)),
        (RequestPolicy(5, 3, ExponentialSchedule(1, 2, 6)), 5 * (1 + 2 + 4 + 6 + 1)),
        (RequestPolicy(2, 2, Listed(7, 1, 3)), 2 * (7 + 1 + 3 + 1)),
        (RequestPolicy(U32, 0, FixedSchedule(1), 0), U32),
    ],
)
def test_the_horizon_is_every_round_and_the_final_interval(policy, horizon_ms):
    for limit in ((), (0,), (horizon_ms,)):
        assert policy.calculate_horizon_ms(*limit) == horizon_ms


def test_a_horizon_over_the_limit_is_refused_with_both_numbers():
    with pytest.raises(ValueError, match=r"horizon of 60 ms .* 59 ms: lower unit_ms"):
        default_request_policy().calculate_horizon_ms(59)
    with pytest.raises(ValueError, match=r"^dedup_ttl_ms_max must"):
        default_request_policy().calculate_horizon_ms(-1)


@pytest.mark.parametrize("limit", [(), (0,)])
def test_no_limit_still_means_32_bits(limit):
    with pytest.raises(ValueError, match="horizon"):
        RequestPolicy(2**31, 0, FixedSchedule(1)).calculate_horizon_ms(*limit)


def test_a_custom_schedule_may_have_rounds_of_no_length_as_in_the_official_client():
    assert RequestPolicy(10, 1, Listed(0, 2)).calculate_horizon_ms() == 30


@pytest.mark.parametrize(
    ("gap", "error"), [(-1, ValueError), (2**32, ValueError), (1.5, TypeError)]
)
def test_a_custom_schedules_gaps_are_checked(gap, error):
    with pytest.raises(error, match=r"^replay_gap\.get_gap\(\) must"):
        RequestPolicy(1, 1, Listed(1, gap)).calculate_horizon_ms()


def test_a_subclass_without_get_gap_is_told_so():
    with pytest.raises(NotImplementedError, match=r"^a Schedule subclass must define get_gap"):
        RequestPolicy(1, 1, Schedule()).calculate_horizon_ms()
