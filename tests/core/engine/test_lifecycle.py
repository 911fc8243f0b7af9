"""Making an engine, giving calls up, closing, and the counters."""

import gc
import pickle
from dataclasses import FrozenInstanceError, asdict
from math import inf

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_CONFIG,
    RCLIENT_ERR_TIMEOUT,
    RCLIENT_OK,
    Complete,
    Engine,
    Resolve,
    Send,
    default_request_policy,
)
from tests.core.engine.rig import (
    ALL,
    DATABASE,
    MIDDLE,
    NEWEST,
    OLDEST,
    Rig,
    auth_info,
    endpoints,
    only,
    statuses,
)
from tests.core.reference import key_text

SAMPLES = [DATABASE.sample(1)]


def test_every_option_is_checked_and_named():
    for option, lowest, too_low in [
        ("dns_refresh_interval_ms", 0.5, 0),
        ("dns_wait_ms", 0.5, 0),
        ("max_in_flight", 1, 0),
        ("initial_in_flight", 1, 0),
        ("max_queued", 0, -1),
        ("max_queue_ms", 0.5, 0),
        ("report_delay_ms", 0, -1),
    ]:
        Rig(**{option: lowest}).start()
        with pytest.raises(ValueError, match=f"^{option} must"):
            Rig(**{option: too_low})
        with pytest.raises(TypeError, match=f"^{option} must"):
            Rig(**{option: "1"})
    with pytest.raises(ValueError, match=r"^size_bytes must be from 1 "):
        Rig().engine.set_receive_buffer(0)


def test_the_key_the_policy_and_the_sources_are_checked():
    for source in ("random_bytes", "unix_ms"):
        with pytest.raises(TypeError, match=f"^{source} must be a function, not int"):
            Rig(**{source: 1})
    with pytest.raises(TypeError, match="random_bytes"):
        Engine(auth_info(), unix_ms=int)
    with pytest.raises(TypeError, match=r"^auth_info must be an AuthKeyInfo: call parse_auth_key"):
        Rig(key=key_text())
    with pytest.raises(TypeError, match=r"^policy must be a RequestPolicy, not int"):
        Rig(20)


def test_the_horizon_is_checked_against_the_key_at_first_and_after_an_assignment():
    key, too_long = auth_info(ttl=6), default_request_policy(21)
    with pytest.raises(ValueError, match="63 ms"):
        Rig(too_long, key=key)
    rig = Rig(key=key)
    rig.engine.policy = too_long
    for _ in range(2):
        with pytest.raises(ValueError, match="63 ms"):
            rig.ask()
    rig.assert_idle()
    rig.engine.policy = default_request_policy()
    rig.start()


def test_a_new_engine_is_idle():
    engine = Rig(servers=()).engine
    assert (engine.has_events, engine.tick_by_ms, engine.deadline_ms) == (False, inf, None)
    counters = asdict(engine.statistics())
    assert counters.pop("window") == 32
    assert set(counters.pop("dropped").values()) == set(counters.values()) == {0}


def test_the_same_inputs_give_the_same_events():
    def run():
        rig = Rig()
        _, sends = rig.burst(50)
        return sends, rig.reply(sends[3], OLDEST), rig.run_until(1000)

    assert run() == run()


def test_a_request_cancelled_before_it_is_sent_is_never_sent():
    rig = Rig()
    rig.engine.cancel(rig.ask(timeout_ms=10))
    rig.assert_idle()


@pytest.mark.parametrize("replied", [(), (MIDDLE,), ALL[1:]])
def test_a_cancelled_request_sends_no_more_and_never_completes(replied):
    rig = Rig()
    send = rig.start()
    rig.feed(send, *replied)
    rig.engine.tick(now_ms=rig.at(0 if replied else 20).now_ms)
    rig.engine.cancel(send.handle)
    rig.engine.cancel(send.handle)
    assert rig.reply(send, OLDEST) == rig.run_until(1000) == []
    assert rig.statistics.cancelled == 1
    rig.assert_idle()


def test_cancelling_a_finished_or_unknown_handle_does_nothing():
    rig = Rig()
    send = rig.start()
    rig.feed(send, OLDEST)
    rig.engine.cancel(send.handle)
    rig.engine.cancel(12345)
    done, delivery = rig.events()
    assert (done.status, delivery.kind, rig.statistics.cancelled) == (RCLIENT_OK, "delivery", 0)


@pytest.mark.parametrize(
    ("timeout_ms", "times"), [(5, [5]), (20, [20]), (30, [20, 30]), (60, [20, 60]), (inf, [20, 60])]
)
def test_a_timeout_cuts_a_request_short(timeout_ms, times):
    rig = Rig()
    send = rig.start(timeout_ms=timeout_ms)
    timeline = rig.run_until(1000)
    assert [time for time, _ in timeline] == times
    assert timeline[-1][1] == Complete(send.handle, RCLIENT_ERR_TIMEOUT, None, True)
    rig.assert_idle()


def test_a_timeout_settles_for_the_best_reply_so_far():
    rig = Rig()
    rig.feed(rig.start(timeout_ms=5), NEWEST)
    time, done = rig.run_until(1000)[0]
    assert (time, done.result.server_id) == (5, NEWEST)


def test_no_replay_is_sent_once_the_caller_has_given_up():
    rig = Rig()
    rig.start(timeout_ms=30)
    rig.engine.tick(now_ms=rig.at(20).now_ms)
    assert rig.at(30).events() == []


def test_a_timeout_covers_the_lookup():
    rig = Rig(servers=())
    handle = rig.ask(timeout_ms=100)
    assert rig.run_until(1000)[1:] == [(100, Complete(handle, RCLIENT_ERR_TIMEOUT, None, False))]


def test_a_timeout_holds_after_the_longest_lookup_and_queue():
    rig = Rig(servers=(), dns_wait_ms=10, max_queue_ms=10, max_in_flight=1)
    rig.ask()
    rig.ask(timeout_ms=75)
    rig.events()
    rig.at(9).set_endpoints(endpoints(OLDEST))
    [first] = rig.events()
    rig.at(18).reply(first, OLDEST)
    assert [time for time, _ in rig.run_until(1000)] == [38, 75]


@pytest.mark.parametrize(("timeout_ms", "error"), [(0, ValueError), ("1", TypeError)])
def test_a_bad_timeout_changes_nothing(timeout_ms, error):
    rig = Rig()
    with pytest.raises(error, match=r"^timeout must"):
        rig.ask(timeout_ms=timeout_ms)
    rig.assert_idle()


def test_close_refuses_new_calls():
    rig = Rig(servers=())
    closing = rig.close()
    assert rig.events() == [Complete(closing, RCLIENT_OK, None)]
    handles = [rig.ask(), rig.submit(), rig.report(SAMPLES), rig.warm_up()]
    assert rig.events() == [Complete(each, RCLIENT_ERR_CONFIG, None, False) for each in handles]
    rig.assert_idle()


def test_close_ends_after_the_calls_in_flight_and_their_deliveries():
    rig = Rig(max_in_flight=1)
    handles, [first] = rig.burst(2)
    closings = [rig.close(), rig.close()]
    assert rig.events() == []
    *_, second = rig.reply(first, OLDEST)
    done, delivery, *closed = rig.reply(second, OLDEST)
    assert (done.handle, done.status, delivery.kind) == (handles[1], RCLIENT_OK, "delivery")
    assert closed == [Complete(handle, RCLIENT_OK, None) for handle in closings]
    rig.assert_idle()


def test_close_ends_when_the_last_call_is_cancelled_and_can_be_cancelled_itself():
    rig = Rig()
    send = rig.start()
    given_up, closing = rig.close(), rig.close()
    rig.engine.cancel(given_up)
    assert rig.events() == []
    rig.engine.cancel(send.handle)
    assert statuses(rig.events()) == {closing: RCLIENT_OK}


@pytest.mark.parametrize("call", [Rig.ask, lambda rig: rig.report(SAMPLES)])
def test_close_waits_for_a_call_that_waits_for_the_lookup(call):
    rig = Rig(servers=())
    handle, closing = call(rig), rig.close()
    ended = [(time, event.handle) for time, event in rig.run_until(9000)[1:]]
    assert ended == [(2000, handle), (2000, closing)]


def test_close_sends_the_batched_samples_first():
    rig = Rig(report_delay_ms=500)
    rig.report(SAMPLES)
    rig.events()
    closing = rig.close()
    assert [send.kind for send in rig.events()] == ["report"]
    assert statuses(rig.events()) == {closing: RCLIENT_OK}


def test_abort_ends_each_waiting_call_once_and_says_which_were_sent():
    rig = Rig(max_in_flight=2)
    decided = rig.start()
    rig.reply(decided, OLDEST)
    handles, _ = rig.burst(3)
    closing = rig.abort()
    assert rig.events() == [
        *(Complete(each, RCLIENT_ERR_CONFIG, None, each != handles[2]) for each in handles),
        Complete(closing, RCLIENT_OK, None),
    ]
    rig.assert_idle()


def test_abort_still_sends_the_reports_that_can_go_at_once():
    rig = Rig()
    report, closing = rig.report(SAMPLES), rig.abort()
    assert len(only(Send, rig.events())) == 1
    assert statuses(rig.events()) == {report: RCLIENT_OK, closing: RCLIENT_OK}


def test_a_late_lookup_does_not_revive_an_aborted_engine():
    rig = Rig(servers=())
    handles = [rig.ask(), rig.report(SAMPLES), rig.warm_up()]
    assert len(only(Resolve, rig.events())) == 1
    closing = rig.abort()
    assert statuses(rig.events()) == dict.fromkeys(handles, RCLIENT_ERR_CONFIG) | {closing: 0}
    rig.set_endpoints(endpoints(*ALL))
    rig.assert_idle()


def test_counters_add_up():
    rig = Rig()
    for _ in range(2):
        rig.reply(rig.start(), *ALL)
        denied = rig.start()
        rig.reply(denied, OLDEST, deficit=1)
        rig.feed(denied, MIDDLE, NEWEST, 7)
        rig.engine.cancel(rig.start().handle)
        rig.start()
        rig.run_until(rig.time + 100)
        rig.feed(denied, MIDDLE)
        rig.report(SAMPLES)
        rig.report([])
        rig.run_until(rig.time)
    counts = {name: count for name, count in vars(rig.statistics).items() if count}
    assert counts == {
        "requests": 8,
        **dict.fromkeys(["granted", "denied", "timeouts", "cancelled", "replays"], 2),
        **dict.fromkeys(["completion_deliveries", "reports_sent", "reports_failed"], 2),
        "datagrams_sent": 2 * (4 * 3 + 2 + 3 + 3),
        "datagrams_received": 2 * (3 + 4 + 1),
        "dropped": rig.statistics.dropped,
        "window": 32,
        "endpoints": 3,
    }
    assert rig.dropped == {"late": 4, "unknown_server": 2, "unknown_request": 2}


def test_statistics_are_an_immutable_snapshot():
    rig = Rig()
    snapshot = rig.statistics
    rig.receive_datagram(b"junk")
    assert (snapshot.dropped["malformed"], rig.statistics.dropped["malformed"]) == (0, 1)
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
    assert len(snapshot.dropped) == len(dict(snapshot.dropped))
    assert "'malformed': 0" in repr(snapshot)
    with pytest.raises(FrozenInstanceError):
        snapshot.requests = 1
    with pytest.raises(TypeError):
        snapshot.dropped["malformed"] = 1


def test_an_idle_engine_does_not_grow():
    def size(root):
        """How many references lead out of the containers and engine objects under `root`."""
        seen, pending = set(), [root]
        references = 0
        while pending:
            value = pending.pop()
            ours = type(value).__module__.startswith("ratelimitly_core")
            if id(value) not in seen and (ours or isinstance(value, dict | list | tuple | set)):
                seen.add(id(value))
                pending += (found := gc.get_referents(value))
                references += len(found)
        return references

    rig = Rig()
    sizes = []
    for _ in range(3):
        handles, sends = rig.burst(40)
        rig.engine.cancel(handles[1])
        rig.report(SAMPLES)
        rig.reply(sends[0], OLDEST)
        rig.run_until(rig.time + 10_000)
        sizes.append(size(rig.engine))
    assert sizes[0] == sizes[1] == sizes[2]


def test_the_cheap_deadline_alone_drives_the_engine_on_time():
    def run(next_time):
        rig = Rig(max_in_flight=2, max_queue_ms=25, report_delay_ms=33)
        timeline = []
        for start in (0, 3, 4, 18, 90):
            while (time := next_time(rig)) < start:
                timeline += [(time, event) for event in rig.at(time).tick()]
            rig.at(start).ask(timeout_ms=7 if start == 90 else None)
            rig.report(SAMPLES)
            timeline += rig.events()
        while (time := next_time(rig)) < inf:
            timeline += [(time, event) for event in rig.at(time).tick()]
        return timeline

    def cheap(rig):
        return rig.time if rig.engine.has_events else rig.engine.tick_by_ms - rig.now_ms + rig.time

    assert run(cheap) == run(lambda rig: inf if rig.deadline is None else rig.deadline)
