"""SRV discovery against a scripted DNS server, with hostile answers too."""

import _thread
import socket
import threading
import time
from unittest.mock import Mock

import dns.exception
import dns.flags
import dns.message
import dns.nameserver
import dns.rcode
import dns.resolver
import pytest

from ratelimitly import NoServers
from ratelimitly._stores.service import dns as _dns
from ratelimitly._stores.service import dns_queries
from ratelimitly.blocking import Client
from ratelimitly.cli._examination import _discover
from ratelimitly.discovery import ServerEndpoint, discover_server_endpoints, server_id_from_target
from ratelimitly.local import new_auth_key
from tests.support.dns_server import ScriptedDns, records
from tests.support.programs import run_alone, run_forked

KEY = new_auth_key()


@pytest.fixture
def server(monkeypatch):
    with ScriptedDns() as server:
        monkeypatch.setenv("RCLIENT_DNS_SERVER", server.address)
        yield server


@pytest.fixture
def system(monkeypatch):
    """The addresses that the operating system knows, by name."""
    hosts = {}

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        if host not in hosts:
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return [(0, type, 0, "", (address, 0)) for address in hosts[host]]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return hosts


@pytest.fixture
def system_server(server, monkeypatch):
    """The scripted server as resolv.conf would name it."""

    def configure(resolver, *arguments):
        resolver.nameservers = [dns.nameserver.Do53Nameserver("127.0.0.1", server.port)]

    monkeypatch.delenv("RCLIENT_DNS_SERVER")
    monkeypatch.setattr(dns.resolver.BaseResolver, "read_resolv_conf", configure)
    return server


@pytest.fixture
def impatient(monkeypatch):
    """Short waits, for tests in which an answer never comes."""
    monkeypatch.setattr(_dns, "_SRV_SECONDS", 0.2)


def discover():
    return [(each.server_id, *each.address[:2]) for each in discover_server_endpoints("t.test")]


def warm_up(**options):
    with Client(KEY, **options) as client:
        client.warm_up()
        return client.statistics().endpoints


@pytest.mark.parametrize(
    ("target", "server_id"),
    [
        ("s-7.example.test.", 7),
        ("S-007", 7),
        ("s-0.x", 0),
        (f"s-{2**64 - 1}.x", 2**64 - 1),
        (f"s-{2**64}.x", None),
        ("s-" + "9" * 5000, None),
        *[(bad, None) for bad in ("", ".", "s-", "s--1", "s-+1", "s-1_0", "s-1a", "s- 1", "x.s-1")],
        ("s-\N{ARABIC-INDIC DIGIT SEVEN}", None),
        ("\N{LATIN SMALL LETTER LONG S}-1", None),
    ],
)
def test_server_id_from_target(target, server_id):
    assert server_id_from_target(target) == server_id


def test_every_address_of_a_target_is_an_endpoint_and_the_oldest_comes_first(server):
    server.srv = ["0 100 2000 s-20.t.test.", "9 0 1000 S-3.T.test."]
    server.additional = [
        records("s-20.t.test.", "A", "127.0.0.20"),
        records("s-3.t.test.", "A", "127.0.0.3"),
        records("s-3.t.test.", "AAAA", "::1", ttl=5),
    ]
    assert discover_server_endpoints("t.test") == [
        ServerEndpoint(socket.AF_INET, ("127.0.0.3", 1000), 3, "S-3.T.test", 60_000),
        ServerEndpoint(socket.AF_INET6, ("::1", 1000, 0, 0), 3, "S-3.T.test", 5000),
        ServerEndpoint(socket.AF_INET, ("127.0.0.20", 2000), 20, "s-20.t.test", 60_000),
    ]
    assert server.queries == [("_ratelimitly._udp.t.test.", "SRV", False)]


def test_the_default_domain_comes_from_the_key(server):
    server.srv = ["0 0 9 s-1.localhost."]
    with Client(KEY) as client:
        client.warm_up()
    key_id = client.auth_info.key_id
    assert server.queries[0][0] == f"_ratelimitly._udp.c-{key_id}.p0.ratelimitly.com."


def test_addresses_come_from_the_answer_then_localhost_then_the_named_server(server, system):
    server.srv = [f"0 0 9 {name}." for name in ("s-1.localhost", "s-2.x.LOCALHOST", "s-3.t.test")]
    server.additional = [records("s-1.localhost.", "A", "127.0.0.11")]
    server.zone = [records("s-3.t.test.", "A", "127.0.0.3"), records("s-3.t.test.", "AAAA", "::1")]
    system["s-3.t.test"] = ["127.0.0.99"]
    assert discover() == [
        (1, "127.0.0.11", 9),
        (2, "127.0.0.1", 9),
        (3, "127.0.0.3", 9),
        (3, "::1", 9),
    ]
    assert {name for name, _, _ in server.queries[1:]} == {"s-3.t.test."}


def test_without_a_named_server_addresses_come_from_the_system(system_server, system):
    system_server.srv = [f"0 0 9 s-{n}.t.test." for n in (1, 2)] + ["0 0 9 s-3.notlocalhost."]
    system["s-2.t.test"] = ["127.0.0.2", "::1", "127.0.0.2"]
    assert discover() == [(2, "127.0.0.2", 9), (2, "::1", 9)]
    assert len(system_server.queries) == 1


def test_pitfall_targets_that_are_of_no_use_are_skipped(server):
    server.srv = [
        "0 0 9 .",
        "0 0 9 www.localhost.",
        f"0 0 9 s-{2**64}.localhost.",
        "0 0 0 s-1.localhost.",
        "0 0 9 s-2.gone.test.",
        r"0 0 9 s-3\.localhost.",
        r"0 0 9 s-4.\000\255.test.",
        "0 0 9 s-6.localhost.",
    ]
    assert discover() == [(6, "127.0.0.1", 9)]


def test_additional_records_for_another_name_class_or_type_are_ignored(server):
    server.srv = ["0 0 9 s-1.t.test."]
    server.additional = [
        records("other.test.", "A", "127.0.0.66"),
        records("s-1.t.test.", "TXT", "127.0.0.66"),
        records("s-1.t.test.", "A", r"\# 4 7f000042", rdclass="HS"),
    ]
    assert discover() == []


def test_aliases_are_followed_and_their_ttl_counts(server):
    def through_alias(response, over_tcp):
        question = response.question[0]
        value = {"SRV": "0 0 9 s-1.t.test.", "A": "127.0.0.5", "AAAA": "::1"}[question.rdtype.name]
        response.set_rcode(dns.rcode.NOERROR)
        response.answer = [
            records(question.name, "CNAME", "real.test.", ttl=9 if "s-1" in value else 4),
            records("real.test.", question.rdtype, value),
        ]
        return [response]

    server.tamper = through_alias
    endpoints = discover_server_endpoints("t.test")
    assert [(each.address[0], each.ttl_ms) for each in endpoints] == [
        ("127.0.0.5", 4000),
        ("::1", 4000),
    ]


def test_a_ttl_of_zero_counts_as_a_second(server):
    server.srv, server.ttl = ["0 0 9 s-1.localhost."], 0
    assert discover_server_endpoints("t.test")[0].ttl_ms == 1000


def test_a_huge_answer_comes_over_tcp_and_only_the_oldest_64_are_kept(server):
    server.srv = [f"0 0 9 s-{n}.localhost." for n in range(500, 0, -1)]
    assert [server_id for server_id, _, _ in discover()] == list(range(1, 65))
    assert [over_tcp for _, _, over_tcp in server.queries] == [False, True]


def test_repeats_of_one_target_crowd_out_no_other(server):
    server.srv = [f"0 {weight} 9 s-1.localhost." for weight in range(70)] + ["0 0 9 s-2.localhost."]
    assert discover() == [(1, "127.0.0.1", 9), (2, "127.0.0.1", 9)]


def test_junk_and_answers_to_other_queries_are_passed_over(server):
    def after_junk(response, over_tcp):
        forged = dns.message.from_wire(response.to_wire())
        forged.answer = [records(response.question[0].name, "SRV", "0 0 9 s-666.localhost.")]
        forged.id ^= 1
        pointer_loop = response.to_wire()[:12] + b"\xc0\x0c" * 20
        return [b"", b"\xff" * 600, response.to_wire()[:-3], pointer_loop, forged, response]

    server.srv, server.tamper = ["0 0 9 s-1.localhost."], after_junk
    assert discover() == [(1, "127.0.0.1", 9)]


def test_a_lost_query_is_repeated_while_the_first_caller_still_waits(server):
    server.srv = ["0 0 9 s-1.localhost."]
    server.tamper = lambda response, over_tcp: [response] if len(server.queries) > 1 else []
    assert warm_up() == 1


def test_address_queries_that_hang_lose_only_their_own_targets_and_end(server, monkeypatch):
    monkeypatch.setattr(_dns, "_ADDRESS_SECONDS", 0.3)
    monkeypatch.setattr(_dns, "_LOOKUP_SECONDS", 0.5)
    server.srv = [f"0 0 9 s-{n}.t.test." for n in range(1, 30)] + ["0 0 9 s-30.localhost."]
    server.zone = [records("s-1.t.test.", "A", "127.0.0.8")]
    server.tamper = lambda response, over_tcp: [response] if response.answer else []
    started = time.monotonic()
    assert discover() == [(1, "127.0.0.8", 9), (30, "127.0.0.1", 9)]
    assert time.monotonic() - started < 3  # asking for them all would take 9 s


def with_rcode(rcode):
    return lambda response, over_tcp: response.set_rcode(rcode) or [response]


def truncated_then(over_tcp_answer):
    def tamper(response, over_tcp):
        response.flags |= dns.flags.TC
        return over_tcp_answer if over_tcp else [response]

    return tamper


def alias_loop(response, over_tcp):
    name = response.question[0].name
    response.answer = [records(name, "CNAME", name.to_text())]
    return [response]


FAILURES = {
    "no records": lambda response, over_tcp: [response],
    "no such name": with_rcode(dns.rcode.NXDOMAIN),
    "server failure": with_rcode(dns.rcode.SERVFAIL),
    "refused": with_rcode(dns.rcode.REFUSED),
    "silence": lambda response, over_tcp: [],
    "silence over TCP": truncated_then([]),
    "junk over TCP": truncated_then([b"\xff" * 40]),
    "alias loop": alias_loop,
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_lookup_invents_no_server(server, impatient, failure, caplog):
    server.tamper = FAILURES[failure]
    with pytest.raises(dns.exception.DNSException):
        discover()
    with pytest.raises(NoServers):
        warm_up(dns_srv="t.test")
    assert "_ratelimitly._udp.t.test" in caplog.text


def test_the_log_says_why_targets_were_skipped(server, caplog):
    server.srv = ["0 0 9 www.t.test."]
    with pytest.raises(NoServers):
        warm_up()
    assert "www.t.test: its first label is not s-<server id>" in caplog.text


@pytest.mark.parametrize("domain", ["a..b", "x" * 64 + ".test", "a." * 130 + "test"])
def test_an_impossible_domain_is_a_failed_lookup(server, domain):
    with pytest.raises(NoServers):
        warm_up(dns_srv=domain)
    assert server.queries == []


def test_the_dns_server_can_be_named_in_every_way(server, system):
    server.srv = ["0 0 9 s-1.localhost."]
    system["dns.test"] = ["127.0.0.1"]
    for host in ("127.0.0.1", "localhost", "dns.test"):
        assert warm_up(dns_server=f"{host}:{server.port}") == 1
    with ScriptedDns("::1") as other:
        other.srv = ["0 0 9 s-1.localhost.", "0 0 9 s-2.localhost."]
        assert warm_up(dns_server=other.address) == 2  # the argument beats the environment


@pytest.mark.parametrize("text", ["127.0.0.1", "::1", "[::1]"])
def test_the_dns_port_defaults_to_53(text):
    assert _dns.parse_dns_server(text) == (text.strip("[]"), 53)


@pytest.mark.parametrize(
    "text", [":53", "127.0.0.1:", "127.0.0.1:0", "127.0.0.1:65536", "[::1", "[::1]53", "a b"]
)
def test_a_bad_dns_server_is_named(text, monkeypatch, caplog):
    with pytest.raises(ValueError, match="dns_server"):
        Client(KEY, dns_server=text)
    monkeypatch.setenv("RCLIENT_DNS_SERVER", text)
    with pytest.raises(NoServers):
        warm_up()
    assert "RCLIENT_DNS_SERVER" in caplog.text


def list_targets(server, count):
    server.srv = [f"0 0 9 s-{n}.t.test." for n in range(1, count + 1)]
    server.zone = [records(f"s-{n}.t.test.", "A", f"127.0.0.{n}") for n in range(1, count + 1)]


def only_for(names, tamper, kinds=("A", "AAAA")):
    """Tamper with the address answers of the targets whose first label is in `names`."""

    def choose(response, over_tcp):
        question = response.question[0]
        chosen = question.name[0].decode() in names and question.rdtype.name in kinds
        return tamper(response, over_tcp) if chosen else [response]

    return choose


def ids_of(found):
    return [each.server_id for each in found.endpoints]


@pytest.mark.parametrize(
    ("failure", "kind", "ids", "unresolved"),
    [
        ("silence", "A", [2], [1]),
        ("server failure", "A", [2], [1]),
        ("refused", "A", [2], [1]),
        ("server failure", "AAAA", [1, 2], [1]),
        ("no such name", "AAAA", [1, 2], []),
    ],
)
def test_a_target_is_unresolved_if_one_of_its_queries_gets_no_answer(
    server, failure, kind, ids, unresolved, monkeypatch
):
    if failure == "silence":
        monkeypatch.setattr(_dns, "_HURRY_SECONDS", 0.5)
    list_targets(server, 2)
    server.srv += ["0 0 10 s-1.t.test.", "0 0 9 s-3.gone.test.", "0 0 9 s-4.empty.test."]
    server.zone.append(records("s-4.empty.test.", "TXT", "no address"))
    server.tamper = only_for(["s-1"], FAILURES[failure], [kind])
    found = _dns.look_up("t.test")
    assert (sorted(set(ids_of(found))), found.unresolved) == (ids, unresolved)


@pytest.mark.parametrize(
    ("error", "unresolved"),
    [
        (socket.gaierror(socket.EAI_AGAIN, "try again"), [1]),
        (OSError("too many open files"), [1]),
        (socket.gaierror(socket.EAI_NONAME, "unknown name"), []),
        (UnicodeError("label too long"), []),
    ],
)
def test_only_a_temporary_error_of_the_system_leaves_a_target_unresolved(
    system_server, monkeypatch, error, unresolved
):
    monkeypatch.setattr(socket, "getaddrinfo", Mock(side_effect=error))
    list_targets(system_server, 1)
    found = _dns.look_up("t.test")
    assert (found.endpoints, found.unresolved) == ([], unresolved)


def test_hung_targets_leave_the_first_caller_the_others(server):
    list_targets(server, 4)
    server.tamper = only_for(["s-1", "s-2"], FAILURES["silence"])
    assert warm_up() == 2


def test_targets_that_hang_in_the_system_leave_the_first_caller_the_others(
    system_server, system, monkeypatch
):
    monkeypatch.setattr(_dns, "_HURRY_SECONDS", 0.1)
    answer, over = socket.getaddrinfo, threading.Event()

    def getaddrinfo(host, *arguments, **options):
        if host not in system:
            over.wait(30)
        return answer(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    list_targets(system_server, 3)
    system["s-3.t.test"] = ["127.0.0.3"]
    try:
        assert warm_up() == 1
    finally:
        over.set()


def test_address_lookups_run_side_by_side_up_to_a_bound(system_server, monkeypatch):
    together, threads = threading.Barrier(32), set()

    def getaddrinfo(host, port, type):
        threads.add(threading.get_ident())
        together.wait(10)
        return [(0, type, 0, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    list_targets(system_server, 64)
    assert len(discover()) == 64
    assert len(threads) == 32


def test_a_patient_lookup_waits_for_a_target_that_is_slower_than_the_rest(server, monkeypatch):
    monkeypatch.setattr(_dns, "_HURRY_SECONDS", 0.3)
    list_targets(server, 2)
    server.delay = lambda name, kind: 1.2 * name.startswith("s-1.")
    assert _dns.look_up("t.test").unresolved == [1]
    assert discover() == [(1, "127.0.0.1", 9), (2, "127.0.0.2", 9)]


def test_without_threads_the_addresses_are_looked_up_in_turn(server, monkeypatch):
    refuse = Mock(side_effect=RuntimeError("can't start new thread"))
    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    list_targets(server, 3)
    assert ids_of(_dns.look_up("t.test")) == [1, 2, 3]
    assert refuse.called


def test_a_resolver_that_takes_a_second_serves_the_first_caller(server):
    server.srv, server.delay = ["0 0 9 s-1.localhost."], lambda name, kind: 1
    assert warm_up() == 1


def test_a_slow_resolver_gets_time_for_the_addresses_too(server):
    list_targets(server, 3)
    server.additional, server.delay = server.zone[2:], lambda name, kind: 1
    assert warm_up(dns_wait_ms=10_000) == 3


def test_a_slow_resolver_gets_time_over_tcp_too(server):
    server.srv = [f"0 0 9 s-{n}.localhost." for n in range(1, 65)]
    server.delay = lambda name, kind: 1
    assert len(discover()) == 64


def refusal(rcode, questions):
    def answer(query):
        response = dns.message.make_response(query)
        response.use_edns(False)
        response.set_rcode(rcode)
        del response.question[questions:]
        return [response.to_wire()] * 2

    return answer


OLD_RESOLVERS = {
    "FORMERR": refusal(dns.rcode.FORMERR, 1),
    "FORMERR without the question": refusal(dns.rcode.FORMERR, 0),
    "NOTIMP": refusal(dns.rcode.NOTIMP, 1),
    "SERVFAIL": refusal(dns.rcode.SERVFAIL, 1),
    "silence": lambda query: [],
}


@pytest.mark.parametrize("old", OLD_RESOLVERS)
def test_a_resolver_that_knows_no_edns_is_asked_without_it(server, old, monkeypatch):
    monkeypatch.setattr(dns_queries, "_ATTEMPT_SECONDS", 0.3)
    list_targets(server, 2)
    server.srv += [f"0 0 9 s-{n}.localhost." for n in range(3, 31)]  # too many for 512 bytes
    server.old_answer = OLD_RESOLVERS[old]
    assert len(discover()) == 30


def test_edns_spares_a_middling_answer_the_tcp_connection(server):
    server.srv = [f"0 0 9 s-{n}.localhost." for n in range(1, 31)]
    assert len(discover()) == 30
    assert not any(over_tcp for _, _, over_tcp in server.queries)


def test_a_silent_server_of_the_systems_is_passed_over_for_the_next(server, monkeypatch):
    def configure(resolver, *arguments):
        resolver.nameservers, resolver.port = ["127.0.0.2", "127.0.0.1"], server.port

    monkeypatch.delenv("RCLIENT_DNS_SERVER")
    monkeypatch.setattr(dns.resolver.BaseResolver, "read_resolv_conf", configure)
    server.srv = ["0 0 9 s-1.localhost."]
    assert warm_up() == 1


def leave_a_target_hanging(runtime):
    import importlib
    import logging
    import os
    import time

    import gevent

    from ratelimitly._stores.service import dns
    from ratelimitly.local import new_auth_key

    logging.disable()
    dns._HURRY_SECONDS, dns._ADDRESS_SECONDS = 0.2, 1
    kind = importlib.import_module(f"ratelimitly.{runtime}").Client
    gevent.sleep(0.001)  # makes this thread's hub
    descriptors = len(os.listdir("/dev/fd"))
    with kind(new_auth_key(), dns_wait_ms=20_000) as client:
        client.warm_up()
        assert client.statistics().endpoints == 1
    while len(os.listdir("/dev/fd")) > descriptors:  # until the hung queries have timed out
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("runtime", "kind"), [("gevent", "patched"), ("gevent", "gevent"), ("blocking", "patched")]
)
def test_under_gevent_a_hung_target_costs_no_other_and_leaks_nothing(server, runtime, kind):
    list_targets(server, 2)
    server.tamper = only_for(["s-1"], FAILURES["silence"])
    run_forked(leave_a_target_hanging, runtime, kind=kind)


def exit_while_the_system_hangs(port):
    import socket
    import time

    import dns.resolver

    from ratelimitly._stores.service import dns as lookups

    def configure(resolver, *arguments):
        resolver.nameservers, resolver.port = ["127.0.0.1"], port

    dns.resolver.BaseResolver.read_resolv_conf = configure
    socket.getaddrinfo = lambda *arguments, **options: time.sleep(600)
    lookups._HURRY_SECONDS = 0.1
    print(lookups.look_up("t.test").unresolved)


def test_a_hung_address_lookup_does_not_hold_up_exit(system_server):
    system_server.srv = ["0 0 9 s-1.t.test.", "0 0 9 s-2.localhost."]
    assert run_forked(exit_while_the_system_hangs, system_server.port, tears_down=True) == "[1]\n"


def test_the_doctor_names_the_servers_whose_address_lookup_fails(server):
    list_targets(server, 1)
    server.tamper = only_for(["s-1"], FAILURES["server failure"])
    error, warning = _discover("t.test", None)[1]
    assert (error.status, warning.detail) == ("error", "an address lookup got no answer for s-1")


def list_the_imports_of_a_first_lookup():
    import sys

    from ratelimitly._stores.service.dns import look_up
    from ratelimitly.blocking import Client
    from ratelimitly_core import AuthKeyInfo, encode_auth_key

    Client(encode_auth_key(AuthKeyInfo("aes", 1, 1, bytes(32), 1, 1, 1, 1, 100, 1)))
    before = set(sys.modules)
    print(len(look_up("t.test").endpoints), *set(sys.modules) - before)


def test_no_import_uses_up_the_first_calls_time(server):
    def with_authority(response, over_tcp):
        response.authority = [
            records("t.test.", "SOA", "ns.t.test. admin.t.test. 1 1 1 1 1"),
            records("t.test.", "NS", "ns.t.test."),
        ]
        return [response]

    list_targets(server, 1)
    server.tamper = with_authority
    assert run_alone(list_the_imports_of_a_first_lookup) == "1\n"
