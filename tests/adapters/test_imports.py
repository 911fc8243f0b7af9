"""What importing a client loads, and what it says when the installation is wrong."""

import importlib
import sys

import pytest

from tests.support.programs import run_alone

# anyio's client runs on the asyncio binding, and takes trio's only when it finds itself there.
NEEDED = {
    "ratelimitly": [],
    "ratelimitly.blocking": [],
    "ratelimitly.asyncio": ["asyncio"],
    "ratelimitly.trio": ["trio"],
    "ratelimitly.anyio": ["anyio", "asyncio"],
    "ratelimitly.gevent": ["gevent"],
}


def print_what_is_loaded(module_name):
    import importlib
    import sys
    import threading

    module = importlib.import_module(module_name)
    kind = getattr(module, "Client", None) or module.RateLimitlyClient
    client = kind("memory://")
    assert threading.active_count() == 1, client
    heavy = {"anyio", "asyncio", "click", "dns", "gevent", "hypothesis", "rich", "trio", "uvloop"}
    heavy |= {"cryptography", "redis"}
    print(*sorted(heavy & set(sys.modules)))


@pytest.mark.parametrize("module", NEEDED)
def test_a_client_loads_no_other_runtime_and_no_other_store(module):
    assert run_alone(print_what_is_loaded, module).split() == NEEDED[module]


@pytest.mark.parametrize("extra", ["trio", "anyio", "gevent"])
def test_a_missing_extra_says_what_to_install(extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"ratelimitly.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf"install ratelimitly-core\[{extra}\]"):
        importlib.import_module(f"ratelimitly.{extra}")


def print_import_warnings(folder):
    import sys
    import warnings

    sys.path.append(folder)
    with warnings.catch_warnings(record=True) as caught:
        import ratelimitly.blocking  # noqa: F401
    print(*[each.message for each in caught], sep="\n", end="")


@pytest.mark.parametrize(
    ("installed", "warnings"), [("ratelimitly-2.0.0", 1), ("ratelimitly_core-1.0.0", 0)]
)
def test_having_both_distributions_installed_warns_once(tmp_path, installed, warnings):
    folder = tmp_path / "site-packages"
    (folder / f"{installed}.dist-info").mkdir(parents=True)
    printed = run_alone(print_import_warnings, str(folder))
    assert len(printed.splitlines()) == printed.count("pip uninstall ratelimitly") == warnings
