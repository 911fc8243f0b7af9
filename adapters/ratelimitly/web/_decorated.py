"""The note that a `limit` decorator leaves on a view, so that several can ask one question."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._rules import Rule

View = Callable[..., Any]


class Note(NamedTuple):
    """`functools.wraps` copies a note to other decorators' wrappers, so it names its own."""

    owner: object
    wrapper: View
    view: View
    rules: tuple[Rule, ...]
    # The note of a wrapper further in, behind somebody else's decorator.
    inner: "Note | None"


def note_on(view: object) -> Note | None:
    note = getattr(view, "_ratelimitly", None)
    return note if isinstance(note, Note) else None


def decorate(
    owner: object, view: View, rule: Rule, wrap: Callable[[View, tuple[Rule, ...]], Any]
) -> Any:
    """`wrap(view, rules)`. It takes the place of a wrapper of the same owner directly below."""
    rules: tuple[Rule, ...] = (rule,)
    inner = note_on(view)
    attributes = getattr(view, "__dict__", {})
    if inner and inner.wrapper is view and inner.owner is owner:
        view, rules, inner = inner.view, (rule, *inner.rules), inner.inner
    wrapper = wrap(view, rules)
    vars(wrapper).update(attributes, __wrapped__=view)
    wrapper._ratelimitly = Note(owner, wrapper, view, rules, inner)
    return wrapper
