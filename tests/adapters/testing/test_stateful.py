import pytest
from hypothesis import Phase
from hypothesis.stateful import rule

from ratelimitly import ClientClosed, default_request_policy
from ratelimitly.testing import SimulatedClient
from ratelimitly.testing.stateful import SimulationMachine
from ratelimitly_core import testing
from ratelimitly_core.testing import Cluster, Crash, Drop, Fault, Partition
from tests.adapters.testing import machines
from tests.adapters.testing.machines import BlindRetry, TrustsTheLimit, failure_of, search


def test_the_default_examples_find_the_partition():
    """`machines.py` has the long runs, with ten seeds and 5,000 examples."""
    assert failure_of(TrustsTheLimit, 0, phases=[Phase.generate], report_multiple_bugs=False)


def test_the_blind_retry_shrinks_to_a_few_steps_that_can_be_pasted():
    phases = [Phase.generate, Phase.shrink]
    steps, timeline = failure_of(
        BlindRetry, 0, phases=phases, stateful_step_count=8, max_examples=500
    )
    assert len(steps) <= 3 and any("grants #2" in line for line in timeline)
    state = BlindRetry()
    exec("\n".join(steps), {"state": state, **vars(testing)})
    with pytest.raises(AssertionError):
        state.one_request_is_charged_for_each_email()
    state.teardown()
    with pytest.raises(ClientClosed):
        state.client.check(machines.EMAILS)


def test_the_timeline_of_a_partition_fits_a_screen():
    state = TrustsTheLimit()
    with pytest.raises(AssertionError) as failure:
        try:
            state.inject(Partition(replica=0, client=0))
            for worker in (0, 1, 1, 1):
                state.log_in(worker)
        finally:
            state.teardown()
    [note] = failure.value.__notes__
    assert len(note.splitlines()) <= 30 and "left out" not in note
    assert "sends #1 to replica 0: lost" in note and "granted by replica 1" in note


@pytest.mark.parametrize(
    "machine", [machines.CarefulRetry, machines.AllowsForPartitions, machines.WaitsOutagesOut]
)
def test_a_correct_application_passes(machine):
    search(machine, 0, max_examples=8, stateful_step_count=12)


def test_the_default_examples_meet_every_kind_of_fault():
    met = set()

    class Idle(SimulationMachine):
        cluster = Cluster(1)

        @rule()
        def do_nothing(self):
            pass

        def inject(self, fault):
            met.add(type(fault))

    search(Idle, 0)
    classes = [each for each in vars(testing).values() if isinstance(each, type)]
    assert met - {type(None)} == {each for each in classes if issubclass(each, Fault)} - {Fault}


def test_a_fault_replaces_the_last_but_not_the_users_own():
    state = BlindRetry()
    state.simulation.inject(Crash(replica=2))
    state.inject(Drop())
    state.pass_time(1, Partition())
    state.pass_time(2, None)
    assert [(each.at_ms, each.text) for each in state.simulation.timeline][1:] == [
        (0, "Drop() begins"),
        (1000, "Drop() ends"),
        (1000, "Partition() begins"),
        (3000, "Partition() ends"),
    ]


def test_a_class_chooses_its_cluster_and_clients():
    class Patient(SimulationMachine):
        cluster, client_count = Cluster(5), 3

        def new_client(self):
            return SimulatedClient(self.simulation, default_request_policy(100))

    state = Patient()
    assert len(state.simulation.replicas) == 5 and state.client is state.clients[0]
    assert [client.policy.unit_ms for client in state.clients] == [100] * 3


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"fault_kinds": Drop}, "must list classes of faults"),
        ({"fault_kinds": [Drop()]}, "must list classes of faults"),
        ({"client_count": 0}, "client_count must"),
        ({"cluster": 3}, "must be a Cluster"),
    ],
)
def test_bad_settings_are_named(attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        type("Machine", (SimulationMachine,), attributes)()
