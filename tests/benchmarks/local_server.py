"""How long callers wait on a local server that holds many buckets, as a process and in ours."""

import time
from contextlib import contextmanager, suppress
from statistics import median

import click

from ratelimitly import FixedSchedule, Limit, RequestPolicy, TimedOut
from ratelimitly.blocking import Client
from ratelimitly.local import LocalCluster
from tests.benchmarks import servers

PATIENT = RequestPolicy(2000, 0, FixedSchedule(1), final_receive_units=0)
DEFAULT_HORIZON_MS = 60
BUCKETS_A_REQUEST = 25
PROBE = Limit("probe", "1000/second")


def wait_ms(client, *limits):
    started = time.perf_counter()
    with suppress(TimedOut):  # counts as a wait of the policy's two seconds
        assert client.check(*limits)
    return (time.perf_counter() - started) * 1000


def fill(client, limit, buckets):
    return [
        wait_ms(client, *(limit.per(first + each) for each in range(BUCKETS_A_REQUEST)))
        for first in range(0, buckets, BUCKETS_A_REQUEST)
    ]


def trickle(client, seconds):
    waits = []
    for _ in range(seconds * 10):
        time.sleep(0.1)
        waits.append(wait_ms(client, PROBE))
    return waits


@contextmanager
def as_a_process():
    with servers.serve(3) as environ:
        yield environ


@contextmanager
def in_this_process():
    with LocalCluster(3) as cluster:
        yield cluster.environ


def phases(environ, buckets, window_s, seconds):
    key, dns_server = environ["RATELIMITLY_AUTH_KEY"], environ["RCLIENT_DNS_SERVER"]
    with Client(key, policy=PATIENT, dns_server=dns_server) as client:
        client.warm_up()
        yield "empty", trickle(client, seconds)
        started = time.monotonic()
        yield "filling", fill(client, Limit("crowd", f"1/{window_s}s"), buckets)
        filled = time.monotonic()
        yield "full", trickle(client, seconds)
        if time.monotonic() > started + window_s:
            raise click.ClickException("buckets expired too early: raise --window-s")
        time.sleep(filled + window_s - time.monotonic())
        yield "all expired at once", trickle(client, seconds)


@click.command(help=__doc__)
@click.option("--buckets", default=250_000)
@click.option("--window-s", default=60, help="How long the buckets live.")
@click.option("--seconds", default=10, help="How long each phase of 10 requests a second lasts.")
def main(buckets, window_s, seconds):
    print("| server | buckets | requests | median ms | longest ms | over 60 ms |")
    print("|---|---|---|---|---|---|")
    for name, server in [("`serve`", as_a_process), ("`LocalCluster`", in_this_process)]:
        with server() as environ:
            for phase, waits in phases(environ, buckets, window_s, seconds):
                late = sum(each > DEFAULT_HORIZON_MS for each in waits)
                print(
                    f"| {name} | {phase} | {len(waits):,} | {median(waits):.1f} "
                    f"| {max(waits):.0f} | {late} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
