"""Settings from the environment, and the warnings about a request's size."""

import json

import pytest
from click.testing import CliRunner

from ratelimitly import Guard, Limit, default_request_policy
from ratelimitly.blocking import Client
from ratelimitly.cli import main
from ratelimitly.local import LocalCluster, new_auth_key
from tests.adapters.virtual import sync_client

KEY = new_auth_key()
UNIT, NAME = "RATELIMITLY_UNIT_MS", "RATELIMITLY_DNS_SRV"


@pytest.mark.parametrize("form", ["{}", " {}\r\n", '"{}"'])
def test_the_environment_gives_the_unit_and_the_name(monkeypatch, form):
    monkeypatch.setenv(UNIT, form.format(80))
    monkeypatch.setenv(NAME, form.format("limits.test"))
    client = Client(KEY)
    assert (client.policy, client.dns_srv) == (default_request_policy(80), "limits.test")


def test_arguments_and_simulations_ignore_the_environment(monkeypatch):
    monkeypatch.setenv(UNIT, "unusable")
    monkeypatch.setenv(NAME, "http://unusable")
    client = Client(KEY, "mine.test", default_request_policy(5))
    assert (client.policy.unit_ms, client.dns_srv) == (5, "mine.test")
    assert sync_client().policy == default_request_policy()


@pytest.mark.parametrize(("text", "unit_ms"), [("", 20), ("80ms", 80), ("666", 666)])
def test_an_empty_variable_is_unset_and_a_unit_may_say_ms(monkeypatch, text, unit_ms):
    monkeypatch.setenv(UNIT, text)
    monkeypatch.setenv(NAME, " ")
    client = Client(KEY)
    assert (client.policy.unit_ms, client.dns_srv) == (unit_ms, client.auth_info.default_dns_srv)


@pytest.mark.parametrize(
    ("variable", "text", "cause"),
    [
        *[(UNIT, text, "a whole number of milliseconds") for text in ("0", "-5", "0.2", "1s", KEY)],
        (UNIT, "667", "at most 666 with this key"),
        (NAME, KEY, "holds an API key"),
        (NAME, "127.0.0.1:53", "goes in RCLIENT_DNS_SERVER"),
    ],
    ids=lambda text: "key" if text == KEY else text,
)
def test_a_bad_variable_is_named_at_construction(monkeypatch, variable, text, cause):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"^{variable} .*{cause}") as caught:
        Client(KEY)
    assert KEY not in str(caught.value)


def test_the_commands_read_the_same_variables():
    with LocalCluster(1) as cluster:
        environ = {**cluster.environ, UNIT: "700", NAME: "limits.test"}
        doctor = CliRunner().invoke(main, ["doctor", "--json"], env=environ)
        check = CliRunner().invoke(main, ["check", "a", "1/s"], env=environ)
        misuse = CliRunner().invoke(main, ["doctor"], env=environ | {UNIT: "soon"})
    examination = json.dumps(json.loads(doctor.stdout))
    assert "limits.test" in examination
    assert "2100" in examination.replace(",", "")
    assert (check.exit_code, misuse.exit_code) == (2, 2)
    assert UNIT in misuse.stderr


LIMITS = [Limit("api", "100/s").per(number) for number in range(17)]
GUARDS = [Guard(f"backend-{number}", 50) for number in range(17)]
