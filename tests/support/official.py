"""The official client, in an environment of its own: it has the same import name as ours."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

REQUIREMENT = "ratelimitly==2.0.0"
ROOT = Path(__file__).parents[2]


def run_installer(*command):
    """Run pip or venv, which alone may leave loopback: they need the package index."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def python_of(environment):
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def in_ci():
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def official_python():
    """The path of an interpreter that has the official client. Installed once, under build/.

    If it can't be installed, as happens offline, the test is skipped. In CI it fails instead.
    """
    environment = ROOT / "build" / f"official-client-{sysconfig.get_config_var('SOABI')}"
    if not python_of(environment).exists() and (problem := install(environment)):
        reason = f"the official client, {REQUIREMENT}, could not be installed"
        if in_ci():
            pytest.fail(f"{reason}:\n{problem}")
        pytest.skip(f"{reason} (offline?): {problem.splitlines()[-1]}")
    return python_of(environment)


@cache
def install(environment):
    """What went wrong, if anything. Parallel test runs each make a draft, and the first wins."""
    environment.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=environment.parent) as scratch:
        draft = Path(scratch, "draft")
        patience = [] if in_ci() else ["--retries", "1", "--timeout", "15"]
        for arguments in (
            ["venv", "--without-pip", draft],
            ["pip", "--python", python_of(draft), "install", *patience, REQUIREMENT],
        ):
            done = run_installer(sys.executable, "-m", *arguments)
            if done.returncode:
                return (done.stdout + done.stderr).strip() or f"{arguments[0]} failed"
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": draft}))
        shutil.copy(Path(__file__).with_name("hide_our_sources.py"), packages)
        (packages / "hide_our_sources.pth").write_text("import hide_our_sources\n")
        if python_of(environment).is_symlink() and not python_of(environment).exists():
            environment.rename(Path(scratch, "stale"))  # its interpreter has been removed
        with suppress(OSError):
            draft.rename(environment)
    return None
