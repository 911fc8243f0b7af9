"""How long a request waits, and when it is sent again."""

from dataclasses import dataclass

from .checks import U16_MAX, U32_MAX, U64_MAX, BadType, BadValue, require_int

__all__ = [
    "ExponentialSchedule",
    "FixedSchedule",
    "LinearSchedule",
    "RequestPolicy",
    "Schedule",
    "default_request_policy",
]


class Schedule:
    """The length of each round, in units. A subclass's `get_gap` must always answer alike."""

    def get_gap(self, round_index: int) -> int:
        raise NotImplementedError("a Schedule subclass must define get_gap(round_index)")


@dataclass(frozen=True)
class FixedSchedule(Schedule):
    """Every round lasts `units`."""

    units: int

    def __post_init__(self) -> None:
        require_int("units", self.units, 1)

    def get_gap(self, round_index: int) -> int:
        require_int("round_index", round_index, 0)
        return self.units


@dataclass(frozen=True)
class LinearSchedule(Schedule):
    """Each round lasts `step_units` longer than the one before, up to `maximum_units`."""

    initial_units: int
    step_units: int
    maximum_units: int

    def __post_init__(self) -> None:
        require_int("initial_units", self.initial_units, 1)
        require_int("step_units", self.step_units, 1)
        require_int("maximum_units", self.maximum_units, self.initial_units)

    def get_gap(self, round_index: int) -> int:
        require_int("round_index", round_index, 0)
        return min(self.initial_units + round_index * self.step_units, self.maximum_units)


@dataclass(frozen=True)
class ExponentialSchedule(Schedule):
    """Each round lasts `factor` times as long as the one before, up to `maximum_units`."""

    initial_units: int
    factor: int
    maximum_units: int

    def __post_init__(self) -> None:
        require_int("initial_units", self.initial_units, 1)
        require_int("factor", self.factor, 2)
        require_int("maximum_units", self.maximum_units, self.initial_units)

    def get_gap(self, round_index: int) -> int:
        require_int("round_index", round_index, 0)
        # 32 doublings pass any maximum, so larger powers need not be computed.
        growth: int = self.factor ** min(round_index, 32)
        return min(self.initial_units * growth, self.maximum_units)


@dataclass(frozen=True)
class RequestPolicy:
    """A first round, `replay_count` replay rounds, and a final interval that only listens.

    Their sum is the horizon, which must not exceed the key's `dedup_ttl_ms_max`.

    Attributes:
        unit_ms: The length of one unit.
        replay_count: How many times a request without a reply is sent again.
        replay_gap: Each round's length in units.
        final_receive_units: The length of the final interval.
        completion_delivery: Whether a decided request goes once more to the replicas that have not
            replied, so that their counts agree with the others'.
    """

    unit_ms: int
    replay_count: int
    replay_gap: Schedule
    final_receive_units: int = 1
    completion_delivery: bool = True

    def __post_init__(self) -> None:
        require_int("unit_ms", self.unit_ms, 1, U64_MAX)
        require_int("replay_count", self.replay_count, 0, U16_MAX)
        if not isinstance(self.replay_gap, Schedule):
            raise BadType("replay_gap must be a Schedule, such as FixedSchedule(1)")
        require_int("final_receive_units", self.final_receive_units, 0)
        if not isinstance(self.completion_delivery, bool):
            raise BadType("completion_delivery must be True or False")

    def calculate_horizon_ms(self, dedup_ttl_ms_max: int = U32_MAX) -> int:
        """How long a request can last. Raises `ValueError` above the limit; 0 means no limit."""
        return timeline_ms(self, dedup_ttl_ms_max)[-1]


def timeline_ms(policy: RequestPolicy, dedup_ttl_ms_max: int) -> tuple[int, ...]:
    """When each round ends, counted from the first send, and then the horizon."""
    limit_ms = require_int("dedup_ttl_ms_max", dedup_ttl_ms_max, 0) or U32_MAX
    round_ends_ms = []
    elapsed_ms = 0
    for round_index in range(policy.replay_count + 1):
        gap = require_int("replay_gap.get_gap()", policy.replay_gap.get_gap(round_index), 0)
        elapsed_ms += gap * policy.unit_ms
        round_ends_ms.append(elapsed_ms)
    horizon_ms = elapsed_ms + policy.final_receive_units * policy.unit_ms
    if horizon_ms > limit_ms:
        raise BadValue(
            f"the policy's horizon of {horizon_ms:,} ms is over the dedup_ttl_ms_max of "
            f"{limit_ms:,} ms: lower unit_ms, replay_count or the gaps"
        )
    return (*round_ends_ms, horizon_ms)


def default_request_policy(unit_ms: int = 20) -> RequestPolicy:
    """One replay and one final unit: a horizon of three units."""
    return RequestPolicy(unit_ms, 1, FixedSchedule(1))
