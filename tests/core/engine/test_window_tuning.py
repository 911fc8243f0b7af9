"""The window's present steps and thresholds. Retuning it means changing these numbers."""

import pytest

from ratelimitly_core import default_request_policy
from tests.core.engine.rig import OLDEST, Rig, admitted


class Loaded:
    """A standing queue in front of one server whose lowest round trip has been seen."""

    def __init__(self, window=32, lowest_rtt_ms=1, **options):
        policy = default_request_policy(100)
        self.rig = Rig(policy, servers=[OLDEST], mode="cookie", initial_in_flight=window, **options)
        send = self.rig.start()
        self.rig.at(lowest_rtt_ms).reply(send, OLDEST)
        self.sends = self.rig.burst(3 * window)[1]

    def answer(self, requests, after_ms):
        """Answer the oldest requests in one pass, and return the window that follows."""
        self.rig.at(self.rig.time + after_ms)
        for _ in range(requests):
            self.rig.feed(self.sends.pop(0), OLDEST)
        self.sends += admitted(self.rig.events())
        return self.rig.statistics.window


@pytest.mark.parametrize(
    ("requests", "delay_ms", "window"),
    [(4, 0, 36), (4, 20, 36), (4, 21, 30), (16, 21, 24), (17, 21, 34), (17, 50, 34), (17, 51, 32)],
)
def test_prompt_replies_widen_the_window_and_delayed_ones_narrow_it(requests, delay_ms, window):
    """When one pass finds most requests answered, the delay was ours and is forgiven further."""
    assert Loaded().answer(requests, 1 + delay_ms) == window


def test_each_pass_is_judged_by_its_own_replies():
    loaded = Loaded()
    assert [loaded.answer(2, wait) for wait in (1, 60, 0)] == [34, 33, 32]


def test_the_window_is_left_alone_while_nothing_queues():
    rig = Rig(servers=[OLDEST])
    for send in rig.burst(32)[1]:
        rig.reply(send, OLDEST)
    rig.burst(1)
    rig.at(20).tick()
    assert rig.statistics.window == 32


@pytest.mark.parametrize("floor", [8, 3])
def test_a_path_that_has_become_slower_is_the_new_normal(floor):
    loaded = Loaded(window=floor)
    loaded.sends += loaded.rig.burst(10)[1]  # so that the queue outlasts the test
    assert loaded.answer(1, 60) == floor
    assert [loaded.answer(1, 0) for _ in range(8)] == [floor] * 7 + [floor + 1]


def test_after_any_delay_growth_is_cautious_until_a_quiet_spell():
    loaded = Loaded()
    assert loaded.answer(32, 60) == 32
    assert loaded.answer(32, 1) == 36
    loaded.answer(32, 1)
    loaded.sends = loaded.rig.at(loaded.rig.time + 1001).burst(96)[1]
    assert loaded.answer(32, 1) == 64


def test_time_spent_before_sending_counts_as_delay():
    loaded = Loaded()
    for send in loaded.sends:
        loaded.rig.engine.send_delayed(send, now_ms=loaded.rig.time + 30)
    assert loaded.answer(4, 31) == 30


@pytest.mark.parametrize(("lowest_rtt_ms", "window"), [(49, 16), (50, 32)])
def test_silent_first_rounds_halve_the_window_unless_the_server_is_far(lowest_rtt_ms, window):
    rig = Loaded(lowest_rtt_ms=lowest_rtt_ms).rig
    for _ in ("first round", "replay round"):
        rig.run_until(rig.time + 100)
        assert rig.statistics.window == window


@pytest.mark.parametrize(("quiet_ms", "window"), [(1000, 16), (1001, 8)])
def test_the_window_starts_small_again_after_a_quiet_spell(quiet_ms, window):
    loaded = Loaded(window=8)
    assert loaded.answer(8, 1) == 16
    loaded.answer(16, 1)
    assert len(loaded.rig.at(loaded.rig.time + quiet_ms).burst(40)[1]) == window


def test_max_in_flight_caps_the_first_window():
    assert len(Rig(max_in_flight=5).burst(9)[1]) == 5
