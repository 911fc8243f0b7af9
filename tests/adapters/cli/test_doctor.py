import json
import socket
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ratelimitly
from ratelimitly import Limit, default_request_policy, parse_auth_key
from ratelimitly.blocking import Client
from ratelimitly.cli._examination import judge_link, judge_replicas, policy_as_code, suggest_policy
from ratelimitly.cli._probe import Measurement, measure
from ratelimitly.local import LocalCluster, new_auth_key
from ratelimitly_core import ServerEndpoint

ENDPOINT = ServerEndpoint(socket.AF_INET, ("127.0.0.1", 9), 1, "s-1.localhost")


@pytest.fixture
def doctor(run):
    def examine(*options, **keywords):
        result = run("doctor", "--json", "--probes", 3, "--unit-ms", 600, *options, **keywords)
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["ok"] else 1)
        return report

    return examine


def problems(report):
    return [
        f"{each['status']} {each['check']}: {each['detail']} / {each['fix']}"
        for each in report["findings"]
        if each["status"] != "ok"
    ]


def policy_from(code):
    return eval(code, vars(ratelimitly))


def test_a_healthy_cluster_passes_and_loses_no_token(run, doctor, start_cluster):
    cluster = start_cluster(record_charges=True)
    report = doctor()
    assert (report["ok"], problems(report), report["suggested_policy"]) == (True, [], None)
    assert [(each["server_id"], len(each["round_trips_ms"])) for each in report["replicas"]] == [
        (each.server_id, 3) for each in cluster.replicas
    ]
    charges = [charge for replica in cluster.replicas for charge in replica.charges]
    assert {each.tokens_requested for charge in charges for each in charge.resources} == {0}
    text = run("doctor", "--unit-ms", 600).output
    assert "Nothing to fix." in text
    assert cluster.auth_key[25:45] not in text


def test_a_link_slower_than_the_horizon_is_measured_and_the_suggestion_works(doctor, start_cluster):
    cluster = start_cluster(1)
    cluster.replicas[0].delay(250)
    report = doctor("--unit-ms", 20)
    [problem] = problems(report)
    assert problem.startswith("error link")
    assert min(report["replicas"][0]["round_trips_ms"]) >= 250
    with Client(policy=policy_from(report["suggested_policy"]["code"])) as client:
        assert client.check(Limit("a", "1/s"))


def test_a_link_slower_than_the_key_allows_gets_no_policy(doctor, start_cluster):
    key = new_auth_key(dedup_ttl_ms_max=60, rate_window_size_ms_max=1)
    start_cluster(1, auth_key=key).replicas[0].delay(100)
    report = doctor("--unit-ms", 20)
    [problem] = problems(report)
    assert "higher dedup_ttl_ms_max" in problem
    assert report["suggested_policy"] is None


def test_a_policy_over_the_keys_limit(doctor, start_cluster):
    start_cluster(1, auth_key=new_auth_key(dedup_ttl_ms_max=1000))
    report = doctor()
    [problem] = problems(report)
    assert problem.startswith("error policy: the horizon is 1800 ms, and the key allows 1000 ms")
    assert policy_from(report["suggested_policy"]["code"]).calculate_horizon_ms() <= 1000


def test_a_wrong_key_is_named_as_a_cause_of_silence(run, start_cluster):
    start_cluster(2)
    result = run("doctor", "--key-file", "-", "--timeout-ms", 50, input=new_auth_key())
    assert result.exit_code == 1
    assert result.stdout.count("no reply") == 2
    assert result.stdout.count("wrong key") == 1


def test_dead_replicas_beside_a_live_one_are_warnings(doctor, start_cluster):
    oldest, second, _ = start_cluster().replicas
    oldest.stop()
    second.mute()
    report = doctor("--timeout-ms", 500)
    closed, silent, slow = problems(report)
    assert report["ok"]
    assert f"s-{oldest.server_id}" in closed
    assert "the port is closed" in closed
    assert "The key works elsewhere" in silent
    assert "waits out its first round" in slow


def test_skipped_targets_and_stale_ids_are_explained(doctor, start_cluster):
    first, second = start_cluster(2).replicas
    first._endpoint = replace(first.endpoint, target="www.localhost")
    second._endpoint = replace(second.endpoint, target="s-5.localhost")
    skipped, stale = problems(doctor())
    assert skipped.startswith("warning dns: skipped www.localhost: its first label is not")
    assert stale.startswith("error replica: s-5 at 127.0.0.1")
    assert f"answers as s-{second.server_id}" in stale
    second.stop(unlist=True)
    assert problems(doctor())[0].startswith("error dns: no SRV target")
    first.stop(unlist=True)
    assert problems(doctor())[0].startswith("error dns: the SRV lookup of _ratelimitly._udp.c-")


def test_key_problems(doctor, start_cluster):
    assert "error key" in problems(doctor())[0]
    start_cluster(1, auth_type="cookie")
    assert "travels in clear" in problems(doctor())[0]
    assert "Copy the whole key" in problems(doctor("--key-file", "-", input="rl-aes1qq"))[0]


def test_a_clock_that_is_off_is_noticed(monkeypatch):
    with LocalCluster(1) as cluster:
        model = cluster.replicas[0]._model
        receive = model.receive_datagram
        monkeypatch.setattr(
            model,
            "receive_datagram",
            lambda data, now_ms, unix_ms: receive(data, now_ms=now_ms, unix_ms=unix_ms + 20_000),
        )
        measurements = measure(parse_auth_key(cluster.auth_key), cluster.endpoints, 1, 20)
    *_, finding = judge_replicas(measurements)
    assert finding.check == "clock"
    assert "behind" in finding.detail


def test_an_endpoint_that_cannot_be_sent_to_does_not_stop_the_rest():
    with LocalCluster(1) as cluster:
        endpoints = [*cluster.endpoints, replace(ENDPOINT, family=socket.AF_UNSPEC)]
        works, broken = judge_replicas(measure(parse_auth_key(cluster.auth_key), endpoints, 1, 20))
    assert (works.status, broken.status) == ("ok", "warning")
    assert "can't send there" in broken.detail


def test_loss_and_invalid_replies_are_told_apart():
    lossy = Measurement(ENDPOINT, sent=5, round_trips_ms=[1, 2], answered_as=1)
    garbled = Measurement(ENDPOINT, sent=5, invalid_replies=5)
    first, second = judge_replicas([lossy, garbled])
    assert (first.status, "2 of 5" in first.detail) == ("warning", True)
    assert "not valid for this key" in second.detail


@pytest.mark.parametrize(("round_trip_ms", "status"), [(13, "ok"), (14, "warning"), (60, "error")])
def test_the_default_policy_against_a_link(round_trip_ms, status):
    seen = Measurement(ENDPOINT, 1, [round_trip_ms], 1)
    assert judge_link(default_request_policy(), [seen], "a fix").status == status


@given(st.floats(0, 3000), st.integers(1, 200).map(lambda code: 10 * code))
def test_a_suggestion_fits_both_the_key_and_the_link(round_trip_ms, allowed_ms):
    policy = suggest_policy(round_trip_ms, allowed_ms)
    assert (policy is None) == (round_trip_ms >= allowed_ms)
    if policy:
        assert round_trip_ms < policy.unit_ms <= policy.calculate_horizon_ms() <= allowed_ms
        assert policy_from(policy_as_code(policy)) == policy
