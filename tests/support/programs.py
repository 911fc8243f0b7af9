"""Running a test's code in a fresh process, for what can't be undone or must meet a real exit."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cluster=None, python=sys.executable):
    """Its standard output. It must succeed, and write nothing to standard error."""
    done = subprocess.run(
        [python, *map(str, arguments)],
        env={**os.environ, **(cluster.environ if cluster else {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def run_alone(function, *arguments, **options):
    """Call a function that does its own imports, and takes literals, in a process of its own."""
    source = textwrap.dedent(inspect.getsource(function))
    # A hang ends in every thread's stack, which says more than a timeout would.
    watchdog = "import faulthandler; faulthandler.dump_traceback_later(40, exit=True)"
    call = f"{function.__name__}(*{arguments!r})\nfaulthandler.cancel_dump_traceback_later()"
    return run_python("-c", f"{watchdog}\n{source}\n{call}", **options)
