"""The helper that installs the official client for other tests."""

import os
from pathlib import Path
from subprocess import CompletedProcess

import pytest

from tests.support import official
from tests.support.programs import ROOT, run_python


def test_offline_a_test_is_skipped_with_the_reason_except_in_ci(tmp_path, monkeypatch):
    monkeypatch.setattr(official, "ROOT", tmp_path)
    offline = CompletedProcess("pip", 1, "", "Retrying\nERROR: No matching distribution found")
    monkeypatch.setattr(official, "run_installer", lambda *command: offline)
    for ci, outcome in [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]:
        monkeypatch.setenv("CI", ci)
        with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
            official.official_python()
        assert raised.type is outcome
        assert raised.match(r"(?s)could not be installed.*No matching distribution")


@pytest.mark.timeout(600)  # the first run installs the official client
def test_our_sources_on_the_python_path_do_not_replace_the_official_client(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "adapters"), prepend=os.pathsep)
    program = "import ratelimitly; print(ratelimitly.__file__, end='')"
    path = run_python("-c", program, python=official.official_python())
    assert Path(path).is_relative_to(ROOT / "build")
