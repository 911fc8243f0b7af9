"""`ratelimitly simulate`: how request policies fare on a described network."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from itertools import product
from random import Random
from typing import TYPE_CHECKING, Any

import click

from ratelimitly_core import (
    ExponentialSchedule,
    FixedSchedule,
    Limit,
    LinearSchedule,
    RequestPolicy,
    Schedule,
)

from ._common import as_misuse, print_table
from ._plots import check_destination, save_latency_plot

if TYPE_CHECKING:
    from ratelimitly_core.testing import Cluster

_SCHEDULES: dict[str, Any] = {
    "fixed": FixedSchedule,
    "linear": LinearSchedule,
    "exponential": ExponentialSchedule,
}
_GAP_FORMS = "fixed:UNITS, linear:FIRST:STEP:MAX or exponential:FIRST:FACTOR:MAX"
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999, "max": 1}
_LONGEST_HORIZON_MS = 2000  # no key allows more
# A simulation keeps a ledger, so a long run starts a new one this often.
_BATCH_SIZE = 500


@dataclass
class _Trial:
    policy: RequestPolicy
    requests: int
    datagrams: int = 0
    latencies_ms: list[float] = field(default_factory=list)  # of the decisions, ascending

    @property
    def timeouts(self) -> int:
        return self.requests - len(self.latencies_ms)

    def percentile_ms(self, share: float) -> float | None:
        rank = math.ceil(share * len(self.latencies_ms))
        return round(self.latencies_ms[rank - 1], 3) if rank else None

    def summary(self) -> dict[str, Any]:
        decisions = len(self.latencies_ms)
        return {
            "unit_ms": self.policy.unit_ms,
            "replay_count": self.policy.replay_count,
            "replay_gap": _spell_gap(self.policy.replay_gap),
            "final_receive_units": self.policy.final_receive_units,
            "completion_delivery": self.policy.completion_delivery,
            "horizon_ms": self.policy.calculate_horizon_ms(),
            "requests": self.requests,
            "timeouts": self.timeouts,
            "timeout_rate": self.timeouts / self.requests,
            **{f"{name}_ms": self.percentile_ms(share) for name, share in _PERCENTILES.items()},
            "datagrams_per_decision": self.datagrams / decisions if decisions else None,
        }


def _read_gap(text: str) -> Schedule:
    name, *numbers = text.split(":")
    try:
        schedule: Schedule = _SCHEDULES[name](*map(int, numbers))
    except (KeyError, TypeError):
        raise ValueError(f"use {_GAP_FORMS}") from None
    return schedule


def _spell_gap(schedule: Any) -> str:
    name = next(name for name, kind in _SCHEDULES.items() if isinstance(schedule, kind))
    return ":".join([name, *map(str, astuple(schedule))])


def _read_round_trips(text: str) -> float | list[float]:
    return [float(part) for part in text.split(",")] if "," in text else float(text)


def _policy_option(
    name: str, kind: Any, default: str, text: str, **more: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(name, type=kind, multiple=True, default=[default], help=text, **more)


@click.command(context_settings={"show_default": True})
@click.option("--replicas", type=click.IntRange(1, 64), default=3, help="How many servers.")
@click.option(
    "--loss", type=float, default=0.0, metavar="P", help="The chance of losing each datagram."
)
@click.option(
    "--rtt-ms",
    type=_read_round_trips,
    default="2",
    metavar="MS[,MS...]",
    help="The round trip, or one for each replica, oldest first.",
)
@click.option(
    "--jitter-ms",
    type=float,
    default=0.0,
    metavar="MS",
    help="Delay each datagram by up to this much more, uniformly.",
)
@click.option("--requests", type=click.IntRange(1), default=10_000, help="How many, per policy.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The same seed, the same figures.")
@_policy_option("--unit-ms", int, "20", "The policy's unit of time.")
@_policy_option("--replay-count", int, "1", "How often a request may be sent again.")
@_policy_option("--replay-gap", _read_gap, "fixed:1", f"{_GAP_FORMS}.", metavar="SCHEDULE")
@_policy_option("--final-receive-units", int, "1", "How long to listen after the last round.")
@_policy_option(
    "--completion-delivery",
    bool,
    "yes",
    "Send a decided request to the replicas that have not replied.",
    metavar="yes|no",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line per policy.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True),
    help="Draw the latency distributions into this .png, .svg or .pdf file.",
)
def simulate(
    replicas: int,
    loss: float,
    rtt_ms: float | list[float],
    jitter_ms: float,
    requests: int,
    seed: int,
    unit_ms: Sequence[int],
    replay_count: Sequence[int],
    replay_gap: Sequence[Schedule],
    final_receive_units: Sequence[int],
    completion_delivery: Sequence[bool],
    as_json: bool,
    plot: str | None,
) -> None:
    """Find the policy that suits a network, by running the real engine in virtual time.

    Repeat a policy option to compare: every combination is run. For example:

    \b
      ratelimitly simulate --loss 0.05 --rtt-ms 12 --unit-ms 10 --unit-ms 20
    """
    from ratelimitly_core.testing import Cluster

    choices = product(unit_ms, replay_count, replay_gap, final_receive_units, completion_delivery)
    with as_misuse():
        cluster = Cluster(replicas, rtt_ms=rtt_ms, jitter_ms=jitter_ms, loss=loss)
        trials = [_Trial(RequestPolicy(*choice), requests) for choice in dict.fromkeys(choices)]
        for trial in trials:
            trial.policy.calculate_horizon_ms(_LONGEST_HORIZON_MS)
        if plot is not None:
            check_destination(plot)

    for trial in trials:
        _run(trial, cluster, seed)
    if as_json:
        for trial in trials:
            click.echo(json.dumps(trial.summary()))
    else:
        _print_trials(trials)
    if plot is not None:
        curves = {
            _name(each.policy, trials): (each.latencies_ms, each.policy.calculate_horizon_ms())
            for each in trials
        }
        with as_misuse(OSError):
            save_latency_plot(curves, requests, repr(cluster), plot)


def _run(trial: _Trial, cluster: Cluster, seed: int) -> None:
    from rich.console import Console
    from rich.progress import track

    from ratelimitly_core.testing import Simulation

    limit, seeds, console = Limit("simulate", "1000/second"), Random(seed), Console(stderr=True)
    batches = range(0, trial.requests, _BATCH_SIZE)
    for done in track(
        batches, "Simulating", console=console, transient=True, disable=not console.is_terminal
    ):
        simulation = Simulation(cluster, seed=seeds.getrandbits(64), max_steps=2**60, checked=False)
        client = simulation.add_client(trial.policy)
        for _ in range(min(_BATCH_SIZE, trial.requests - done)):
            call = client.submit(limit)
            simulation.run()  # one at a time, so that no request waits behind another
            if call.result is not None and call.latency_ms is not None:
                trial.latencies_ms.append(call.latency_ms)
        trial.datagrams += simulation.datagrams_sent
    trial.latencies_ms.sort()


def _name(policy: RequestPolicy, trials: list[_Trial]) -> str:
    """The settings in which the policies differ."""
    settings = {
        name: _spell_gap(value) if isinstance(value, Schedule) else value
        for name, value in vars(policy).items()
        if name == "unit_ms" or any(vars(other.policy)[name] != value for other in trials)
    }
    return " ".join(f"{name}={value}" for name, value in settings.items())


def _print_trials(trials: list[_Trial]) -> None:
    def number(value: float | None, digits: int = 1) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    rows = []
    for trial in trials:
        summary = trial.summary()
        rows.append(
            [
                _name(trial.policy, trials),
                str(summary["horizon_ms"]),
                f"{summary['timeout_rate']:.3%}",
                *(number(summary[f"{name}_ms"]) for name in ("p50", "p90", "p99", "max")),
                number(summary["datagrams_per_decision"], 2),
            ]
        )
    print_table(rows, ["policy", "horizon", "timeouts", "p50", "p90", "p99", "max", "sent"])
    click.echo(
        f"\n{trials[0].requests:,} requests for each policy. Times are in ms.\n"
        "Percentiles leave timeouts out. 'sent' is the client's datagrams per decision."
    )
