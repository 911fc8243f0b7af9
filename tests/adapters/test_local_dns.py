import socket
import time
from itertools import takewhile

import dns.exception
import dns.flags
import dns.message
import dns.query
import dns.rcode
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ratelimitly._stores.service.dns import LookupFailed, look_up
from ratelimitly.local import LocalCluster

SERVICE = "_ratelimitly._udp.tenant.test"


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as running:
        yield running


def address_of(cluster):
    host, port = cluster.dns_server.split(":")
    return host, int(port)


def ask(cluster, name, kind, transport=dns.query.udp, **options):
    host, port = address_of(cluster)
    return transport(dns.message.make_query(name, kind, **options), host, 20, port)


@pytest.mark.parametrize("transport", [dns.query.udp, dns.query.tcp])
def test_an_srv_answer_carries_the_addresses_with_a_short_ttl(cluster, transport):
    response = ask(cluster, SERVICE.upper(), "SRV", transport)
    [records] = response.answer
    assert {(each.target.to_text(True), each.port) for each in records} == {
        (each.target, each.address[1]) for each in cluster.endpoints
    }
    assert {each.name for each in response.additional} == {each.target for each in records}
    assert {(each.ttl, each[0].address) for each in response.additional} == {(1, "127.0.0.1")}
    assert records.ttl == 1


def test_other_questions(cluster):
    target = cluster.endpoints[0].target
    assert ask(cluster, target, "A").answer[0][0].address == "127.0.0.1"
    for name, kind, options, rcode in [
        (target, "AAAA", {}, dns.rcode.NOERROR),
        (SERVICE, "TXT", {}, dns.rcode.NOERROR),
        ("elsewhere.test", "A", {}, dns.rcode.NXDOMAIN),
        (SERVICE, "SRV", {"rdclass": "CH"}, dns.rcode.REFUSED),
    ]:
        response = ask(cluster, name, kind, **options)
        assert (response.rcode(), response.answer) == (rcode, [])


@pytest.mark.parametrize(
    ("replicas", "truncated"), [(3, [False, False]), (12, [True, False]), (64, [True, True])]
)
def test_a_long_answer_is_truncated_and_arrives_whole_over_tcp(replicas, truncated):
    with LocalCluster(replicas) as big:
        responses = [ask(big, SERVICE, "SRV", use_edns=edns) for edns in (False, True)]
        assert [bool(each.flags & dns.flags.TC) for each in responses] == truncated
        assert look_up("tenant.test", big.dns_server).endpoints == big.endpoints


def test_with_every_replica_unlisted_the_lookup_fails():
    with LocalCluster(1) as empty:
        empty.replicas[0].stop(unlist=True)
        with pytest.raises(LookupFailed):
            look_up("tenant.test", empty.dns_server)


def test_tcp_queries_may_be_split_or_joined(cluster):
    query = dns.message.make_query(SERVICE, "SRV").to_wire(prepend_length=True)
    with socket.create_connection(address_of(cluster), 20) as connection:
        connection.sendall(query * 2 + query[:1])
        responses = [dns.query.receive_tcp(connection)[0] for _ in range(2)]
        connection.sendall(query[1:])
        responses.append(dns.query.receive_tcp(connection)[0])
        assert [len(each.answer[0]) for each in responses] == [3, 3, 3]


def responses_to(cluster, wire):
    """A sound query follows it, so that silence takes no waiting."""
    last = dns.message.make_query("last.test", "A")
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(20)
        for each in (wire, last.to_wire()):
            sock.sendto(each, address_of(cluster))
        responses = iter(lambda: dns.message.from_wire(sock.recv(4096)), None)
        return list(takewhile(lambda each: each.question != last.question, responses))


@given(damage=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 255)), max_size=5))
def test_a_damaged_query_gets_silence_or_a_response_to_it(cluster, damage):
    wire = bytearray(dns.message.make_query(SERVICE, "SRV", use_edns=True, id=1).to_wire())
    for offset, value in damage:
        wire[offset % len(wire)] = value
    assert [each.id for each in responses_to(cluster, wire)] in ([], [int.from_bytes(wire[:2])])


def test_a_response_is_never_answered(cluster):
    assert responses_to(cluster, ask(cluster, SERVICE, "SRV").to_wire()) == []


@pytest.fixture
def faulty():
    with LocalCluster(dns_faults=True) as running:
        yield running


def targets_with_addresses(cluster):
    response = ask(cluster, SERVICE, "SRV")
    assert len(response.answer[0]) == len(cluster.replicas)
    return {each.name.to_text(True) for each in response.additional}


@pytest.mark.parametrize("transport", [dns.query.udp, dns.query.tcp])
@pytest.mark.parametrize("failure", ["timeout", "servfail", "nxdomain"])
def test_one_replicas_address_fails_and_recovers(faulty, failure, transport):
    first, *others = targets = [each.target for each in faulty.endpoints]
    faulty.replicas[0].fail_dns(failure)
    assert targets_with_addresses(faulty) == set(others)
    assert ask(faulty, others[0], "A", transport).answer
    for kind in ("A", "AAAA"):
        if failure == "timeout":
            host, port = address_of(faulty)
            with pytest.raises(dns.exception.Timeout):
                transport(dns.message.make_query(first.upper(), kind), host, 0.1, port)
        else:
            response = ask(faulty, first.upper(), kind, transport)
            assert (response.rcode().name, response.answer) == (failure.upper(), [])
    faulty.replicas[0].fail_dns(None)
    assert targets_with_addresses(faulty) == set(targets)
    assert ask(faulty, first, "A", transport).answer


@pytest.mark.parametrize("transport", [dns.query.udp, dns.query.tcp])
def test_a_slow_address_arrives_late(faulty, transport):
    first, *others = [each.target for each in faulty.endpoints]
    faulty.replicas[0].delay_dns(150)
    assert targets_with_addresses(faulty) == set(others)
    started = time.monotonic()
    assert ask(faulty, first, "A", transport).answer[0][0].address == "127.0.0.1"
    assert time.monotonic() - started >= 0.15
    faulty.replicas[0].delay_dns(0)
    assert first in targets_with_addresses(faulty)


def test_a_held_answer_holds_up_no_other_and_may_outlive_its_connection(faulty):
    first, second, third = faulty.replicas
    first.delay_dns(60_000)
    second.delay_dns(50)
    with socket.create_connection(address_of(faulty), 20) as connection:
        for replica in faulty.replicas:
            dns.query.send_tcp(connection, dns.message.make_query(replica.endpoint.target, "A"))
        names = [dns.query.receive_tcp(connection)[0].answer[0].name for _ in range(2)]
        assert {each.to_text(True) for each in names} == {
            each.endpoint.target for each in (second, third)
        }
        dns.query.send_tcp(connection, dns.message.make_query(second.endpoint.target, "A"))
    assert ask(faulty, second.endpoint.target, "A").answer
    assert ask(faulty, third.endpoint.target, "A", dns.query.tcp).answer


def test_a_lookup_feels_the_faults(faulty):
    faulty.replicas[0].fail_dns("servfail")
    faulty.replicas[1].delay_dns(1)
    assert look_up("tenant.test", faulty.dns_server).endpoints == faulty.endpoints[1:]
    faulty.replicas[0].restart()
    assert look_up("tenant.test", faulty.dns_server).endpoints == faulty.endpoints


def test_a_fault_that_would_do_nothing_is_refused(cluster, faulty):
    with pytest.raises(RuntimeError, match="dns_faults=True"):
        cluster.replicas[0].fail_dns()
    with pytest.raises(RuntimeError, match="dns_faults=True"):
        cluster.replicas[0].delay_dns(1)
    with pytest.raises(ValueError, match="servfail"):
        faulty.replicas[0].fail_dns("slow")
    with pytest.raises(ValueError, match="delay_ms"):
        faulty.replicas[0].delay_dns(-1)
