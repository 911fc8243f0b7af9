"""CPU for a simulated request, and for making a simulated client.

python -m tests.benchmarks.simulator
"""

from contextlib import suppress
from time import process_time

from ratelimitly import Limit, TimedOut
from ratelimitly.testing import SimulatedClient
from ratelimitly_core.testing import Cluster, Simulation

LIMIT = Limit("benchmark", "1000000/second")
COUNT = 2000


def ask(cluster, checked):
    with SimulatedClient(Simulation(cluster, checked=checked)) as client:
        for _ in range(COUNT):
            with suppress(TimedOut):
                client.check(LIMIT)


def make_and_close():
    for _ in range(COUNT):
        with SimulatedClient():
            pass


def report(name, work, *arguments):
    seconds = []
    for _ in range(3):
        started = process_time()
        work(*arguments)
        seconds.append(process_time() - started)
    print(f"{1000 * sorted(seconds)[1] / COUNT:5.2f} ms  {name}")


def main():
    for cluster in (Cluster(1), Cluster(3), Cluster(3, loss=0.1, jitter_ms=5)):
        for checked in (True, False):
            report(f"a request, {cluster}, {checked=}", ask, cluster, checked)
    report("a new SimulatedClient", make_and_close)


if __name__ == "__main__":
    main()
