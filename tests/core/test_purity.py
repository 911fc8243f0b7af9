"""The core touches nothing outside its arguments, as its imports and calls show."""

import ast
import re
from pathlib import Path

import pytest

import ratelimitly_core

CORE = Path(ratelimitly_core.__file__).parent
# A list of what is allowed, so that a module nobody thought of is refused too.
PURE_MODULES = {
    *("__future__", "abc", "bisect", "collections", "contextlib", "copy", "dataclasses", "enum"),
    *("fractions", "functools", "hashlib", "heapq", "hmac", "itertools", "math", "operator", "re"),
    *("ratelimitly_core", "statistics", "struct", "textwrap", "types", "typing"),
}
PURE_NAMES = {
    "cryptography.exceptions.InvalidTag",
    "cryptography.hazmat.primitives.ciphers.aead.AESGCM",
    "binascii.hexlify",
    "uuid.UUID",
    *(f"inspect.{name}" for name in ("isawaitable", "iscoroutine")),
    "inspect",  # to tell a coroutine function from a plain one
    *("http.HTTPStatus", "string", "urllib.parse.quote", "urllib.parse.urlparse"),
    "warnings",  # the caller's filters decide what becomes of one
}
SIMULATORS = ("testing/", "flow/_tester.py", "flow/_destination.py", "flow/_scalers.py")
SIMULATOR_MODULES = {"errno", "gc", "hypothesis"}
IMPURE_CALLS = {"open", "print", "input", "eval", "exec", "__import__", "breakpoint"}
IMPURE_CALLS |= {"generate_key", "SystemRandom"}


def imported_names(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def impurities(source, *, simulator=False):
    modules = PURE_MODULES | SIMULATOR_MODULES if simulator else PURE_MODULES
    names = PURE_NAMES | {"random.Random"} if simulator else PURE_NAMES
    found = []
    for node in ast.walk(ast.parse(source)):
        for name in imported_names(node):
            renamed = name == "random.Random" and any(alias.asname for alias in node.names)
            if renamed or not (name in names or name.partition(".")[0] in modules):
                found.append(f"line {node.lineno}: imports {name}")
        if isinstance(node, ast.Call):
            called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            unseeded = not node.args or ast.unparse(node.args[0]) == "None"
            is_method_named_open = called == "open" and isinstance(node.func, ast.Attribute)
            if called in IMPURE_CALLS and not is_method_named_open:
                found.append(f"line {node.lineno}: calls {called}")
            elif called in ("Random", "seed") and unseeded:
                found.append(f"line {node.lineno}: calls {called} without a seed")
    return found


def test_the_core_is_pure():
    files = {path.relative_to(CORE).as_posix(): path for path in CORE.rglob("*.py")}
    assert "engine/__init__.py" in files
    found = [
        f"{name}, {impurity}"
        for name, path in files.items()
        for impurity in impurities(path.read_bytes(), simulator=name.startswith(SIMULATORS))
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "import socket",
        "import math, time",
        "from os import urandom",
        "import threading as t",
        "def f():\n    import logging",
        "import secrets",
        "import random",
        "from random import Random, random",
        "from random import Random as R",
        "from uuid import uuid4",
        "from datetime import datetime",
        "from ratelimitly import blocking",
        "open('file')",
        "__import__('os')",
        "Random()",
        "Random(None)",
        "AESGCM.generate_key(256)",
    ],
)
def test_the_check_can_fail(source):
    assert impurities(source) and impurities(source, simulator=True)


def test_only_a_simulator_may_seed_a_generator():
    source = "from random import Random\nRandom(seed)"
    assert impurities(source) and not impurities(source, simulator=True)


def test_no_code_inspects_a_traceback_or_a_frame():
    telltales = re.compile(r"__traceback__|tb_frame|tb_next|f_back|f_locals|_getframe|currentframe")
    root = Path(__file__).parents[2]
    sources = [*root.glob("ratelimitly_core/**/*.py"), *root.glob("adapters/**/*.py")]
    assert len(sources) > 100
    assert [path.name for path in sources if telltales.search(path.read_text())] == []
