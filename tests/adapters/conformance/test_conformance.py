"""The installed scenarios under every runtime, and our own where they add something.

Pick some with `-k "trio and pitfall"`.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from ratelimitly.testing.conformance import SCENARIOS
from ratelimitly.testing.conformance._runner import scenarios_in
from tests.support.programs import kind_for, run_source

from . import closing, protocol, sharing
from .runtimes import HARNESSES

_OUR_OWN = {
    "asyncio": [protocol, sharing, closing],
    "blocking": [sharing, closing],
    **dict.fromkeys(["trio", "anyio_asyncio", "gevent", "selectors"], (closing,)),
}
_LEFT_OUT = {
    # Without `poll` only `select` is left, which on POSIX can't take such descriptors.
    ("threads_no_poll", "pitfall_over_1023_descriptors"),
}
# Scenarios mostly wait, so several workers can share even two cores.
_AT_ONCE = 8
_BROKEN_PER_WORKER = 7  # most of them fail by waiting in vain

needs_qt = pytest.mark.skipif(
    not find_spec("PySide6") and "CI" not in os.environ, reason="pip install PySide6-Essentials"
)


def cases():
    for runtime in HARNESSES:
        our_own = [name for module in _OUR_OWN.get(runtime, ()) for name in scenarios_in(module)]
        for name in (*SCENARIOS, *our_own):
            if (runtime, name) not in _LEFT_OUT:
                yield pytest.param(runtime, name, marks=[needs_qt] if runtime == "qt" else [])


def run_worker(runtime, names):
    source = f"from {__package__}.worker import main; main(*{[runtime, *names]})"
    # It has a watchdog of its own.
    done = run_source(source, kind=kind_for(runtime), timeout=None, tears_down=True)
    failures = dict.fromkeys(names, f"the worker ended before this scenario did:\n{done.stderr}")
    failures.update(json.loads(line) for line in done.stdout.splitlines())
    # A crash in a thread or a callback fails no scenario.
    if runtime != "broken" and (done.stderr or done.returncode):
        failures[names[-1]] = f"on standard error:\n{done.stderr}\n{failures[names[-1]] or ''}"
    return failures


@pytest.fixture(scope="module")
def failure_of(request):
    """Starts workers for all the scenarios that were selected."""
    selected = {}
    for item in request.session.items:
        if "failure_of" in getattr(item, "fixturenames", ()):
            case = item.callspec.params
            selected.setdefault(case.get("runtime", "broken"), []).append(case["scenario"])
    pool, workers = ThreadPoolExecutor(_AT_ONCE), {}
    for runtime, names in selected.items():
        size = _BROKEN_PER_WORKER if runtime == "broken" else len(names)
        for first in range(0, len(names), size):
            worker = pool.submit(run_worker, runtime, share := names[first : first + size])
            workers |= {(runtime, name): worker for name in share}
    yield lambda runtime, name: workers[runtime, name].result()[name]
    pool.shutdown(cancel_futures=True)


# What a broken runtime raises itself. The scenarios report all other mistakes in their own words.
_ERRORS = {
    "a_descriptor_can_be_watched_again": "is already registered",
    "unwatch_accepts_a_socket_that_is_not_watched": "KeyError: <socket",
    "pitfall_over_1023_descriptors": "out of range in select()",
    "infinity_clears_the_timer": "cannot convert float infinity",
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_broken_runtime_fails(failure_of, scenario):
    failure = failure_of("broken", scenario) or "it passed"
    assert _ERRORS.get(scenario, "AssertionError: expected") in failure.splitlines()[-1], failure


@pytest.mark.parametrize(("runtime", "scenario"), list(cases()))
def test_conformance(failure_of, runtime, scenario):
    failure = failure_of(runtime, scenario)
    if failure == "skipped: plain threads share no loop":
        assert runtime.startswith(("blocking", "threads"))
    elif failure and failure.startswith("skipped: "):
        pytest.skip(failure)
    elif failure:
        pytest.fail(failure, pytrace=False)
