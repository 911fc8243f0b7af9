"""What the subcommands share: options, reading a key, errors and tables."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ratelimitly_core import InvalidKey

from .._environment import KEY_VARIABLE

_KEY_PATTERN = r"(?i)rl-(aes|cookie)1[0-9a-z]{20}|(redis|valkey)[a-z+]*://.*@"
_MAX_KEY_FILE_SIZE = 8192
_EXIT_INTERRUPTED = 130

key_file_option = click.option(
    "--key-file",
    type=click.Path(allow_dash=True),
    help=f"Read the key or URL from this file (- for standard input), not from {KEY_VARIABLE}.",
)
dns_srv_option = click.option(
    "--dns-srv",
    metavar="DOMAIN",
    help="The domain of the SRV records.  [default: RATELIMITLY_DNS_SRV, or from the key]",
)
dns_server_option = click.option(
    "--dns-server",
    metavar="HOST[:PORT]",
    help="The DNS server to ask.  [default: RCLIENT_DNS_SERVER, or the system's]",
)
auth_type_option = click.option(
    "--auth-type",
    type=click.Choice(["aes", "cookie"]),
    help="The type of a new key.  [default: aes]",
)


class MainGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Refused here, because click's own errors would repeat the argument.
        if any(re.search(_KEY_PATTERN, argument) for argument in args):
            raise click.UsageError(
                "A key or a password on the command line shows in the process list and the shell's "
                "history. "
                f"Set {KEY_VARIABLE}, or use --key-file with a path, or with - for standard input."
            )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_EXIT_INTERRUPTED)  # click would exit with 1, which means "denied"


class Misuse(click.ClickException):
    """A usage error that the usage line would not help with."""

    exit_code = 2


@contextmanager
def as_misuse(other_kind: type[Exception] = ValueError) -> Iterator[None]:
    """Show the library's own message for a bad value, without a traceback."""
    try:
        yield
    except (ValueError, ModuleNotFoundError, other_kind) as error:
        raise Misuse(str(error)) from None


def read_key(key_file: str | None) -> str:
    """The unparsed key, from the file or else the environment. Raises `InvalidKey`."""
    if key_file is None:
        if KEY_VARIABLE not in os.environ:
            raise InvalidKey(
                f"No API key: set {KEY_VARIABLE} or use --key-file. Without an account, try "
                "a redis:// URL, `ratelimitly check --local` or `ratelimitly serve`."
            )
        return os.environ[KEY_VARIABLE]
    try:
        with click.open_file(key_file, "rb") as file:
            data: bytes = file.read(_MAX_KEY_FILE_SIZE)
    except OSError as error:
        raise InvalidKey(f"The key file {key_file!r} can't be read: {error.strerror}.") from None
    return data.decode(json.detect_encoding(data), "replace")  # PowerShell's > writes UTF-16


def print_table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> None:
    """Print aligned columns. Cells are plain text, never markup."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, show_header=bool(headings), pad_edge=False)
    for row in rows:
        table.add_row(*row)
    for column in table.columns:
        column.overflow = "fold"
    Console(markup=False, emoji=False, highlight=False).print(table)
