"""The guard in tests/conftest.py fails a test. Audit events are only raised: nothing is sent."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.site.loopback_guard import REPORT_FILE_VARIABLE

ROOT = Path(__file__).parents[2]
REFUSED = {
    "send": "'socket.sendto', None, ('192.0.2.1', 9)",
    "send_message": "'socket.sendmsg', None, ('2001:db8::1', 9, 0, 0)",
    "connect": "'socket.connect', None, ('name.invalid', 9)",
    "look_up": "'socket.getaddrinfo', 'name.invalid', 9, 0, 0, 0",
    "look_up_localhost": "'socket.gethostbyname', b'localhost'",
    "look_up_address": "'socket.gethostbyaddr', '192.0.2.1'",
}
ALLOWED = {
    "loopback": "'socket.sendto', None, ('127.0.0.1', 9)",
    "loopback_v6": "'socket.getaddrinfo', '::1', 9, 0, 0, 0",
    "unix_socket": "'socket.connect', None, 'path'",
}
SWALLOWING_TEST = """
def test_{}():
    with contextlib.suppress(Exception):
        {}
"""


def test_a_test_that_leaves_loopback_fails_even_if_it_swallows_the_error(tmp_path):
    bodies = {name: f"sys.audit({event})" for name, event in (REFUSED | ALLOWED).items()}
    bodies["child"] = f"subprocess.run([sys.executable, '-c', {'import sys;' + bodies['send']!r}])"
    tests = "".join(SWALLOWING_TEST.format(*item) for item in bodies.items())
    (tmp_path / "test_guarded.py").write_text("import contextlib, subprocess, sys\n" + tests)

    # Without this run's own guard, so that the inner conftest has to do it all.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    del environment[REPORT_FILE_VARIABLE]
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-rE", "--tb=line"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert run.returncode == 1, run.stdout + run.stderr
    assert set(re.findall(r"^ERROR \S+::test_(\w+)", run.stdout, re.M)) == {*REFUSED, "child"}
    assert "the test left loopback" in run.stdout
