"""`ratelimitly serve`."""

import gc
import os
import shlex
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Literal

import click

from ._common import as_misuse, auth_type_option, read_key
from ._key import write_key

if TYPE_CHECKING:
    from ..local import LocalCluster

_SECONDS_BETWEEN_COLLECTIONS = 0.1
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
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    with _until_signalled(), ExitStack() as stack:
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
        stack.callback(_print_totals, cluster)
        ports = ", ".join(str(endpoint.address[1]) for endpoint in cluster.endpoints)
        click.echo(f"# Replicas listen on {host}, UDP ports {ports}. Ctrl-C stops them.", err=True)
        for name, value in cluster.environ.items():
            click.echo(f"export {name}={shlex.quote(value)}")
        _collect_only_new_garbage(meanwhile=_IgnoredDatagrams(cluster).explain)


class _IgnoredDatagrams:
    """A client sees only a timeout, so the server has to say what was wrong."""

    def __init__(self, cluster: "LocalCluster") -> None:
        self._cluster = cluster
        self._told: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}
        self._next_look = 0.0

    def explain(self) -> None:
        now = time.monotonic()
        if now < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        ignored: Counter[str] = Counter()
        for replica in self._cluster.replicas:
            ignored.update(replica.statistics().ignored)
        for reason, count in (ignored - self._told).items():
            if now >= self._quiet_until.get(reason, now):
                self._quiet_until[reason] = now + _QUIET_SECONDS
                self._told[reason] += count
                what = "1 datagram" if count == 1 else f"{count} datagrams"
                with suppress(OSError):  # nobody reads standard error any more
                    click.echo(f"# Ignored {what} ({reason}): {_WHY_IGNORED[reason]}.", err=True)


def _collect_only_new_garbage(meanwhile: Callable[[], None]) -> None:
    """Runs for ever. A full collection visits every bucket, which takes longer than a horizon.

    So what survives one collection is frozen, and spared by the next. Buckets hold no cycles:
    reference counting frees them, frozen or not.
    """
    gc.disable()
    try:
        while True:
            meanwhile()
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
