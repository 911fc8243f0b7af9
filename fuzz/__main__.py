"""python -m fuzz TARGET [libFuzzer's arguments]: fuzz one target, or replay a finding."""

import sys
from importlib import import_module

import atheris

from fuzz import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"{__doc__}\ntargets: {', '.join(TARGETS)}")

with atheris.instrument_imports(include=["ratelimitly_core"]):
    target = import_module(f"fuzz.{sys.argv[1]}")

atheris.Setup([sys.argv[0], *sys.argv[2:]], target.check)
atheris.Fuzz()
