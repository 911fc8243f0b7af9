"""The picture that `ratelimitly flow --plot` draws."""

from __future__ import annotations

from pathlib import Path
from statistics import fmean

from ratelimitly_core.flow import ScenarioReport

from .._extras import needs_extra

with needs_extra("plot", "matplotlib"):
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

# Whole batches land in one interval or the next, which makes the raw goodput a comb.
_POINTS_PER_MEAN = 4


def check_destination(path: str) -> None:
    """Refuse a bad file name before the runs, not after them."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if Path(path).suffix[1:].lower() not in formats:
        raise ValueError(f"--plot must end in .png, .svg, .pdf or the like, not {path!r}.")
    if not Path(path).parent.is_dir():
        raise ValueError(f"--plot names a folder that doesn't exist: {str(Path(path).parent)!r}.")


def save_plot(results: dict[str, dict[str, list[ScenarioReport]]], path: str) -> None:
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


def _means(values: list[float]) -> list[float]:
    starts = range(0, len(values), _POINTS_PER_MEAN)
    return [fmean(values[start : start + _POINTS_PER_MEAN]) for start in starts]
