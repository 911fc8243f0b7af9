"""What the engine knows of its servers across lookups, and shares with other engines."""

from dataclasses import replace

import pytest

from ratelimitly_core import (
    RCLIENT_ERR_DNS,
    RCLIENT_OK,
    ChangePort,
    FixedSchedule,
    RequestPolicy,
    Resolve,
    Send,
    default_request_policy,
)
from tests.core.engine.rig import (
    ALL,
    MIDDLE,
    NEWEST,
    OLDEST,
    UNIX_MS,
    Rig,
    auth_info,
    endpoint,
    endpoints,
    only,
    statuses,
    targets,
)
from tests.core.engine.test_membership import discovered, looks_up


def ids(rig):
    return tuple(each.server_id for each in rig.engine.endpoints)


def refreshing(found=None):
    rig = discovered(found, dns_refresh_interval_ms=10_000)
    assert looks_up(rig.at(10_000))
    return rig


@pytest.mark.parametrize(
    ("found", "unresolved", "kept"),
    [
        ((MIDDLE, NEWEST), [OLDEST], ALL),
        ((NEWEST,), [OLDEST], (OLDEST, NEWEST)),
        ((), [OLDEST, MIDDLE], (OLDEST, MIDDLE)),
        ((OLDEST,), [999], (OLDEST,)),
    ],
)
def test_a_listed_server_keeps_its_address_through_a_failed_lookup(found, unresolved, kept):
    rig = refreshing()
    rig.set_endpoints(endpoints(*found), unresolved=unresolved)
    assert (targets(rig.start()), rig.statistics.lookup_failures) == (kept, 1)
    assert looks_up(rig.at(10_100))


def test_a_family_that_gets_no_answer_matters_only_if_it_had_an_address():
    six = replace(endpoint(OLDEST), family=10, address=("::1", 9, 0, 0))
    moved = endpoint(OLDEST, port=7)
    for known, kept, failures in (([endpoint(OLDEST)], [], 0), ([endpoint(OLDEST), six], [six], 1)):
        rig = refreshing(known)
        rig.set_endpoints([moved], unresolved=[OLDEST])
        assert (rig.engine.endpoints, rig.statistics.lookup_failures) == ((moved, *kept), failures)
        assert looks_up(rig.at(10_100)) == bool(failures)


def test_static_endpoints_stay_static_whatever_is_unresolved():
    rig = Rig(servers=())
    rig.set_endpoints(endpoints(MIDDLE), unresolved=[OLDEST])
    assert not looks_up(rig.at(10**9))


def test_a_dead_server_is_still_known_to_be_dead_after_a_refresh():
    rig = discovered(endpoints(*ALL, ttl_ms=200))
    rig.reply(rig.start(), OLDEST, MIDDLE)
    rig.run_until(100)
    rig.at(200).warm_up()
    assert only(Resolve, rig.events())
    rig.set_endpoints(endpoints(*ALL, ttl_ms=200))
    send = rig.start()
    rig.feed(send, MIDDLE)
    assert not rig.receive_datagram(rig.reply_data(send, OLDEST)), "a reply is still expected"


def give_up_after(rig, wait_ms):
    send = rig.start()
    rig.at(rig.time + wait_ms).tick()
    rig.engine.cancel(send.handle)
    return send


@pytest.mark.parametrize(("unit_ms", "silence_ms"), [(20, 20), (100, 100)])
def test_silence_brings_a_lookup_forward_however_the_calls_end(unit_ms, silence_ms):
    for waited_ms, is_suspect in ((silence_ms - 1, False), (silence_ms, True)):
        rig = discovered(policy=default_request_policy(unit_ms))
        rig.events()
        give_up_after(rig.at(2000), 5)
        give_up_after(rig.at(2000 + waited_ms - 5), 5)
        assert looks_up(rig) == is_suspect


def test_a_long_first_round_does_not_put_that_off():
    key = replace(auth_info(), dedup_ttl_ms_max=2000)
    rig = discovered(policy=RequestPolicy(2000, 0, FixedSchedule(1), 0), key=key)
    rig.events()
    give_up_after(rig.at(2000), 500)
    assert looks_up(rig)


def test_calls_that_give_up_while_the_servers_answer_bring_nothing_forward():
    rig = discovered()
    rig.events()
    for time in range(2000, 2100, 10):
        send = give_up_after(rig.at(time), 5)
        rig.at(time + 6).reply(send, *ALL)
    slow = rig.start()
    rig.at(2110).reply(rig.start(), *ALL)
    rig.at(2150).engine.receive_datagram(b"", now_ms=rig.now_ms)
    rig.engine.cancel(slow.handle)
    assert not looks_up(rig)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_reply_under_a_new_id_brings_a_lookup_forward_once_a_second(has_ended):
    rig = discovered()
    rig.events()
    send = rig.at(990).start()
    if has_ended:
        rig.reply(send, OLDEST)
    rig.reply(send, 999)
    rig.reply(send, *ALL)
    assert not looks_up(rig.at(999))
    assert looks_up(rig.at(1000))


def test_engines_that_share_make_one_lookup_and_both_use_it():
    first = Rig(servers=())
    second = Rig(servers=(), shares_with=first.engine)
    first.ask()
    request, warm_up = second.ask(), second.warm_up()
    assert [type(each) for each in first.events() + second.events()] == [Resolve]
    first.set_endpoints(endpoints(*ALL))
    events = second.tick()
    assert ([send.handle for send in only(Send, events)], ids(second)) == ([request], ALL)
    assert statuses(events) == {warm_up: RCLIENT_OK}
    assert (first.statistics.lookups, second.statistics.lookups) == (1, 0)


def test_they_share_a_failed_lookup_and_its_back_off():
    first = Rig(servers=())
    second = Rig(servers=(), shares_with=first.engine)
    first.ask()
    request = second.ask()
    second.events()
    first.resolve_failed()
    assert statuses(second.tick()) == {request: RCLIENT_ERR_DNS}
    assert not looks_up(second)


def test_they_change_port_once_a_second_between_them():
    first = Rig(steering=True)
    second = Rig(servers=(), steering=True, shares_with=first.engine)
    changes = [
        ChangePort() in rig.at(time).reply(rig.start(), *ALL, keep_port=0)
        for rig, time in ((first, 0), (second, 999), (second, 1000))
    ]
    assert changes == [True, False, True]


def test_bad_settings_are_named():
    with pytest.raises(TypeError, match=r"^shares_with must be an Engine, not str$"):
        Rig(shares_with="other")
    with pytest.raises(TypeError, match=r"^steering must be True or False$"):
        Rig(steering="no")


def test_a_wall_clock_in_floats_is_cut_to_whole_milliseconds():
    rig = Rig(unix_ms=lambda: UNIX_MS + 0.9)
    first = rig.start()
    [replay] = rig.at(20).tick()
    assert first.data[28:36] == replay.data[28:36] == UNIX_MS.to_bytes(8, "little")
