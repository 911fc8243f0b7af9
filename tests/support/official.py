"""The official client, in an environment of its own: it has the same import name as ours."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

REQUIREMENT = "ratelimitly==2.0.0"
ROOT = Path(__file__).parents[2]


def run_installer(*command):
    """Run pip or a build tool, which alone may leave loopback: they need the package index."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def python_of(environment):
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


@cache
def official_python():
    """The path of an interpreter that has the official client. Installed once, under build/."""
    environment = ROOT / "build" / f"official-{sys.implementation.cache_tag}"
    python = python_of(environment)
    ready = environment / "ready"
    if not ready.exists():
        run_installer(sys.executable, "-m", "venv", "--clear", environment)
        run_installer(python, "-m", "pip", "install", REQUIREMENT)
        ready.touch()
    return python
