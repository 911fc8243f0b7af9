"""No clean-up can be skipped by a signal that lands on a loop's jump (CPython issue 130279).

Tracing lines can't find this, and random signals find it rarely, so this reads the bytecode.
"""

import ast
import dis
import inspect
from pathlib import Path
from types import CodeType

import ratelimitly

ROOT = Path(ratelimitly.__file__).parent
# Tools, and code that runs on a thread of ours, where Python runs no signal handler.
EXEMPT = {
    "cli",
    "local",
    "testing",
    "_pytest_plugin.py",
    "dns.py",
    "dns_queries.py",
    "side_by_side.py",
}
# This jump is taken only while the call holds no lane.
HARMLESS = {"if lane.borrower.setdefault(None, call) is call:"}


def lines_with_clean_up(tree):
    for node in ast.walk(tree):
        cleans_up = isinstance(node, ast.Try) and (
            node.finalbody or any("BaseException" in ast.unparse(it.type) for it in node.handlers)
        )
        if cleans_up or isinstance(node, ast.With):
            yield from range(node.body[0].lineno, node.body[-1].end_lineno + 1)


def unguarded_jumps(code):
    """The lines of loops whose body has a handler that their jump back lacks."""

    def handler_at(offset):
        return next((each.target for each in entries if each.start <= offset < each.end), None)

    entries = dis.Bytecode(code).exception_entries
    for each in dis.get_instructions(code):
        is_jump = "JUMP_BACKWARD" in each.opname and "NO_INTERRUPT" not in each.opname
        if is_jump and handler_at(each.offset) != handler_at(each.argval) is not None:
            yield each.positions.lineno
    for constant in code.co_consts:
        # Only the sync clients promise to survive a handler's exception.
        if isinstance(constant, CodeType) and not constant.co_flags & inspect.CO_COROUTINE:
            yield from unguarded_jumps(constant)


def test_every_jump_inside_a_try_is_guarded_by_it():
    found, watched_lines = [], 0
    for path in ROOT.rglob("*.py"):
        if EXEMPT.isdisjoint(path.relative_to(ROOT).parts):
            source = path.read_text(encoding="utf-8")
            watched = set(lines_with_clean_up(ast.parse(source)))
            watched_lines += len(watched)
            for line in watched.intersection(unguarded_jumps(compile(source, path, "exec"))):
                if source.splitlines()[line - 1].strip() not in HARMLESS:
                    found.append(f"{path.relative_to(ROOT)}:{line}")
    assert watched_lines > 100
    assert found == []
