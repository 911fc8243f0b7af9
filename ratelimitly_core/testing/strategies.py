"""Hypothesis strategies. Each shrinks towards the plainest value: one replica, no fault."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

try:
    from hypothesis import strategies as st
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "hypothesis is not installed: install ratelimitly-core[testing]", name="hypothesis"
    ) from None

from ..checks import U32_MAX, U64_MAX, require_int
from ..credential import AuthKeyInfo, encode_auth_key
from ..limits import Guard, Limit
from ..policy import ExponentialSchedule, FixedSchedule, LinearSchedule, RequestPolicy
from ._cluster import Cluster
from ._faults import (
    ClockSkew,
    Corrupt,
    Crash,
    Delay,
    DnsChange,
    DnsFailure,
    Drop,
    Duplicate,
    FailSend,
    Fault,
    Partition,
    Reorder,
    Stall,
)
from ._simulation import Simulation

__all__ = [
    "auth_infos",
    "auth_keys",
    "clusters",
    "fault_plans",
    "guards",
    "limits",
    "policies",
    "requests",
    "simulations",
]

# Few names, so that requests meet in the same buckets.
_NAMES = st.sampled_from(["a", "b", "c"])


def _powers_of_two(highest: int) -> st.SearchStrategy[int]:
    return st.sampled_from([1 << code for code in range(highest, -1, -1)])


def auth_infos(*, any_quotas: bool = False) -> st.SearchStrategy[AuthKeyInfo]:
    """Parsed keys of both modes. Unless `any_quotas`, they allow every policy and limit here."""
    return st.builds(
        AuthKeyInfo,
        auth_type=st.sampled_from(["aes", "cookie"]),
        format_version=st.just(1),
        key_id=st.integers(0, U64_MAX),
        secret=st.binary(min_size=32, max_size=32),
        rate_buckets_max=_powers_of_two(24) if any_quotas else st.just(2**24),
        latency_services_max=_powers_of_two(24) if any_quotas else st.just(2**24),
        metrics_labels_max=_powers_of_two(31),
        latency_buffer_size_max=_powers_of_two(15),
        dedup_ttl_ms_max=st.sampled_from(range(2000, 0, -10)) if any_quotas else st.just(2000),
        rate_window_size_ms_max=(
            st.just(U32_MAX) | _powers_of_two(30) if any_quotas else st.just(U32_MAX)
        ),
    )


def auth_keys(*, any_quotas: bool = False) -> st.SearchStrategy[str]:
    """The text of `auth_infos`."""
    return auth_infos(any_quotas=any_quotas).map(encode_auth_key)


def policies(*, max_horizon_ms: int = 2000) -> st.SearchStrategy[RequestPolicy]:
    """Policies with every kind of schedule, and a horizon of at most `max_horizon_ms`."""
    require_int("max_horizon_ms", max_horizon_ms, 1)
    units, most = st.integers(1, 3), st.integers(3, 8)
    schedules = (
        st.builds(FixedSchedule, units)
        | st.builds(LinearSchedule, units, units, most)
        | st.builds(ExponentialSchedule, units, st.integers(2, 3), most)
    )

    def fit(policy: RequestPolicy) -> RequestPolicy:
        longest_unit_ms = max_horizon_ms // replace(policy, unit_ms=1).calculate_horizon_ms()
        if not longest_unit_ms:
            return RequestPolicy(1, 0, FixedSchedule(1), 0, policy.completion_delivery)
        return replace(policy, unit_ms=min(policy.unit_ms, longest_unit_ms))

    return st.builds(
        RequestPolicy,
        st.integers(1, 50),
        st.integers(0, 4),
        schedules,
        st.integers(0, 2),
        st.booleans(),
    ).map(fit)


def limits() -> st.SearchStrategy[Limit]:
    """Small limits that soon deny, with costs from 0 to 3."""
    return st.builds(
        lambda name, rate, cost: Limit(name, rate).cost(cost),
        _NAMES,
        st.sampled_from(["1000/second", "5/second", "2/50ms", "1/minute"]),
        st.sampled_from([1, 2, 3, 0]),
    )


def guards() -> st.SearchStrategy[Guard]:
    """Guards that one slow sample can trip."""
    return st.builds(Guard, _NAMES, st.integers(1, 100), min_sample_threshold=st.integers(1, 2))


def requests() -> st.SearchStrategy[tuple[Limit | Guard, ...]]:
    """The arguments of one `check` or `submit`: one to four limits and guards."""
    return st.lists(limits() | guards(), min_size=1, max_size=4).map(tuple)


@st.composite
def _clusters(draw: st.DrawFn, max_replicas: int) -> Cluster:
    replicas = draw(st.integers(1, max_replicas))
    rtts_ms = st.lists(st.integers(0, 50), min_size=replicas, max_size=replicas)
    return Cluster(
        replicas,
        rtt_ms=draw(st.just(2) | rtts_ms),
        jitter_ms=draw(st.sampled_from([0, 1, 20])),
        dns_ms=draw(st.sampled_from([0, 5, 100])),
        dns_ttl_ms=draw(st.sampled_from([30_000, 50])),
    )


def clusters(*, max_replicas: int = 4) -> st.SearchStrategy[Cluster]:
    """Near and distant replicas. They lose nothing: a `Drop` in a fault plan shrinks better."""
    return _clusters(require_int("max_replicas", max_replicas, 1, 64))


def fault_plans(
    *, replicas: int = 3, clients: int = 1, within_ms: int = 200, max_size: int = 5
) -> st.SearchStrategy[list[Fault]]:
    """Lists of faults of every kind, each beginning `within_ms`. Some never end."""
    indexes = st.integers(0, require_int("replicas", replicas, 1) - 1)
    times_ms = st.integers(0, require_int("within_ms", within_ms, 1))
    lengths_ms = st.integers(1, within_ms)
    timing = {"after_ms": times_ms, "for_ms": lengths_ms}
    on_client = {**timing, "client": st.integers(0, require_int("clients", clients, 1) - 1)}
    on_path = {**on_client, "replica": indexes}
    picking = {
        **on_path,
        "skip": st.integers(0, 2),
        "count": st.integers(1, 4),
        "probability": st.sampled_from([0.5, 0.1]),
    }
    kinds = st.sampled_from([None, "reply", "request", "reply", "request", "report"])
    faults = st.one_of(
        _faults(Drop, picking, kind=kinds),
        _faults(Delay, {**picking, "jitter_ms": times_ms}, kind=kinds, by_ms=lengths_ms),
        _faults(Duplicate, picking, kind=kinds, gap_ms=times_ms),
        _faults(Reorder, picking, kind=kinds),
        _faults(Corrupt, picking, kind=kinds),
        _faults(FailSend, picking, kind=st.sampled_from([None, "request", "report"])),
        _faults(Partition, on_path),
        _faults(Crash, {**timing, "replica": indexes}),
        _faults(DnsFailure, on_client),
        _faults(DnsChange, on_client, replicas=st.lists(indexes, unique=True)),
        _faults(ClockSkew, on_client, by_ms=st.sampled_from([1000, 60_000, -60_000])),
        _faults(Stall, on_client, for_ms=lengths_ms),
    )
    return st.lists(faults, max_size=max_size)


def _faults(
    make: type[Fault],
    narrowing: Mapping[str, st.SearchStrategy[Any]],
    **required: st.SearchStrategy[Any],
) -> st.SearchStrategy[Fault]:
    # Few fields are narrowed at once: a fault narrowed in every way would hardly ever bite.
    narrowed = st.one_of([st.tuples(st.just(name), narrowing[name]) for name in narrowing])
    return st.builds(
        lambda fields, more: make(**{**fields, **dict(more)}),
        st.fixed_dictionaries(required),
        st.just([]) | st.lists(narrowed, min_size=1, max_size=4),
    )


# Building the strategy costs more than drawing from it.
_plans_for = lru_cache(fault_plans)


@st.composite
def _simulations(
    draw: st.DrawFn, cluster: st.SearchStrategy[Cluster], clients: int, within_ms: int
) -> Simulation:
    drawn = draw(cluster)
    faults = draw(_plans_for(replicas=drawn.replicas, clients=clients, within_ms=within_ms))
    return Simulation(drawn, faults, seed=draw(st.integers(0, U32_MAX)))


def simulations(
    cluster: Cluster | None = None, *, clients: int = 1, within_ms: int = 200
) -> st.SearchStrategy[Simulation]:
    """Fresh simulations of `cluster`, or of any, each with a fault plan and a seed."""
    return _simulations(clusters() if cluster is None else st.just(cluster), clients, within_ms)
