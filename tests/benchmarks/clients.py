"""Our clients against the official one, `limits` on Redis, and the floor, in interleaved slices."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

import click

from tests.benchmarks import engine, servers
from tests.support.official import official_python

CONTENDER = Path(__file__).with_name("contender.py")
# label: the function in contender.py, callers, server
CASES = {
    "floor": ("floor", 1, "one"),
    "blocking": ("blocking", 1, "one"),
    "blocking, deriving each id": ("derive", 1, "one"),
    "blocking, check(limit.per(user))": ("check", 1, "one"),
    "official blocking": ("blocking", 1, "one"),
    "limits on Redis": ("limits", 1, "redis"),
    "blocking, 3 replicas": ("blocking", 1, "three"),
    "official blocking, 3 replicas": ("blocking", 1, "three"),
    "asyncio": ("asyncio", 256, "one"),
    "uvloop": ("uvloop", 256, "one"),
    "trio": ("trio", 256, "one"),
    "anyio on asyncio": ("anyio_asyncio", 256, "one"),
    "anyio on trio": ("anyio_trio", 256, "one"),
    "gevent": ("gevent", 256, "one"),
    "official async": ("asyncio", 256, "one"),
    "limits on Redis, async": ("limits_async", 256, "redis"),
    "asyncio, 1 ms away": ("asyncio", 256, "distant"),
    "official async, 1 ms away": ("asyncio", 256, "distant"),
}
RUNTIMES = ["blocking", "asyncio", "uvloop", "trio", "anyio on asyncio", "anyio on trio", "gevent"]
# The measure, then the two cases whose figures are divided.
RATIOS = [
    ("cpu", "official blocking", "blocking"),
    ("cpu", "official blocking, 3 replicas", "blocking, 3 replicas"),
    ("cpu", "official blocking", "gevent"),
    ("cpu", "official blocking", "floor"),
    ("rate", "asyncio", "official async"),
    ("rate", "asyncio, 1 ms away", "official async, 1 ms away"),
    ("rate", "trio", "official async"),
    ("rate", "anyio on asyncio", "official async"),
    ("rate", "anyio on trio", "official async"),
    ("cpu", "limits on Redis", "blocking"),
    ("cpu", "limits on Redis, async", "asyncio"),
    ("cpu", "blocking, check(limit.per(user))", "blocking"),
    ("cpu", "blocking, check(limit.per(user))", "blocking, deriving each id"),
    *[("cpu", label, f"other: {label}") for label in RUNTIMES],
]


@dataclass
class Case:
    process: subprocess.Popen
    responder: servers.Responder | None
    cpu: list = field(default_factory=list)
    rate: list = field(default_factory=list)
    latencies: list = field(default_factory=list)
    datagrams: int = 0

    def run_slice(self, seconds):
        before = self.responder and self.responder.datagrams_received()
        figures = json.loads(servers.ask(self.process, seconds))
        if figures["failures"]:
            raise click.ClickException(
                f"{figures['failures']} calls failed: {self.process.args[3]}"
            )
        self.cpu.append(figures["cpu"] / len(figures["latencies"]))
        self.rate.append(len(figures["latencies"]) / figures["wall"])
        self.latencies += figures["latencies"]
        if self.responder:
            self.datagrams += self.responder.datagrams_received() - before


def start_case(stack, command, responder=None):
    process = stack.enter_context(servers.running(*command))
    servers.ask(process, 0.2)  # warm up
    return Case(process, responder)


def take_turns(cases, rounds, seconds):
    for _ in range(rounds):
        for case in cases.values():
            case.run_slice(seconds)


def print_ratio(title, ratios):
    low, middle, high = quantiles(ratios, n=4)
    print(f"{title} = {middle:.2f} (quartiles {low:.2f}-{high:.2f})")


def start_cases(stack, labels, against):
    responders = {
        "one": stack.enter_context(servers.responder(1)),
        "three": stack.enter_context(servers.responder(3)),
        "distant": stack.enter_context(servers.responder(1, delay_ms=1)),
    }
    needs_redis = any(CASES[label][2] == "redis" for label in labels)
    redis_ports = [stack.enter_context(servers.redis())] if needs_redis else []
    cases = {}
    for label in labels:
        function, callers, server = CASES[label]
        responder = responders.get(server)
        python = official_python() if label.startswith("official") else sys.executable
        ports = responder.ports if responder else redis_ports
        command = (python, "-P", CONTENDER, function, servers.KEY, callers, *ports)
        cases[label] = start_case(stack, command, responder)
        if against and label in RUNTIMES:
            path = f"PYTHONPATH={against}{os.pathsep}{against}/adapters"
            cases[f"other: {label}"] = start_case(stack, ("env", path, *command), responder)
    return cases


def print_cases(cases):
    print("| case | CPU µs per decision | decisions/s | p50 µs | p99 µs | datagrams sent |")
    print("|---|---|---|---|---|---|")
    for label, case in cases.items():
        cuts = quantiles(case.latencies, n=100)
        datagrams = f"{case.datagrams / len(case.latencies):.2f}" if case.responder else ""
        print(
            f"| {label} | {median(case.cpu) * 1e6:.1f} | {median(case.rate):,.0f} "
            f"| {cuts[49] * 1e6:,.0f} | {cuts[98] * 1e6:,.0f} | {datagrams} |"
        )
    print()
    for measure, above, below in RATIOS:
        if above in cases and below in cases:
            pairs = zip(getattr(cases[above], measure), getattr(cases[below], measure), strict=True)
            print_ratio(f"{measure}: {above} / {below}", [a / b for a, b in pairs])


def print_import_times(rounds):
    statements = ("import ratelimitly", "from ratelimitly import RateLimitlyClient")
    environment = {name: value for name, value in os.environ.items() if "BYTECODE" not in name}

    def seconds(python, statement):
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([python, "-I", "-c", code], env=environment))

    for statement in statements:
        pairs = [
            (seconds(sys.executable, statement), seconds(official_python(), statement))
            for _ in range(rounds)
        ]
        ours, official = (median(column) * 1000 for column in zip(*pairs, strict=True))
        print(f"{statement}: {ours:.0f} ms / {official:.0f} ms official = {ours / official:.2f}")


def plot(cases, path):
    from matplotlib.figure import Figure

    cpu = {label: median(case.cpu) * 1e6 for label, case in cases.items() if label in CASES}
    groups = {"One caller": 1, "256 callers": 256}
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (title, callers) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        labels = [
            label
            for label in cpu
            if CASES[label][1] == callers and "away" not in label and "deriving" not in label
        ]
        others = ("official", "limits", "floor")
        colours = ["#999999" if label.startswith(others) else "#1f6fb2" for label in labels]
        axes.bar_label(axes.barh(labels, [cpu[x] for x in labels], color=colours), fmt=" %.0f")
        axes.set(title=title, xlabel="client CPU per decision (µs)", xmargin=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.option("--rounds", default=21, type=click.IntRange(2), help="Slices for each case.")
@click.option("--seconds", default=0.3, help="The length of a slice.")
@click.option("--only", multiple=True, type=click.Choice(list(CASES)), help="Run just these.")
@click.option("--plot", "plot_path", type=click.Path(), help="Draw the CPU figures in this file.")
@click.option("--against", metavar="CHECKOUT", help="Run each runtime from this checkout too.")
def main(rounds, seconds, only, plot_path, against):
    with ExitStack() as stack:
        cases = start_cases(stack, only or CASES, against)
        take_turns(cases, rounds, seconds)
    print_cases(cases)
    if not only:
        print_import_times(rounds)
        engine.main(rounds)
    if plot_path:
        plot(cases, plot_path)


if __name__ == "__main__":
    main()
