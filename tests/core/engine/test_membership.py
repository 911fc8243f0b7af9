"""When the engine looks its servers up, and what it does with the answer."""

from dataclasses import replace

import pytest

from ratelimitly_core import RCLIENT_ERR_DNS, RCLIENT_OK, Complete, Resolve, Send
from tests.core.engine.rig import (
    ALL,
    DATABASE,
    MIDDLE,
    NEWEST,
    OLDEST,
    Rig,
    endpoint,
    endpoints,
    only,
    statuses,
    targets,
)

CALLS = [Rig.ask, lambda rig: rig.report([DATABASE.sample(1)]), lambda rig: rig.warm_up()]
each_call = pytest.mark.parametrize("call", CALLS, ids=["request", "report", "warm-up"])


def looks_up(rig):
    """Whether a call made now starts a lookup."""
    handle = rig.ask()
    events = rig.events()
    rig.engine.cancel(handle)
    return bool(only(Resolve, events))


def discovered(found=None, **options):
    rig = Rig(servers=(), **options)
    assert looks_up(rig)
    rig.set_endpoints(found or endpoints(*ALL))
    return rig


def assert_next_lookup_at(rig, time):
    assert not looks_up(rig.at(time - 0.01))
    assert looks_up(rig.at(time))


@pytest.mark.parametrize(
    ("dns_srv", "name"), [(None, "c-4242.p0.ratelimitly.com"), ("own.test", "own.test")]
)
def test_the_first_calls_share_one_lookup(dns_srv, name):
    rig = Rig(servers=(), dns_srv=dns_srv)
    handles = [rig.ask(), rig.ask()]
    assert rig.events() == [Resolve(name)]
    handles.append(rig.at(1500).ask())
    assert rig.events() == []
    rig.at(1999).set_endpoints(endpoints(*ALL))
    assert [send.handle for send in rig.events()] == handles
    assert rig.deadline == 2019


def test_a_warm_up_sends_nothing():
    rig = Rig(servers=())
    handle = rig.warm_up()
    assert only(Resolve, rig.events())
    rig.set_endpoints(endpoints(OLDEST))
    assert rig.events() == [Complete(handle, RCLIENT_OK, None)]
    rig.assert_idle()


@each_call
@pytest.mark.parametrize(("options", "wait"), [({}, 2000), ({"dns_wait_ms": 30}, 30)])
def test_each_call_waits_its_own_time_for_a_lookup(call, options, wait):
    rig = Rig(servers=(), **options)
    first = call(rig)
    rig.events()
    second = call(rig.at(7))
    assert rig.run_until(9000) == [
        (wait, Complete(first, RCLIENT_ERR_DNS, None, False)),
        (wait + 7, Complete(second, RCLIENT_ERR_DNS, None, False)),
    ]
    rig.assert_idle()


@each_call
@pytest.mark.parametrize("fail", [lambda r: r.resolve_failed(), lambda r: r.set_endpoints([])])
def test_a_failed_lookup_ends_its_waiters_and_the_next_call_at_once(call, fail):
    rig = Rig(servers=())
    waiting = call(rig)
    rig.events()
    fail(rig.at(5))
    assert rig.deadline == 5
    assert rig.events() == [Complete(waiting, RCLIENT_ERR_DNS, None, False)]
    meanwhile = call(rig.at(50))
    assert rig.events() == [Complete(meanwhile, RCLIENT_ERR_DNS, None, False)]
    rig.assert_idle()


@each_call
def test_a_call_can_be_cancelled_during_the_lookup(call):
    rig = Rig(servers=())
    handle = call(rig)
    rig.events()
    rig.engine.cancel(handle)
    rig.set_endpoints(endpoints(*ALL))
    rig.assert_idle()


def test_static_endpoints_are_never_looked_up():
    rig = Rig(servers=())
    rig.resolve_failed()
    rig.set_endpoints(endpoints(*ALL, ttl_ms=10))
    rig.resolve_failed()
    rig.start()
    rig.run_until(10**9)
    assert not looks_up(rig)
    assert (rig.statistics.lookups, rig.statistics.lookup_failures) == (0, 0)


@pytest.mark.parametrize(
    ("ttls", "options", "after"),
    [
        ((9000, 0, 4000), {}, 4000),
        ((0, 0, 0), {}, 300_000),
        ((900_000,), {}, 300_000),
        ((9000,), {"dns_refresh_interval_ms": 50}, 50),
    ],
)
def test_a_refresh_is_due_after_the_smallest_positive_ttl(ttls, options, after):
    found = [endpoint(server_id, ttl_ms=ttl) for server_id, ttl in enumerate(ttls)]
    assert_next_lookup_at(discovered(found, **options), after)


@each_call
def test_a_refresh_starts_on_use_and_holds_no_call_up(call):
    rig = discovered()
    assert rig.run_until(300_000) == []
    handle = call(rig)
    resolve, event = rig.events()
    assert (type(resolve), event.handle) == (Resolve, handle)
    assert not looks_up(rig.at(900_000))


@pytest.mark.parametrize(("random_byte", "share"), [(b"\0", 1), (b"\xff", 0.8), (b"", 1)])
def test_failures_back_off_from_100_ms_to_5_s_and_keep_the_cache(random_byte, share):
    rig = discovered(endpoints(*ALL, ttl_ms=1000))
    working = rig.random_bytes
    rig.random_bytes = lambda size: random_byte if size == 1 else working(size)
    assert looks_up(rig.at(1000))
    for wait in (100, 200, 400, 800, 1600, 3200, 5000, 5000):
        rig.resolve_failed()
        assert_next_lookup_at(rig, rig.time + wait * share)
    assert (rig.statistics.lookups, rig.statistics.lookup_failures) == (10, 8)
    assert rig.statistics.endpoints == 3

    rig.set_endpoints(endpoints(*ALL, ttl_ms=1000))
    assert looks_up(rig.at(rig.time + 1000))
    rig.resolve_failed()
    assert_next_lookup_at(rig, rig.time + 100 * share)


def test_a_back_off_needs_no_randomness():
    def broken(size):
        raise OSError(5, "no entropy")

    rig = Rig(servers=(), random_bytes=broken)
    assert looks_up(rig)
    rig.resolve_failed()
    assert_next_lookup_at(rig, 100)


def test_timeouts_bring_the_refresh_forward_at_most_once_a_second():
    rig = discovered()
    for second in (1000, 2000):
        rig.start()
        rig.run_until(second - 1)
        assert_next_lookup_at(rig, second)
        rig.set_endpoints(endpoints(*ALL))
    assert not looks_up(rig.at(9000))


def test_a_timeout_starts_its_lookup_at_once_unless_the_engine_is_closing():
    for is_closing in (False, True):
        rig = discovered()
        rig.events()
        rig.at(2000).start()
        if is_closing:
            rig.close()
        lookups = [time for time, event in rig.run_until(9000) if isinstance(event, Resolve)]
        assert lookups == ([] if is_closing else [2060])


def test_a_timeout_delays_no_refresh_and_starts_no_second_one():
    rig = discovered(endpoints(*ALL, ttl_ms=500))
    rig.start()
    rig.run_until(100)
    assert_next_lookup_at(rig, 500)
    rig.start()
    rig.run_until(9000)
    assert not looks_up(rig)


def test_a_timeout_does_not_cut_a_back_off_short():
    rig = discovered(endpoints(*ALL, ttl_ms=1))
    for _ in range(7):
        assert looks_up(rig.at(rig.time + 5000))
        rig.resolve_failed()
    rig.start()
    rig.run_until(rig.time + 3900)
    assert not looks_up(rig)


def test_a_request_keeps_the_servers_that_it_started_with():
    rig = Rig(servers=(MIDDLE, NEWEST))
    before = rig.start()
    rig.set_endpoints(endpoints(OLDEST, NEWEST))
    after = rig.start()
    assert [targets(send) for send in rig.at(20).tick()] == [(MIDDLE, NEWEST), (OLDEST, NEWEST)]
    assert rig.reply(before, OLDEST) == rig.reply(after, MIDDLE) == []
    assert rig.dropped == {"unknown_server": 2}
    events = rig.reply(before, MIDDLE)
    assert statuses(events) == {before.handle: RCLIENT_OK}
    assert [targets(send) for send in only(Send, events)] == [(NEWEST,)]


def test_a_late_reply_is_judged_by_its_own_requests_servers():
    rig = Rig(servers=(OLDEST, MIDDLE))
    send = rig.start()
    rig.reply(send, OLDEST)
    rig.set_endpoints(endpoints(NEWEST))
    rig.reply(send, MIDDLE)
    assert rig.dropped == {"late": 1}


def test_the_64_oldest_distinct_endpoints_are_kept():
    rig = Rig(servers=[*range(70, -1, -1), 0, 1])
    assert targets(rig.start()) == tuple(range(64))


def test_endpoints_differ_by_family_address_or_server():
    one = endpoint(2**64 - 1)
    others = [replace(one, family=10), replace(one, address=("::1", 1)), replace(one, server_id=0)]
    rig = discovered([one, *others, replace(one, target="alias.test")])
    assert set(rig.start().endpoints) == {one, *others}


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (("127.0.0.1", 1), TypeError, "endpoints must be ServerEndpoint, not tuple"),
        (replace(endpoint(1), server_id=2**64), ValueError, "server_id must"),
        (replace(endpoint(1), server_id="1"), TypeError, "server_id must"),
        (endpoint(1, ttl_ms=-1), ValueError, "ttl_ms must"),
    ],
)
def test_a_bad_endpoint_is_refused_and_the_known_ones_stay(bad, error, message):
    rig = Rig()
    with pytest.raises(error, match=f"^{message}"):
        rig.set_endpoints([endpoint(7), bad])
    assert targets(rig.start()) == ALL


def test_a_datagram_before_any_server_is_known_is_dropped():
    rig, other = Rig(servers=()), Rig()
    rig.feed(other.start(), OLDEST)
    assert rig.dropped == {"unknown_request": 1}
