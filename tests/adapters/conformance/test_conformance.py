"""Every scenario under every runtime. Pick some with `-k "trio and pitfall"`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ratelimitly.testing.conformance import SCENARIOS

from .runtimes import RUNTIMES

# Scenarios mostly wait, so a few runtimes can share even two cores.
_AT_ONCE = 6
# Without `poll` only `select` is left, which on POSIX can't take such descriptors.
_IMPOSSIBLE = ("threads_no_poll", "pitfall_over_1023_descriptors")
CASES = [
    (runtime, name) for runtime in RUNTIMES for name in SCENARIOS if (runtime, name) != _IMPOSSIBLE
]


def run_worker(runtime, names):
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.worker", runtime, *names],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    failures = dict.fromkeys(names, f"the worker ended before this scenario did:\n{done.stderr}")
    failures.update(json.loads(line) for line in done.stdout.splitlines())
    if done.stderr or done.returncode:  # a crash in a thread or a callback fails no scenario
        failures[names[-1]] = f"{failures[names[-1]] or 'on standard error:'}\n{done.stderr}"
    return failures


@pytest.fixture(scope="module")
def workers(request):
    """Starts a worker for each runtime, with the scenarios that were selected."""
    selected = {}
    for item in request.session.items:
        if getattr(item, "function", None) is test_conformance:
            case = item.callspec.params
            selected.setdefault(case["runtime"], []).append(case["scenario"])
    # Each starts elsewhere in the list, or all would meet at the few scenarios that need the CPU.
    for index, names in enumerate(selected.values()):
        first = index * len(names) // len(selected)
        names[:] = names[first:] + names[:first]
    pool = ThreadPoolExecutor(_AT_ONCE)
    yield {runtime: pool.submit(run_worker, runtime, names) for runtime, names in selected.items()}
    pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize(("runtime", "scenario"), CASES)
def test_conformance(workers, runtime, scenario):
    if failure := workers[runtime].result()[scenario]:
        pytest.fail(failure, pytrace=False)
