"""Running one scenario, and checking that it left nothing behind."""

import gc
import os
import socket
import stat
import sys
import threading
from contextlib import closing, suppress

from ._awaited import as_async
from ._harness import AsyncHarness, SyncHarness
from ._scenarios import BY_NAME
from ._world import World

# A lookup that outlives its cluster keeps its thread, and at times a socket, until it gives up.
_LOOKUP_SECONDS = 12

SCENARIOS: tuple[str, ...] = tuple(BY_NAME)


def run_scenario(scenario: str, harness: AsyncHarness | SyncHarness) -> None:
    """Run one of `SCENARIOS` against a local cluster of its own.

    It raises `AssertionError` if the client misbehaves or leaves a socket or a thread behind, and
    `unittest.SkipTest` if this machine can't stage the scenario.
    """
    if scenario not in SCENARIOS:
        raise ValueError(f"scenario must be one of the names in SCENARIOS, not {scenario!r:.80}")
    runtime = as_async(harness)
    # The outcome bypasses the harness, so one that loses exceptions can't make a scenario pass.
    outcomes: list[BaseException | None] = []

    async def play() -> None:
        try:
            await _play(scenario, runtime)
        except Exception as error:
            outcomes.append(error)
        else:
            outcomes.append(None)

    runtime.run(play())
    if not outcomes:
        raise RuntimeError(
            "the harness's run() returned before the scenario had ended: make it wait"
        )
    if outcomes[0] is not None:
        raise outcomes[0]


async def _play(scenario: str, harness: AsyncHarness) -> None:
    # Counted on the running loop, whose own sockets are no leak.
    sockets, threads = _open_sockets(), _client_threads()
    with closing(World(harness)) as world:
        await BY_NAME[scenario](world)
    await world.outcomes(world.tasks)
    await world.until(
        lambda: _client_threads() <= threads, "the client's threads to end", _LOOKUP_SECONDS
    )
    await world.until(
        lambda: _open_sockets() <= sockets, "the client's sockets to be closed", _LOOKUP_SECONDS
    )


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
