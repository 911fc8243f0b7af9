"""Runs scenarios under one runtime: `python -m tests.adapters.conformance.worker RUNTIME NAME...`.

Each runtime has a process of its own, because gevent's patches and a missing `poll` can't be
undone. It prints a line of JSON for each scenario: the name, and the failure or null.
"""

import sys

if sys.argv[1].endswith("_patched"):
    from gevent import monkey

    monkey.patch_all()

import faulthandler
import json
import threading
import traceback
from contextlib import closing

from ratelimitly.local import new_auth_key

from .runtimes import RUNTIMES
from .scenarios import SCENARIOS
from .world import World, open_sockets

_HANG_SECONDS = 40
# Below the waits that a blocking client would sit through, and above a busy machine's pauses.
_LONGEST_HUB_PAUSE = 0.9


def client_threads():
    return {each for each in threading.enumerate() if each.name.startswith("ratelimitly")}


async def play(scenario, runtime):
    sockets_before, threads_before = open_sockets(), client_threads()
    with closing(World(runtime)) as world:
        await scenario(world)
    await world.until(lambda: open_sockets() <= sockets_before)
    await world.until(lambda: client_threads() <= threads_before)
    return world


def run(scenario, runtime):
    world = runtime.run(play(scenario, runtime))
    assert world.may_stall or runtime.longest_hub_pause < _LONGEST_HUB_PAUSE, "the hub blocked"


def main(runtime_name, *names):
    runtime = RUNTIMES[runtime_name]()
    runtime.new_client(new_auth_key())  # its imports are no pause of the hub's
    for name in names or SCENARIOS:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        failure = None
        try:
            run(SCENARIOS[name], runtime)
        except BaseException:
            failure = traceback.format_exc()
        print(json.dumps([name, failure]), flush=True)


main(*sys.argv[1:])
