"""`ratelimitly flow`."""

from __future__ import annotations

import json
import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import click

from ._common import Misuse, as_misuse, print_table
from ._plots import check_destination, save_flow_plot

if TYPE_CHECKING:
    from ratelimitly_core.flow import BasicRateLimitingStrategy, Scenario, ScenarioReport

    # One report for each seed, by scenario and then by strategy.
    Results = dict[str, dict[str, list[ScenarioReport]]]

_HEADINGS = ("scenario", "strategy", "goodput", "attempts", "queue ms", "to 90%", "fair")


@click.command()
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    default=("gradient", "aimd", "no-op"),
    show_default=True,
    metavar="NAME",
    help="gradient, aimd, tcp, backoff, percentile, adaptive, no-op, production, staging, "
    "default, or MODULE:FUNCTION for a function of yours that returns a strategy. Repeatable.",
)
@click.option(
    "--scenario",
    "scenarios",
    multiple=True,
    metavar="NAME",
    help="steady, capacity-step, outage, hung-requests, random-loss, latency-doubling, "
    "idle-then-burst, several-writers, whole-batches, shallow-queue, steady-hangs, random-errors, "
    "noisy-latency, long-tail or few-requests. Repeatable.  [default: all]",
)
@click.option(
    "--capacity",
    "capacities",
    type=float,
    multiple=True,
    default=(2000,),
    show_default=True,
    help="The messages a second that the destination can serve. Repeatable.",
)
@click.option(
    "--latency-ms", type=float, default=50, show_default=True, help="Its latency when idle."
)
@click.option(
    "--seeds",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="Run this many seeds, from 0. The table shows the worst of each figure.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with an object per run.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False),
    help="Also draw limit and goodput over time, for the first capacity and seed, into this "
    "image file. Needs the plot extra.",
)
def flow(
    strategies: tuple[str, ...],
    scenarios: tuple[str, ...],
    capacities: tuple[float, ...],
    latency_ms: float,
    seeds: int,
    as_json: bool,
    plot: str | None,
) -> None:
    """Compare flow-control strategies against a model destination, in virtual time.

    \b
    goodput   messages delivered, as a share of the most possible
    attempts  messages sent for each one delivered
    queue ms  the wait at the destination: p50/p95/p99
    to 90%    time from the last change until goodput held 90% of the best
    fair      Jain's index over the writers; 1 is equal shares
    """
    with as_misuse():
        chosen = {each: _scenarios(scenarios, each, latency_ms) for each in capacities}
        for name in strategies:  # a bad one is refused before any runs
            _factory(name, chosen[capacities[0]][0])
        if plot is not None:
            check_destination(plot)

    by_capacity: dict[float, Results] = {}
    for capacity, to_run in chosen.items():
        by_capacity[capacity] = {
            scenario.name: {name: _run(name, scenario, seeds) for name in strategies}
            for scenario in to_run
        }
        if not as_json:
            click.echo(f"{capacity:,g} messages a second, {latency_ms:g} ms")
            print_table(_rows(by_capacity[capacity]), _HEADINGS)
    if as_json:
        runs = [
            {"strategy": name, "capacity": capacity, "latency_ms": latency_ms, **asdict(report)}
            for capacity, results in by_capacity.items()
            for by_strategy in results.values()
            for name, reports in by_strategy.items()
            for report in reports
        ]
        click.echo(json.dumps(runs))
    if plot is not None:
        with as_misuse(OSError):
            save_flow_plot(by_capacity[capacities[0]], plot)


def _scenarios(names: tuple[str, ...], capacity: float, latency_ms: float) -> list[Scenario]:
    from ratelimitly_core.flow import built_in_scenarios

    known = built_in_scenarios(capacity=capacity, latency_ms=latency_ms)
    for name in names:
        if name not in known:
            raise Misuse(f"--scenario must be one of {', '.join(known)}, not {name!r}.")
    return [known[name] for name in names or known]


def _factory(name: str, scenario: Scenario) -> Callable[[], BasicRateLimitingStrategy]:
    from ratelimitly_core import flow as core

    if ":" in name:
        sys.path.append("")  # a console script doesn't look in the current folder by itself
        try:
            make: Callable[[], BasicRateLimitingStrategy] = pkgutil.resolve_name(name)
            sample = make()
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise Misuse(f"--strategy {name!r} could not be loaded: {error}") from None
        if not isinstance(sample, core.BasicRateLimitingStrategy):
            raise Misuse(f"--strategy {name!r} must return a strategy, not {sample!r}.")
        return make

    # Each window starts at one batch and may grow to the writer's own cap, as its default does.
    requests, batch = scenario.max_in_flight_requests, scenario.max_batch_size
    cap, base_ms = requests * batch, scenario.phases[0].latency_ms
    window = partial(core.CongestionControlRateLimitingStrategy, requests, batch)
    known: dict[str, Callable[[], BasicRateLimitingStrategy]] = {
        "gradient": core.GradientRateLimitingStrategy,
        "aimd": lambda: window(core.AIMDScalingStrategy(cap)),
        "tcp": lambda: window(core.TCPLikeScalingStrategy(cap, ceiling=cap)),
        "backoff": lambda: window(core.ExponentialBackoffScalingStrategy(ceiling=cap)),
        "percentile": lambda: window(
            core.PercentileBasedScalingStrategy(3 * base_ms, 4 * base_ms, ceiling=cap)
        ),
        "adaptive": lambda: core.AdaptiveRateLimitingStrategy(
            requests, batch, core.AIMDScalingStrategy(cap)
        ),
        "no-op": core.NoOpRateLimitingStrategy,
        **dict.fromkeys(
            ("production", "staging", "default"), partial(core.strategy_for_environment, name)
        ),
    }
    if name not in known:
        raise Misuse(f"--strategy must be {', '.join(known)} or MODULE:FUNCTION, not {name!r}.")
    return known[name]


def _run(name: str, scenario: Scenario, seeds: int) -> list[ScenarioReport]:
    from ratelimitly_core.flow import RateLimitingStrategyTester

    make = _factory(name, scenario)
    return [RateLimitingStrategyTester(make, seed=seed).run(scenario) for seed in range(seeds)]


def _rows(results: Results) -> Iterable[tuple[str, ...]]:
    for scenario, by_strategy in results.items():
        for name, reports in by_strategy.items():
            worst = partial(_worst, reports)
            yield (
                scenario,
                name,
                worst("goodput_share", min, "{:.1%}".format),
                worst("attempts_per_delivery", max, "{:.3f}".format),
                "/".join(worst(f"queue_delay_p{p}_ms", max, "{:.0f}".format) for p in (50, 95, 99)),
                worst("recovery_ms", max, lambda ms: f"{ms / 1000:.3g} s", "never"),
                worst("fairness", min, "{:.2f}".format),
            )


def _worst(
    reports: list[ScenarioReport],
    field: str,
    pick: Callable[[list[float]], float],
    show: Callable[[float], str],
    missing: str = "-",
) -> str:
    values = [getattr(report, field) for report in reports]
    return missing if None in values else show(pick(values))
