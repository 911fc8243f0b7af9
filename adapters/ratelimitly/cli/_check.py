"""`ratelimitly check` and `ratelimitly reset`."""

import json
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from ratelimitly_core import Limit, NoDecision, default_request_policy
from ratelimitly_core.errors import format_wait

from .._environment import MEMORY, UNIT_VARIABLE, names_memory, unit_ms_from_environment
from ._common import Misuse, as_misuse, dns_server_option, dns_srv_option, key_file_option, read_key

if TYPE_CHECKING:
    from ..blocking import Client

# By the value of "granted". The highest of a run is its exit code; 2 is misuse.
_EXIT_CODES = {True: 0, False: 1, None: 3}
_UNITS_IN_HORIZON = 3
# A command can wait longer than a request handler, and may run far from the servers.
_PATIENT_UNIT_MS = 200
_DNS_WAIT_MS = 15_000

_per_option = click.option(
    "--per", metavar="PART", multiple=True, help="As Limit.per(PART). Repeatable."
)


@click.command()
@click.argument("name")
@click.argument("rate")
@click.option("--cost", type=click.IntRange(0, 65535), default=1, help="Tokens a request; 0 reads.")
@click.option("--count", type=click.IntRange(1), default=1, help="Requests, one after another.")
@_per_option
@click.option("--local", is_flag=True, help="Start a local cluster for this run, and ask it.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@click.option(
    "--unit-ms",
    type=click.IntRange(1),
    help=f"The policy's unit.  [default: {UNIT_VARIABLE}; else {_PATIENT_UNIT_MS}, or less if the "
    "key demands]",
)
@key_file_option
@dns_srv_option
@dns_server_option
def check(
    name: str,
    rate: str,
    cost: int,
    count: int,
    per: tuple[str, ...],
    local: bool,
    as_json: bool,
    unit_ms: int | None,
    key_file: str | None,
    dns_srv: str | None,
    dns_server: str | None,
) -> None:
    """Ask for tokens from the limit NAME, whose RATE is like 100/second.

    The exit code is 0 if every request was granted, 1 if one was denied, 2 for misuse, and 3 if
    one got no decision.
    """
    if local and (key_file or dns_srv or dns_server):
        raise Misuse(
            "--local has its own key and DNS: drop --key-file, --dns-srv and --dns-server."
        )
    exit_code = 0
    with ExitStack() as stack, as_misuse():
        limit = _limit(name, rate, per).cost(cost)
        if local:
            from ..local import LocalCluster

            cluster = stack.enter_context(LocalCluster())
            auth_key, dns_server = cluster.auth_key, cluster.dns_server
        else:
            auth_key = read_key(key_file)
        client = stack.enter_context(_new_client(auth_key, dns_srv, dns_server, unit_ms, local))
        for number in range(1, count + 1):
            outcome = {"request": number, **_ask(client, limit)}
            if as_json:
                click.echo(json.dumps(outcome))
            else:
                click.echo(f"{number:>{len(str(count))}}  {_describe(outcome, limit)}")
            exit_code = max(exit_code, _EXIT_CODES[outcome["granted"]])
    click.get_current_context().exit(exit_code)


@click.command()
@click.argument("name")
@click.argument("rate")
@_per_option
@key_file_option
def reset(name: str, rate: str, per: tuple[str, ...], key_file: str | None) -> None:
    """Empty the bucket of the limit NAME, whose RATE is like 100/second.

    The exit code is 0 if it did, 2 for misuse, and 3 if the store could not do it.
    """
    with as_misuse():
        if names_memory(key := read_key(key_file)):
            raise Misuse(f"{MEMORY} keeps its counts inside each process, out of this one's reach.")
        limit, client = _limit(name, rate, per), _new_client(key)
    with client:
        left = _ask(client, limit.cost(0)).get("remaining")
        if not client.reset(limit):  # the client has logged the cause
            click.echo(f"{click.style('not reset', 'yellow')}  {limit!r}")
            click.get_current_context().exit(_EXIT_CODES[None])
    if left == limit.capacity:
        click.echo(f"already empty  {limit!r}: is that the name, rate and --per in the program?")
    else:
        click.echo(f"{click.style('reset', 'green')}  {limit!r}")


def _limit(name: str, rate: str, per: tuple[str, ...]) -> Limit:
    return Limit(name, rate).per(*per) if per else Limit(name, rate)


def _new_client(
    auth_key: str,
    dns_srv: str | None = None,
    dns_server: str | None = None,
    unit_ms: int | None = None,
    local: bool = False,
) -> "Client":
    from ..blocking import Client

    unit_ms = unit_ms or unit_ms_from_environment()
    policy = default_request_policy(unit_ms or 1)
    client = Client(auth_key, dns_srv, policy, dns_server=dns_server, dns_wait_ms=_DNS_WAIT_MS)
    if unit_ms is None:
        # Loopback loses nothing, so there a long unit costs nothing and rides out stalls.
        longest_ms = client.auth_info.dedup_ttl_ms_max // _UNITS_IN_HORIZON
        client.policy = default_request_policy(
            longest_ms if local else min(longest_ms, _PATIENT_UNIT_MS)
        )
    return client


def _ask(client: "Client", limit: Limit) -> dict[str, Any]:
    try:
        client.warm_up()  # keeps the lookup out of the first request's time
        started = time.perf_counter()
        decision = client.check(limit)
    except NoDecision as error:
        return {
            "granted": None,
            "error": type(error).__name__,
            "status": error.status,
            "may_have_charged": error.may_have_charged,
            "message": str(error),
        }
    elapsed_ms = (time.perf_counter() - started) * 1000
    entry = next(iter(decision.limits), None)  # a denial may leave it out
    return {
        "granted": decision.granted,
        "remaining": entry and entry.remaining,
        "deficit": entry and entry.deficit,
        "retry_after": decision.retry_after,
        "reset_after": entry and entry.reset_after,
        "server_id": decision.server_id,
        "elapsed_ms": round(elapsed_ms, 3),
    }


def _describe(outcome: dict[str, Any], limit: Limit) -> str:
    if outcome["granted"] is None:
        return f"{click.style('no decision', 'yellow')}  {outcome['message']}"
    if outcome["granted"]:
        return (
            f"{click.style('granted', 'green')}  {outcome['remaining']} of {limit.rate_limit} left"
        )
    if outcome["retry_after"] is not None:
        advice = f"try again in about {format_wait(outcome['retry_after'])} s"
    elif limit.tokens_requested > limit.rate_limit:
        advice = f"a cost of {limit.tokens_requested} never fits {limit.rate}"
    else:
        advice = "the server gave no cause"
    return f"{click.style('denied', 'red')}   {advice}"
