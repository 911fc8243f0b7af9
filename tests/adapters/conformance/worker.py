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
import traceback

from ratelimitly.local import new_auth_key
from ratelimitly.testing.conformance import SCENARIOS, run_scenario

from .runtimes import HARNESSES

_HANG_SECONDS = 40
# Below the waits that a blocking client would sit through, and above a busy machine's pauses.
_LONGEST_HUB_PAUSE = 0.9


def run(name, harness):
    run_scenario(name, harness)
    # These block the thread on purpose, and the blocking client never yields to a flood.
    may_stall = name.startswith("a_stall_") or (
        name == "pitfall_a_flood_of_junk_datagrams" and harness.module == "ratelimitly.blocking"
    )
    assert may_stall or harness.longest_hub_pause < _LONGEST_HUB_PAUSE, "the hub blocked"


def main(runtime_name, *names):
    harness = HARNESSES[runtime_name]()
    harness.new_client(new_auth_key())  # its imports are no pause of the hub's
    for name in names or SCENARIOS:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        failure = None
        try:
            run(name, harness)
        except BaseException:
            failure = traceback.format_exc()
        print(json.dumps([name, failure]), flush=True)


main(*sys.argv[1:])
