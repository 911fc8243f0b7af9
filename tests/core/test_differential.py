"""The core against the official client, which runs as a black box in a process of its own."""

import ast
import subprocess
from dataclasses import astuple
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ratelimitly_core
from ratelimitly_core import RCLIENT_ERR_PROTOCOL, default_request_policy, parse_auth_key
from tests.core import generated, reference
from tests.core.engine.rig import UNIX_MS, Rig
from tests.support.official import official_python

numbers = generated.u32s | st.integers(0, 50) | st.sampled_from([-1, 2**32, 2**64, True, 1.0, None])
# Mostly valid, or hardly a policy would be.
settings = st.integers(0, 9).flatmap(lambda dice: st.integers(1, 40) if dice else numbers)


@pytest.fixture(scope="module")
def official():
    """Evaluates an expression with the official client's names. An error gives its kind."""
    command = [official_python(), Path(__file__).with_name("official_oracle.py")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="ascii") as process:

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return ast.literal_eval(process.stdout.readline())

        try:
            yield evaluate
        finally:
            process.kill()


def ours(expression):
    try:
        return eval(expression, dict(vars(ratelimitly_core)))
    except (TypeError, ValueError) as error:
        return "TypeError" if isinstance(error, TypeError) else "ValueError"


@st.composite
def damaged_keys(draw):
    payload = bytearray(draw(generated.key_payloads))
    prefix, constant, spare_groups = draw(st.sampled_from(["rl-aes", "rl-cookie"])), 1, []
    match draw(st.sampled_from(["quotas", "version", "length", "prefix", "checksum", "padding"])):
        case "quotas":
            payload[41:] = draw(st.binary(min_size=4, max_size=4))
        case "version":
            payload[0] = draw(st.integers(0, 3))
        case "length":
            payload = (payload * 2)[: draw(st.integers(0, 61))]
        case "prefix":
            prefix = draw(st.sampled_from(["rl-none", "rl-secret", "rl-", "rl-aes1", "aes"]))
        case "checksum":
            constant = draw(st.sampled_from([0, 0x2BC830A3]))
        case "padding":
            spare_groups = draw(st.lists(st.integers(0, 31), max_size=2))
    return reference.bech32(prefix, reference.five_bit_groups(payload) + spare_groups, constant)


@st.composite
def mistyped_keys(draw):
    key = draw(generated.keys)
    at = draw(st.integers(1, len(key) - 2))  # the ends are trimmed, which only we do
    typed = draw(st.sampled_from([key[at].upper(), "", " ", "1", "\u212a"]) | st.characters())
    return key[:at] + typed + key[at + 1 :]


@given(generated.keys | damaged_keys() | mistyped_keys(), st.booleans())
def test_the_same_keys_are_accepted_and_read_alike(official, key, upper_case):
    key = key.upper() if upper_case else key
    expression = f"vars(info := parse_auth_key({key!a})), info.default_dns_srv"
    assert ours(expression) == official(expression)


@generated.fewer_examples(3)
@given(st.text(generated.characters) | st.binary(), st.tuples(settings, generated.u32s, settings))
@example("\ud800", (1, 1, 1))
def test_the_same_ids(official, name, values):
    for expression in (
        f"r_client_derive_bucket_id({name!a}, *{values[:2]})",
        f"r_client_derive_latency_tracker_id({name!a}, *{values})",
    ):
        assert ours(expression) == official(expression)


@given(
    schedule=st.builds("FixedSchedule({})".format, settings)
    | st.builds("LinearSchedule({}, {}, {})".format, st.integers(1, 9), settings, settings)
    | st.builds("ExponentialSchedule({}, {}, {})".format, st.integers(1, 9), settings, settings),
    unit_ms=settings,
    replay_count=st.integers(-1, 70) | st.just(65_536),
    final_units=settings,
    limit=st.sampled_from(["", 0, 2000, 20_000]),
)
def test_the_same_policies_and_horizons(
    official, schedule, unit_ms, replay_count, final_units, limit
):
    policy = f"RequestPolicy({unit_ms}, {replay_count}, {schedule}, {final_units})"
    expression = f"{policy}.calculate_horizon_ms({limit})"
    mine, theirs = ours(expression), official(expression)
    # With two bad arguments, which of them is named first is nobody's promise.
    assert mine == theirs or {mine, theirs} == {"TypeError", "ValueError"}


def assert_same_datagram(official, key, unit_ms, their_call, our_call):
    """We are given the random id and nonce that the official client drew."""
    policy = f"default_request_policy({unit_ms})"
    theirs = official(f"first_datagram({key!r}, {policy}, lambda client: client.{their_call})")
    drawn = theirs[12:28] + theirs[44:56] if isinstance(theirs, bytes) else bytes(28)
    try:
        rig = Rig(
            default_request_policy(unit_ms),
            key=parse_auth_key(key),
            random_bytes=lambda size: drawn[:size],
            unix_ms=lambda: UNIX_MS,
        )
    except ValueError:
        assert theirs == "ValueError"
        return
    try:
        our_call(rig)
    except ValueError:
        assert theirs in (RCLIENT_ERR_PROTOCOL, (RCLIENT_ERR_PROTOCOL, None))
    else:
        assert rig.events()[0].data == theirs


def source(values):
    return f"[{', '.join(f'{type(each).__name__}{astuple(each)!a}' for each in values)}]"


roomy_keys = st.builds(reference.key_text, generated.modes)


@generated.fewer_examples(3)
@given(
    key=roomy_keys | generated.keys,
    unit_ms=st.integers(1, 100),
    resources=st.lists(generated.resources, min_size=1, max_size=3),
    guards=st.lists(generated.guards, max_size=3),
    label=st.none() | generated.labels,
    repeats=st.just(1) | st.integers(1, 14),
)
def test_the_same_request_bytes(official, key, unit_ms, resources, guards, label, repeats):
    resources, guards = resources * repeats, guards * repeats
    call = f"check_rate_limit({source(resources)}, {source(guards)}, {label!a})"
    assert_same_datagram(official, key, unit_ms, call, lambda r: r.submit(resources, guards, label))


@pytest.mark.parametrize("mode", reference.MODES)
def test_the_same_size_limit(official, mode):
    guards = [ratelimitly_core.LatencyGuard(bytes(16), 1, 2, 3, 4)]
    for label in ("x" * length for length in range(1068, 1078)):
        call = f"check_rate_limit(None, {source(guards)}, {label!r})"
        key = reference.key_text(mode)
        assert_same_datagram(official, key, 1, call, lambda r, x=label: r.submit(None, guards, x))


@generated.fewer_examples(3)
@given(generated.keys, st.lists(generated.samples, min_size=1, max_size=5), st.integers(1, 9))
def test_the_same_report_bytes(official, key, samples, repeats):
    samples = samples * repeats
    call = f"report_latency({source(samples)})"
    assert_same_datagram(official, key, 1, call, lambda rig: rig.report(samples))
