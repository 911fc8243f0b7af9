"""Runs scenarios under one runtime.

Each runtime has a process of its own, because gevent's patches and a missing `poll` can't be
undone. It prints a line of JSON for each scenario: the name, and the failure or null.
The runtime `broken` stands for whichever one is made to fail that scenario.
"""

import faulthandler
import json
import logging
import traceback
from unittest import SkipTest

from ratelimitly.testing.conformance import SCENARIOS, run_scenario
from ratelimitly.testing.conformance._runner import play, scenarios_in
from ratelimitly.testing.conformance._world import World

from . import closing, protocol, sharing
from .runtimes import HARNESSES
from .world import WatchedWorld

_HANG_SECONDS = 40
_OUR_OWN = scenarios_in(protocol) | scenarios_in(sharing) | scenarios_in(closing)


def main(runtime_name, *names):
    logging.getLogger("ratelimitly").addHandler(logging.NullHandler())
    if runtime_name == "broken":
        from .broken import harness_that_fails

        World.patience = 1.5  # longer than any sound call takes
    else:
        harness = HARNESSES[runtime_name]()
    for name in names:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        failure = None
        if runtime_name == "broken":
            harness = harness_that_fails(name)
        try:
            if name in SCENARIOS:
                run_scenario(name, harness)
            else:
                play(_OUR_OWN[name], harness, WatchedWorld)
        except SkipTest as reason:
            failure = f"skipped: {reason}"
        except BaseException:
            failure = traceback.format_exc()
        print(json.dumps([name, failure]), flush=True)
