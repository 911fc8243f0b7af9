"""The `ratelimitly` command. Each subcommand has a module, which imports heavy things late."""

import click

from .._version import __version__
from ._caller import caller
from ._check import check, reset
from ._common import MainGroup
from ._doctor import doctor
from ._flow import flow
from ._key import key
from ._serve import serve
from ._simulate import simulate

__all__ = ["main"]


@click.group(cls=MainGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ratelimitly-core")
def main() -> None:
    """Ask for RateLimitly decisions, run a local cluster, and find faults.

    To see it work: ratelimitly check --local orders 5/minute --count 8
    """


main.add_command(caller)
main.add_command(check)
main.add_command(doctor)
main.add_command(flow)
main.add_command(key)
main.add_command(reset)
main.add_command(serve)
main.add_command(simulate)
