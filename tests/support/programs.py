"""Running a test's code in another process, for what can't be undone or must meet a real exit.

A `kind` of process is "plain", has imported the "web" frameworks or "gevent", or was "patched" by
that before all else.
"""

import atexit
import inspect
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

from .site import loopback_guard

ROOT = Path(__file__).parents[2]
_LONGEST_SECONDS = 60
_CAN_FORK = sys.platform == "linux"  # macOS's own libraries are not safe to fork
_SERVERS_VARIABLE = "FORK_SERVERS_FOLDER"
_PRELUDES = {
    "plain": "",
    "web": "",
    "gevent": "import gevent\n",
    "patched": "import gevent.monkey; gevent.monkey.patch_all()\n",
}
_starting = threading.Lock()


def kind_for(runtime):
    return "patched" if "patched" in runtime else "gevent" if "gevent" in runtime else "plain"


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
    return _output_of(done)


def run_alone(function, *arguments, **options):
    """Call a function that does its own imports, and takes literals, in a new interpreter."""
    return run_python("-c", _source_of_call(function, arguments), **options)


def run_forked(function, *arguments, **options):
    """As `run_alone` at a fraction of the cost, in a process that has imported the clients."""
    return _output_of(run_source(_source_of_call(function, arguments), **options))


def run_script(path, *arguments, **options):
    """As `run_python`, in a process that has imported the clients."""
    return _output_of(run_source(source_of_script(path, *arguments), **options))


def source_of_script(path, *arguments):
    return _source_of_run("run_path(sys.argv[0], run_name='__main__')", path, *arguments)


def source_of_module(name, *arguments):
    run = "run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
    return _source_of_run(run, name, *arguments)


def run_source(source, *, cluster=None, timeout=_LONGEST_SECONDS, **options):
    """A `CompletedProcess`, however it ended."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        with started(source, _environ_for(cluster), stdout, stderr, **options) as process:
            exit_code = process.wait(timeout)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(source, exit_code, stdout.read(), stderr.read())


@contextmanager
def started(
    source, environ, stdout, stderr, *, kind="plain", cwd=ROOT, pass_fds=(), tears_down=False
):
    """A process that has imported the clients, where that is possible. It ends with the block.

    `tears_down` is for a test of what happens after the exit handlers, as the interpreter ends.
    """
    if _CAN_FORK:
        descriptors = {1: stdout.fileno(), 2: stderr.fileno(), **{it: it for it in pass_fds}}
        process = _Forked(
            kind, descriptors, source=source, environ=environ, cwd=cwd, tears_down=tears_down
        )
    else:
        command = [sys.executable, "-c", _PRELUDES[kind] + source]
        files = {"stdout": stdout, "stderr": stderr, "pass_fds": pass_fds}
        process = subprocess.Popen(command, env=environ, cwd=cwd, **files)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def start_fork_servers():
    """For this process and its children. Each imports nothing slow until it is first used."""
    with _starting:
        if not _CAN_FORK or _SERVERS_VARIABLE in os.environ:
            return
        folder = tempfile.TemporaryDirectory()
        atexit.register(folder.cleanup)
        for kind in _PRELUDES:
            _start_fork_server(kind, os.path.join(folder.name, kind))
        os.environ[_SERVERS_VARIABLE] = folder.name


def _start_fork_server(kind, path):
    path_with_guard = [os.path.dirname(loopback_guard.__file__), os.environ.get("PYTHONPATH")]
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path_with_guard))}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.bind(path)
        server = subprocess.Popen(
            [sys.executable, "-m", "tests.support.fork_server", kind, str(requests.fileno())],
            cwd=ROOT,
            env=environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[requests.fileno()],
        )
    atexit.register(server.communicate)


class _Forked:
    """What tests need of `Popen`, for a fork server's child."""

    def __init__(self, kind, descriptors, **request):
        start_fork_servers()
        reader, writer = os.pipe()
        with (
            open(writer, "wb"),
            open(os.devnull) as stdin,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server,
        ):
            descriptors = {0: stdin.fileno(), **descriptors}
            message = json.dumps({**request, "numbers": list(descriptors)}, default=str)
            server.connect(os.path.join(os.environ[_SERVERS_VARIABLE], kind))
            socket.send_fds(server, [message.encode()], [writer, *descriptors.values()])
        self._answers = open(reader, "rb", buffering=0)  # noqa: SIM115
        self._pid, self.returncode = int(self._answers.readline()), None

    def wait(self, timeout=None):
        if not self._has_ended(timeout):
            raise subprocess.TimeoutExpired(f"process {self._pid}", timeout)
        return self.returncode

    def terminate(self):
        self._send(signal.SIGTERM)

    def kill(self):
        self._send(signal.SIGKILL)

    def _send(self, number):
        if not self._has_ended(0):
            os.kill(self._pid, number)

    def _has_ended(self, timeout):
        if self.returncode is None and select.select([self._answers], [], [], timeout)[0]:
            with self._answers:
                self.returncode = int(self._answers.readline())
        return self.returncode is not None


def _output_of(done):
    report = f"exit code {done.returncode}\n{done.stdout}{done.stderr}"
    assert (done.returncode, done.stderr) == (0, ""), report
    return done.stdout


def _environ_for(cluster):
    return {**os.environ, **(cluster.environ if cluster else {})}


def _source_of_run(call, *argv):
    # The working folder, where `-m` would look too.
    setup = f"sys.argv = {list(map(str, argv))!r}; sys.path.insert(0, os.getcwd())"
    return f"import os, runpy, sys\n{setup}\nrunpy.{call}"


def _source_of_call(function, arguments):
    source = textwrap.dedent(inspect.getsource(function))
    # A hang ends in every thread's stack, which says more than a timeout would.
    watchdog = "import faulthandler; faulthandler.dump_traceback_later(40, exit=True)"
    call = f"{function.__name__}(*{arguments!r})\nfaulthandler.cancel_dump_traceback_later()"
    return f"{watchdog}\n{source}\n{call}"
