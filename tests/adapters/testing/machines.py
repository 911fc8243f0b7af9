"""Applications as state machines, and the long runs that measure `SimulationMachine` by them.

python -m tests.adapters.testing.machines find [SEEDS]
python -m tests.adapters.testing.machines pass [EXAMPLES]
"""

import re
import sys
import time
from contextlib import suppress

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

from ratelimitly import Limit, NoDecision
from ratelimitly.testing.stateful import SimulationMachine
from ratelimitly_core.testing import Duplicate, Partition, Reorder

EMAILS = Limit("emails", "100/day")
LOGINS = Limit("logins", "3/minute")


class BlindRetry(SimulationMachine):
    emails = 0

    @rule()
    def send_email(self):
        self.emails += 1
        for _ in range(2):
            with suppress(NoDecision):
                self.client.check(EMAILS)
                return

    @invariant()
    def one_request_is_charged_for_each_email(self):
        assert len({charge.request_id for charge in self.simulation.charges()}) <= self.emails


class CarefulRetry(BlindRetry):
    @rule()
    def send_email(self):
        self.emails += 1
        for _ in range(2):
            try:
                self.client.check(EMAILS)
                return
            except NoDecision as error:
                if error.may_have_charged:
                    return


class TrustsTheLimit(SimulationMachine):
    client_count = 2
    grants = ()
    most = 3

    @rule(worker=st.integers(0, 1))
    def log_in(self, worker):
        client = self.clients[worker]
        asked = client.monotonic()
        with suppress(NoDecision):
            if client.check(LOGINS):
                self.grants += (asked,)
                assert sum(at > client.monotonic() - 60 for at in self.grants) <= self.most


class AllowsForPartitions(TrustsTheLimit):
    fault_kinds = (Partition, Duplicate, Reorder)
    most = 3 * 3  # each replica keeps the limit


class WaitsOutagesOut(SimulationMachine):
    @rule(cost=st.integers(0, 500))
    def call_a_model(self, cost):
        tokens = Limit("tokens", "1000/minute")
        decision = self.client.acquire(tokens.cost(100), on_no_decision="wait")
        assert decision.granted
        self.client.settle(decision, tokens.cost(cost))


def search(machine, number, **changes):
    """With the settings that a user gets, whatever profile is loaded."""
    defaults = settings(
        settings.get_profile("default"),
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(
        seed(number)(lambda: machine()), settings=settings(defaults, **changes)
    )


def failure_of(machine, number, **changes):
    """The steps and the timeline's lines."""
    try:
        search(machine, number, **changes)
    except AssertionError as error:
        timeline, *others = error.__notes__
        # An old hypothesis spreads a fault's fields over several lines.
        lines = re.sub(r",\n\s*", ", ", "\n".join(others)).splitlines()
        rules = ("send_email", "log_in", "inject", "pass_time")
        steps = [line for line in lines if line.removeprefix("state.").startswith(rules)]
        return steps, timeline.splitlines()[1:]
    return None


if __name__ == "__main__":
    if sys.argv[1] == "find":
        for machine in (BlindRetry, TrustsTheLimit):
            for number in range(int(*sys.argv[2:] or [10])):
                started = time.process_time()
                steps, timeline = failure_of(machine, number) or ([], [])
                faults = [step for step in steps if "for_ms=" in step] or "NOT FOUND"
                print(
                    f"{machine.__name__}, seed {number}: {len(steps)} steps, {len(timeline)} "
                    f"lines, {time.process_time() - started:.1f} s, {faults}"
                )
    else:
        for machine in (CarefulRetry, AllowsForPartitions, WaitsOutagesOut):
            started = time.process_time()
            search(machine, 0, max_examples=int(*sys.argv[2:] or [5000]))
            print(f"{machine.__name__} passes in {time.process_time() - started:.0f} s")
