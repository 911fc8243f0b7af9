"""Each seed and each kept finding in fuzz/corpus/ passes its target. This needs no atheris."""

from importlib import import_module
from pathlib import Path

import pytest

import fuzz
from fuzz import client_datagram, server_datagram
from tests.core.reference import MODES

CORPUS = Path(fuzz.__file__).with_name("corpus")


def test_each_target_has_a_corpus():
    assert sorted(folder.name for folder in CORPUS.iterdir()) == sorted(fuzz.TARGETS)


@pytest.mark.parametrize("name", sorted(f"{p.parent.name}/{p.name}" for p in CORPUS.glob("*/*")))
def test_the_invariant_holds(name):
    import_module(f"fuzz.{name.partition('/')[0]}").check((CORPUS / name).read_bytes())


@pytest.mark.parametrize("mode", MODES)
def test_the_datagram_seeds_still_get_past_authentication(mode):
    rig, _ = client_datagram.asking(mode)
    assert client_datagram.outcome(rig, (CORPUS / f"client_datagram/{mode}-grant").read_bytes())
    assert server_datagram.answer(mode, (CORPUS / f"server_datagram/{mode}-request").read_bytes())
