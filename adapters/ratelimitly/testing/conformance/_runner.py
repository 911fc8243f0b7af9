"""Running one scenario, and checking that it left nothing behind."""

import gc
import inspect
import os
import socket
import stat
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from types import ModuleType

from ... import NoDecision
from . import _scenarios
from ._awaited import as_async
from ._harness import AsyncHarness, Harness
from ._world import World

Scenario = Callable[[World], Awaitable[None]]


def scenarios_in(module: ModuleType) -> dict[str, Scenario]:
    return {
        name: function
        for name, function in vars(module).items()
        if inspect.iscoroutinefunction(function) and not name.startswith("_")
    }


_BY_NAME = scenarios_in(_scenarios)

SCENARIOS: tuple[str, ...] = tuple(_BY_NAME)
"""The names that `run_scenario` takes. Each scenario checks one rule for runtimes.

The first ones check a single method each, so mend failures in this order.
"""


def run_scenario(scenario: str, harness: Harness) -> None:
    """Run one of `SCENARIOS` against a local cluster of its own, in real time.

    Run one at a time in each process, as they count its sockets and may patch `time.time`.

    Raises:
        AssertionError: The client misbehaved, or left a socket or a thread behind.
        unittest.SkipTest: The scenario can't be staged on this machine, or without a loop.
    """
    if scenario not in SCENARIOS:
        raise ValueError(f"scenario must be one of the names in SCENARIOS, not {scenario!r:.80}")
    try:
        play(_BY_NAME[scenario], harness)
    except NoDecision as error:  # whose own advice is about the cluster, which is sound
        raise AssertionError(
            f"expected a decision, got {type(error).__name__}: check that call_soon() wakes the "
            "loop, that set_timer() takes a time on the clock of now_ms(), and that watch() "
            "announces each datagram"
        ) from error


def play(scenario: Scenario, harness: Harness, world_class: type[World] = World) -> None:
    runtime = as_async(harness)
    # The outcome bypasses the harness, so one that loses exceptions can't make a scenario pass.
    outcomes: list[BaseException | None] = []

    async def main() -> None:
        try:
            await _play(scenario, runtime, world_class)
        except Exception as error:
            outcomes.append(error)
        else:
            outcomes.append(None)

    runtime.run(main())
    if not outcomes:
        raise RuntimeError(
            "the harness's run() returned before the scenario had ended: make it wait"
        )
    if outcomes[0] is not None:
        raise outcomes[0]


async def _play(scenario: Scenario, harness: AsyncHarness, world_class: type[World]) -> None:
    # Counted on the running loop, whose own sockets are no leak.
    sockets, threads = _open_sockets(), _client_threads()
    with closing(world_class(harness)) as world:
        await scenario(world)
    await world.outcomes(world.tasks)
    await world.until(lambda: _client_threads() <= threads, "the client's threads to end")
    await world.until(lambda: _open_sockets() <= sockets, "the client's sockets to be closed")


def _open_sockets() -> int:
    if sys.platform == "win32":  # which has no list of descriptors
        sockets = (each for each in gc.get_objects() if issubclass(type(each), socket.SocketType))
        return sum(each.fileno() != -1 for each in sockets)
    count = 0
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    return count


def _client_threads() -> set[threading.Thread]:
    return {each for each in threading.enumerate() if each.name.startswith("ratelimitly")}
