"""The standard library's own functions and classes, even after gevent has replaced them."""

import sys
from importlib import import_module
from typing import Any


def unpatched(module: str, name: str) -> Any:
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(import_module(module), name)
