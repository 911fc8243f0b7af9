"""`ratelimitly doctor`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import click

from ratelimitly_core import FixedSchedule, RequestPolicy

from .._environment import UNIT_VARIABLE, dns_srv_from_environment, unit_ms_from_environment
from ._common import as_misuse, dns_server_option, dns_srv_option, key_file_option

if TYPE_CHECKING:
    from ._examination import Examination

_DEFAULT_UNIT_MS = 20
_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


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
    from ._examination import examine

    with as_misuse():
        dns_srv = dns_srv or dns_srv_from_environment()
        unit_ms = unit_ms or unit_ms_from_environment() or _DEFAULT_UNIT_MS
    policy = RequestPolicy(unit_ms, replay_count, FixedSchedule(1), final_receive_units)
    examination = examine(key_file, dns_srv, dns_server, policy, probes, timeout_ms / 1000)
    if as_json:
        click.echo(json.dumps(examination.as_json()))
    else:
        _print(examination)
    click.get_current_context().exit(0 if examination.ok else 1)


def _print(examination: Examination) -> None:
    # Plain lines, not a table: wrapping would break the code and names that users copy.
    for finding in examination.findings:
        status = click.style(f"{finding.status:7}", _COLOURS[finding.status])
        click.echo(f"{status}  {finding.check:7}  {finding.detail}")
    fixes = dict.fromkeys(finding.fix for finding in examination.findings if finding.fix)
    click.echo("\nWhat to fix:" if fixes else "\nNothing to fix.")
    for fix in fixes:
        click.echo(f"- {fix}")
