"""Running a test's code in another process, for what can't be undone or must meet a real exit."""

import atexit
import inspect
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
_LONGEST_SECONDS = 60


def run_python(*arguments, cluster=None, python=sys.executable):
    """Its standard output. It must succeed, and write nothing to standard error."""
    done = subprocess.run(
        [python, *map(str, arguments)],
        env=_environ_for(cluster),
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=_LONGEST_SECONDS,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def run_alone(function, *arguments, **options):
    """Call a function that does its own imports, and takes literals, in a new interpreter."""
    return run_python("-c", _source_of_call(function, arguments), **options)


def run_forked(function, *arguments, cluster=None, fresh=False):
    """As `run_alone` at a fraction of the cost, in a process that has imported the clients.

    `fresh` asks for a new interpreter all the same, for a case in which gevent must patch first.
    """
    if fresh or sys.platform != "linux":  # macOS's own libraries are not safe to fork
        return run_alone(function, *arguments, cluster=cluster)
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: os.path.join(folder, name) for name in ("stdout", "stderr")}
        source = _source_of_call(function, arguments)
        exit_code = _ask_fork_server(source=source, environ=_environ_for(cluster), **paths)
        stdout, stderr = (Path(path).read_text() for path in paths.values())
    assert (exit_code, stderr) == (0, ""), f"exit code {exit_code}\n{stdout}{stderr}"
    return stdout


def _environ_for(cluster):
    return {**os.environ, **(cluster.environ if cluster else {})}


def _source_of_call(function, arguments):
    source = textwrap.dedent(inspect.getsource(function))
    # A hang ends in every thread's stack, which says more than a timeout would.
    watchdog = "import faulthandler; faulthandler.dump_traceback_later(40, exit=True)"
    call = f"{function.__name__}(*{arguments!r})\nfaulthandler.cancel_dump_traceback_later()"
    return f"{watchdog}\n{source}\n{call}"


@cache
def _fork_server():
    command, pipe = [sys.executable, "-m", "tests.support.fork_server"], subprocess.PIPE
    server = subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, bufsize=0)
    atexit.register(server.communicate)
    return server


def _ask_fork_server(**request):
    server = _fork_server()
    server.stdin.write(json.dumps(request).encode() + b"\n")
    pid, has_ended = int(server.stdout.readline()), False
    try:
        has_ended = select.select([server.stdout], [], [], _LONGEST_SECONDS)[0]
    finally:
        if not has_ended:
            os.kill(pid, signal.SIGKILL)
        exit_code = int(server.stdout.readline())
    return exit_code
