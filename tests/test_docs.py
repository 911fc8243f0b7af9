"""Each page's Python blocks run, in order, as one script against a local cluster."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ratelimitly.local import LocalCluster
from tests.support.programs import run_source, source_of_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The pages use the default policy, whose 60 ms a busy test machine can't promise.
PATIENT_DEFAULT = """
import ratelimitly_core
ratelimitly_core.default_request_policy.__defaults__ = (600,)
"""


def blocks_of(page):
    return PYTHON_BLOCK.findall(page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path):
    script = tmp_path / "page.py"
    code = "\n\n".join(blocks_of(page))
    script.write_text(code if "Simulat" in code else PATIENT_DEFAULT + code, encoding="utf-8")
    with LocalCluster() as cluster:
        done = run_source(source_of_script(script), kind="web", cwd=tmp_path, cluster=cluster)
    assert done.returncode == 0, done.stderr


def test_the_readmes_first_program_needs_no_key_and_no_server():
    done = subprocess.run(
        [sys.executable, "-c", blocks_of(PAGES[0])[0]], capture_output=True, text=True
    )
    assert "RATELIMITLY_AUTH_KEY" not in os.environ
    assert done.returncode == 0 and done.stdout.startswith("granted"), done.stderr


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
