"""`ratelimitly serve`."""

import gc
import os
import shlex
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Literal

import click

from ._common import as_misuse, auth_type_option, read_key
from ._key import write_key

if TYPE_CHECKING:
    from ..local import LocalCluster

_SECONDS_BETWEEN_COLLECTIONS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@click.command(context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(1, 64), default=3, help="How many servers.")
@click.option("--host", metavar="IP", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--dns-port", type=click.IntRange(0, 65535), default=0, help="The DNS port; 0 picks a free one."
)
@click.option(
    "--key-file",
    type=click.Path(allow_dash=True, dir_okay=False),
    help="Serve the key in this file, which is created if missing.  [default: a new key]",
)
@auth_type_option
@click.option(
    "--delay-ms", type=click.IntRange(0, 60_000), default=0, help="Hold each reply this long."
)
def serve(
    replicas: int,
    host: str,
    dns_port: int,
    key_file: str | None,
    auth_type: Literal["aes", "cookie"] | None,
    delay_ms: int,
) -> None:
    """Run a local cluster, for development and tests.

    It prints two export lines, with which an unchanged application uses it. With --key-file and
    --dns-port they stay the same across restarts.
    """
    from ..local import LocalCluster

    key_is_kept = key_file is not None and (key_file == "-" or os.path.exists(key_file))
    with _until_signalled(), ExitStack() as stack:
        with as_misuse(OSError):
            cluster = LocalCluster(
                replicas,
                auth_key=read_key(key_file) if key_is_kept else None,
                auth_type=auth_type,
                host=host,
                dns_port=dns_port,
            )
            stack.enter_context(cluster)
        if key_file is not None and not key_is_kept:
            write_key(key_file, cluster.auth_key)
        for replica in cluster.replicas:
            replica.delay(delay_ms)
        stack.callback(_print_totals, cluster)
        ports = ", ".join(str(endpoint.address[1]) for endpoint in cluster.endpoints)
        click.echo(f"# Replicas listen on {host}, UDP ports {ports}. Ctrl-C stops them.", err=True)
        for name, value in cluster.environ.items():
            click.echo(f"export {name}={shlex.quote(value)}")
        _collect_only_new_garbage()


def _collect_only_new_garbage() -> None:
    """Runs for ever. A full collection visits every bucket, which takes longer than a horizon.

    So what survives one collection is frozen, and spared by the next. Buckets hold no cycles:
    reference counting frees them, frozen or not.
    """
    gc.disable()
    try:
        while True:
            gc.collect()
            gc.freeze()
            time.sleep(_SECONDS_BETWEEN_COLLECTIONS)
    finally:
        gc.enable()
        gc.unfreeze()


@contextmanager
def _until_signalled() -> Iterator[None]:
    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
        raise KeyboardInterrupt

    # SIGINT is set too: a shell starts background jobs with it ignored.
    before = {number: signal.signal(number, stop) for number in _STOP_SIGNALS}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _print_totals(cluster: "LocalCluster") -> None:
    totals = cluster.replicas[0].statistics()
    ignored = "".join(f", ignored {n} ({why})" for why, n in (+Counter(totals.ignored)).items())
    click.echo(
        f"# Stopped. The oldest replica granted {totals.granted}, denied {totals.denied}{ignored}.",
        err=True,
    )
