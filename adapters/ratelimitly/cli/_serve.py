"""`ratelimitly serve`."""

import gc
import os
import shlex
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Literal

import click

from ._common import as_misuse, auth_type_option, read_key
from ._key import write_key

if TYPE_CHECKING:
    from ..local import LocalCluster

_SECONDS_BETWEEN_LOOKS = 0.5
_QUIET_SECONDS = 30
_WHY_IGNORED = {
    "wrong_key_id": "the client has another key. Give it this run's, or keep one with --key-file",
    "wrong_auth_mode": "the client's key is of the other type, AES or cookie. Give it this run's",
    "auth_failed": "the client's key has this id but another secret. Give it this run's",
    "stale_timestamp": "the client's clock is over 30 s from this machine's",
    "ttl_over_quota": "the policy's horizon is over the key's dedup_ttl_ms_max",
    "window_over_quota": "a limit's window is over the key's rate_window_size_ms_max",
    "oversized": "a datagram may have at most 1,200 bytes",
    "wrong_pdu_type": "it is neither a request nor a latency report",
    "malformed": "it is not in RateLimitly's format, as when a DNS query goes to a replica's port",
}


@click.command(context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(1, 64), default=3, help="How many servers.")
@click.option("--host", metavar="IP", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The first replica's UDP port, which the others follow; 0 picks free ones.",
)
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
    port: int,
    dns_port: int,
    key_file: str | None,
    auth_type: Literal["aes", "cookie"] | None,
    delay_ms: int,
) -> None:
    """Run a local cluster, for development and tests.

    It prints two export lines, with which an unchanged application uses it. With --key-file and
    --dns-port they stay the same across restarts. While it runs, it says why it ignores datagrams.
    """
    from ..local import LocalCluster

    key_is_kept = key_file is not None and (key_file == "-" or os.path.exists(key_file))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with as_misuse(OSError):
            cluster = LocalCluster(
                replicas,
                auth_key=read_key(key_file) if key_is_kept else None,
                auth_type=auth_type,
                host=host,
                port=port,
                dns_port=dns_port,
            )
            stack.enter_context(cluster)
        if key_file is not None and not key_is_kept:
            write_key(key_file, cluster.auth_key)
        for replica in cluster.replicas:
            replica.delay(delay_ms)
        # SIGINT is set too: a shell starts background jobs with it ignored.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        # A collection visits every bucket, which takes longer than a horizon. Serving makes no
        # cycles, so reference counting frees everything.
        gc.disable()
        ports = ", ".join(str(endpoint.address[1]) for endpoint in cluster.endpoints)
        click.echo(f"# Replicas listen on {host}, UDP ports {ports}. Ctrl-C stops them.", err=True)
        for name, value in cluster.environ.items():
            click.echo(f"export {name}={shlex.quote(value)}")
        _explain_ignored_datagrams(cluster)


def _explain_ignored_datagrams(cluster: "LocalCluster") -> None:
    """Runs for ever. A client sees only a timeout, so the server has to say what was wrong."""
    told: Counter[str] = Counter()
    quiet_until: dict[str, float] = {}
    while True:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        now = time.monotonic()
        ignored: Counter[str] = Counter()
        for replica in cluster.replicas:
            ignored.update(replica.statistics().ignored)
        for reason, count in (ignored - told).items():
            if now >= quiet_until.get(reason, now):
                quiet_until[reason] = now + _QUIET_SECONDS
                told[reason] += count
                what = "1 datagram" if count == 1 else f"{count} datagrams"
                with suppress(OSError):  # nobody reads standard error any more
                    click.echo(f"# Ignored {what} ({reason}): {_WHY_IGNORED[reason]}.", err=True)
