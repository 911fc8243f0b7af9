"""`ratelimitly doctor`."""

import json

import click

from ratelimitly_core import FixedSchedule, InvalidKey, RequestPolicy, parse_auth_key

from .._environment import (
    KEY_VARIABLE,
    MEMORY,
    UNIT_VARIABLE,
    dns_srv_from_environment,
    names_memory,
    unit_ms_from_environment,
    url_in,
)
from .._extras import needs_extra
from ._common import as_misuse, dns_server_option, dns_srv_option, key_file_option, read_key

_DEFAULT_UNIT_MS = 20


@click.command(context_settings={"show_default": True})
@key_file_option
@dns_srv_option
@dns_server_option
@click.option(
    "--unit-ms",
    type=click.IntRange(1, 60_000),
    help=f"Your policy's unit.  [default: {UNIT_VARIABLE}, or {_DEFAULT_UNIT_MS}]",
)
@click.option("--replay-count", type=click.IntRange(0, 2000), default=1, help="Its replays.")
@click.option(
    "--final-receive-units", type=click.IntRange(0, 2000), default=1, help="Its final interval."
)
@click.option("--probes", type=click.IntRange(1, 20), default=5, help="Probes to each replica.")
@click.option(
    "--timeout-ms", type=click.IntRange(1, 60_000), default=3000, help="The wait for a reply."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(
    key_file: str | None,
    dns_srv: str | None,
    dns_server: str | None,
    unit_ms: int | None,
    replay_count: int,
    final_receive_units: int,
    probes: int,
    timeout_ms: int,
    as_json: bool,
) -> None:
    """Check the key, the policy, DNS and each replica, and say what to fix.

    For a Redis URL it checks the round trip, scripts and the eviction policy. The probes consume
    none of your tokens. The exit code is 1 if there is an error, and 0 if there are only warnings.
    """
    from ._examination import Examination, Finding, examine_service

    with as_misuse():
        dns_srv = dns_srv or dns_srv_from_environment()
        unit_ms = unit_ms or unit_ms_from_environment() or _DEFAULT_UNIT_MS
    policy = RequestPolicy(unit_ms, replay_count, FixedSchedule(1), final_receive_units)
    try:
        text = read_key(key_file)
        if names_memory(text):
            detail = f"{MEMORY} keeps limits inside each process: there is no server to examine"
            fix = f"To share limits between processes, set {KEY_VARIABLE} to a Redis URL or a key."
            report = Examination([Finding("key", "warning", detail, fix)])
        elif url := url_in(text):
            with needs_extra("redis"), needs_extra("redis", "hiredis"):
                from ._redis_examination import examine_redis

            report = Examination(examine_redis(url, probes))
        else:
            key = parse_auth_key(text)
            report = examine_service(key, dns_srv, dns_server, policy, probes, timeout_ms / 1000)
    except (InvalidKey, ModuleNotFoundError) as error:
        report = Examination([Finding("key", "error", "there is no usable key", str(error))])
    click.echo(json.dumps(report.as_json()) if as_json else report.as_text())
    click.get_current_context().exit(0 if report.ok else 1)
