"""The pictures that `flow --plot` and `simulate --plot` draw."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from .._extras import needs_extra

if TYPE_CHECKING:
    from ratelimitly_core.flow import ScenarioReport

# Whole batches land in one interval or the next, which makes the raw goodput a comb.
_POINTS_PER_MEAN = 4


def check_destination(path: str) -> None:
    """Refuse a bad file name before the runs, not after them."""
    with needs_extra("plot", "matplotlib"):
        from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in formats:
        raise ValueError(f"--plot must end in .png, .svg, .pdf or the like, not {path!r}.")
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot names a folder that doesn't exist: {str(Path(path).parent)!r}.")


def save_flow_plot(results: dict[str, dict[str, list[ScenarioReport]]], path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(11, 0.6 + 2.9 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False)
    for (limit, goodput), (scenario, by_strategy) in zip(rows, results.items(), strict=True):
        for index, (name, reports) in enumerate(by_strategy.items()):
            points = reports[0].timeline
            seconds = [point.at_ms / 1000 for point in points]
            style = {"color": f"C{index}", "linewidth": 1.3, "zorder": 100 - index}
            limit.plot(seconds, [point.limit for point in points], **style)
            rates = _means([point.goodput for point in points])
            goodput.plot(_means(seconds), rates, label=name, **style)
        best = [point.best_goodput for point in points]
        goodput.plot(seconds, best, "k--", linewidth=1, label="best possible")

        limit.set(title=f"{scenario}: limit", ylabel="messages in flight")
        limit.set_yscale("log", nonpositive="clip")
        limit.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        limit.yaxis.set_minor_formatter(NullFormatter())
        goodput.set(title=f"{scenario}: goodput", ylabel="messages a second", ylim=(0, None))
        for axes in (limit, goodput):
            axes.set(xlabel="seconds", xlim=(0, seconds[-1]))
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
            axes.grid(alpha=0.3)
    lines, labels = goodput.get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)


def save_latency_plot(
    policies: Mapping[str, tuple[Sequence[float], float]], requests: int, title: str, path: str
) -> None:
    """Each policy has the latencies of its decisions, ascending, and its horizon."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    # Policies often agree over much of the range, where equal lines would hide each other.
    styles = cycle(["-", "--", "-.", ":"])
    for name, (latencies_ms, horizon_ms) in policies.items():
        shares = [1 - decided / requests for decided in range(len(latencies_ms) + 1)]
        times_ms = [0, *latencies_ms, horizon_ms]
        axes.step(times_ms, [*shares, shares[-1]], next(styles), where="post", label=name)
    axes.set(
        title=title,
        xlabel="ms since the request",
        ylabel="share of requests still without a decision",
        yscale="log",
        ylim=(0.5 / requests, 1.5),
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def _means(values: list[float]) -> list[float]:
    starts = range(0, len(values), _POINTS_PER_MEAN)
    return [fmean(values[start : start + _POINTS_PER_MEAN]) for start in starts]
