"""`ratelimitly key`."""

import json
import os
import sys
from dataclasses import asdict
from typing import Literal

import click

from ratelimitly_core import parse_auth_key

from .._environment import KEY_VARIABLE, MEMORY, names_memory, url_in
from ._common import (
    Misuse,
    as_misuse,
    auth_type_option,
    key_file_option,
    print_table,
    read_key,
)


@click.group()
def key() -> None:
    """Inspect a key, or make one for local use."""


@key.command()
@key_file_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(key_file: str | None, as_json: bool) -> None:
    """Show a key's type, id and quotas, but never its secret.

    The key comes from --key-file, else from RATELIMITLY_AUTH_KEY, else from a pipe.
    """
    if key_file is None and KEY_VARIABLE not in os.environ and not sys.stdin.isatty():
        key_file = "-"
    with as_misuse():
        text = read_key(key_file)
        if names_memory(text):
            raise Misuse(f"{MEMORY} chooses the in-process store, which has no key to inspect.")
        if url_in(text):
            raise Misuse("A Redis URL has no key to inspect: run `ratelimitly doctor`.")
        auth_info = parse_auth_key(text)
    fields = asdict(auth_info) | {"default_dns_srv": auth_info.default_dns_srv}
    del fields["secret"]
    if as_json:
        click.echo(json.dumps(fields))
    else:
        source = "standard input" if key_file == "-" else key_file or KEY_VARIABLE
        rows = [(name, str(value)) for name, value in fields.items()]
        print_table([("read from", click.format_filename(source)), *rows])


@key.command()
@auth_type_option
@click.option("--rate-buckets-max", type=int, help="A power of two.")
@click.option("--latency-services-max", type=int, help="A power of two.")
@click.option("--metrics-labels-max", type=int, help="A power of two.")
@click.option("--latency-buffer-size-max", type=int, help="A power of two.")
@click.option("--dedup-ttl-ms-max", type=int, help="A multiple of 10, up to 2000.")
@click.option("--rate-window-size-ms-max", type=int, help="A power of two.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False),
    help="Write a new file that only you can read, and print nothing.",
)
def new(
    auth_type: Literal["aes", "cookie"] | None, output: str | None, **quotas: int | None
) -> None:
    """Make a key for a local cluster. The hosted service won't accept it.

    The quotas are generous. Lower them to mirror a real key.
    """
    from ..local import new_auth_key

    given = {name: value for name, value in quotas.items() if value is not None}
    with as_misuse():
        auth_key = new_auth_key(auth_type or "aes", **given)
    if output is None:
        click.echo(auth_key)
    else:
        write_key(output, auth_key)


def write_key(path: str, auth_key: str) -> None:
    """Create a private file. An existing one is left alone: it may hold a real key."""
    try:
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(auth_key + "\n")
    except OSError as error:
        raise Misuse(f"The key file {path!r} can't be created: {error.strerror}.") from None
