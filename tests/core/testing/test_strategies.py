import importlib
import sys

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from ratelimitly_core import RCLIENT_ERR_TIMEOUT, Limit, parse_auth_key
from ratelimitly_core.testing import Cluster, Fault, Simulation, strategies
from tests.core.generated import fewer_examples


@settings(max_examples=30)
@given(strategies.auth_keys(any_quotas=True))
def test_keys_parse(key):
    assert parse_auth_key(key).format_version == 1


@given(st.sampled_from([1, 5, 60, 2000]), st.data())
def test_policies_fit_their_horizon(longest_ms, data):
    policy = data.draw(strategies.policies(max_horizon_ms=longest_ms))
    assert policy.calculate_horizon_ms() <= longest_ms


@fewer_examples(3)
@given(
    strategies.auth_infos(),
    strategies.policies(),
    strategies.fault_plans(clients=2),
    st.lists(st.tuples(strategies.requests(), st.integers(0, 200)), min_size=1, max_size=4),
)
def test_any_key_policy_plan_and_requests_keep_the_rules(key, policy, faults, script):
    with Simulation(faults=faults, auth_info=key) as simulation:
        clients = [simulation.add_client(policy) for _ in range(2)]
        calls = [each.submit(*items, after_ms=at) for items, at in script for each in clients]
    assert all(call.status is not None for call in calls)


def test_plans_hold_every_kind_of_fault():
    seen = set()

    @given(strategies.fault_plans())
    def collect(plan):
        assert all(isinstance(fault, Fault) for fault in plan)
        seen.update(map(type, plan))

    collect()
    assert len(seen) == 12


@pytest.mark.parametrize("cluster", [None, Cluster(1)])
def test_a_failure_shrinks_to_one_fault(cluster):
    def times_out(simulation):
        with simulation:
            call = simulation.add_client().submit(Limit("api", "1/second"))
        return call.status == RCLIENT_ERR_TIMEOUT

    options = settings(max_examples=1000, phases=[Phase.generate, Phase.shrink])
    simplest = find(strategies.simulations(cluster), times_out, settings=options)
    assert simplest.cluster.replicas == 1
    assert sum(entry.text.endswith("begins") for entry in simplest.timeline) == 1


def test_without_hypothesis_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, strategies.__name__)
    with pytest.raises(ModuleNotFoundError, match=r"ratelimitly-core\[testing\]"):
        importlib.import_module(strategies.__name__)
