"""Whatever the reference shows stays supported, so every change to it must be deliberate.

After adding to the API, run `python -m tests.test_public_names` and read the diff: it may only add.
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

PINNED = Path(__file__).with_name("public_names.txt")
REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
PACKAGES = ("ratelimitly_core", "ratelimitly")


def public_modules():
    names = re.findall(r"(?:automodule|py:module):: (\S+)", REFERENCE.read_text(encoding="utf-8"))
    return [importlib.import_module(name) for name in sorted(names)]


def parameters_of(function):
    """Names, kinds and which have defaults. Annotations print differently in each Python."""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(PACKAGES)


def describe_class(kind):
    members = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    for name, member in sorted(members.items()):
        if name == "__init__" and is_ours(member):
            yield f"    {parameters_of(member)}"
        elif not name.startswith("_"):
            yield f"    .{name}{parameters_of(member) if inspect.isfunction(member) else ''}"


def describe_api():
    described = []
    for module in public_modules():
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            is_new = not any(thing is other for other in described)
            described.append(thing)
            signature = parameters_of(thing) if is_new and inspect.isfunction(thing) else ""
            yield f"{module.__name__}.{name}{signature}"
            if is_new and inspect.isclass(thing):
                yield from describe_class(thing)


def test_the_public_api_is_the_pinned_one():
    assert list(describe_api()) == PINNED.read_text().splitlines()


def test_every_module_that_exports_names_is_in_the_reference():
    exporting = set(PACKAGES)
    for name in PACKAGES:
        for found in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if "._" not in found.name and hasattr(importlib.import_module(found.name), "__all__"):
                exporting.add(found.name)
    assert exporting == {module.__name__ for module in public_modules()}


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe_api()) + "\n")
