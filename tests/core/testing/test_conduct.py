"""The driver check catches each broken driver, and blames no correct one."""

from functools import partial
from math import inf

import pytest
from hypothesis import settings

from ratelimitly_core.testing import Cluster, Drop, FailSend, InvariantViolation, Simulation, Stall

from .drivers import BROKEN, CORRECT, Correct, Oversleeps, drive, drive_our_own, search


@pytest.mark.parametrize("driver", BROKEN, ids=lambda driver: driver.__name__)
def test_a_broken_driver_is_caught_within_100_examples(driver):
    with pytest.raises(InvariantViolation) as caught:
        search(partial(drive, driver), max_examples=100, report_multiple_bugs=False)
    assert caught.value.invariant == BROKEN[driver]
    assert caught.value.__notes__[0].startswith("Timeline:")


# The other correct drivers are milder forms of these, or have tests of their own.
@pytest.mark.parametrize("name", ["rounding", "ours-harsh", "ours-on-asyncio"])
def test_a_correct_driver_passes(name):
    search(CORRECT[name], max_examples=settings().max_examples // 4)


def test_a_stall_excuses_only_its_own_host_and_only_while_it_lasts():
    def run(driver, *stalls):
        driver(Simulation(faults=[Drop(), *stalls]).add_host()).run()

    run(Correct, Stall(after_ms=10, for_ms=15), Stall(after_ms=24, for_ms=90))
    for stall in (Stall(after_ms=10, for_ms=99, client=1), Stall(after_ms=10, for_ms=11)):
        with pytest.raises(InvariantViolation, match="ticks-on-time: a tick was due at 20 ms"):
            run(Oversleeps, stall)


@pytest.mark.parametrize("slack_ms", [5, inf])
def test_a_coarse_timer_can_be_allowed_for(slack_ms):
    driver = Oversleeps(host := Simulation(faults=[Drop()]).add_host())
    driver.engine = host.make_engine(max_tick_delay_ms=slack_ms)
    driver.run()
    assert driver.outcomes[0].result is None


def test_our_driver_keeps_to_one_clock_after_a_failed_send():
    cluster = Cluster(replicas=4, rtt_ms=(5, 26, 39, 10), dns_ms=5, dns_ttl_ms=50)
    faults = [
        Drop(kind="reply", probability=0.5, after_ms=66),
        FailSend(kind="report", probability=0.5, after_ms=66),
    ]
    simulation = Simulation(cluster, faults, seed=251)
    drive_our_own(simulation, harsh=True)  # which raises if a rule is broken
    assert simulation.requests_sent
