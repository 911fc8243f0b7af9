"""What a `limit` decorator leaves on a view, so that its limits can be found and joined."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from ratelimitly_core.web.rules import Rule

View = Callable[..., Any]

_numbers = count()


class Mark(NamedTuple):
    """One use of a decorator. Each has an attribute of its own, so all survive `wraps`."""

    number: int
    owner: object
    rule: Rule


class Wrapping(NamedTuple):
    """`wraps` copies this to other decorators' wrappers too, so it names its own."""

    owner: object
    wrapper: View
    view: View
    rules: tuple[Rule, ...]


def marks_on(view: object, owner: object) -> list[Mark]:
    """The outermost first."""
    marks = [each for each in getattr(view, "__dict__", {}).values() if isinstance(each, Mark)]
    return sorted((each for each in marks if each.owner is owner), reverse=True)


def wrapping_of(view: object, owner: object) -> Wrapping | None:
    """What `view` wraps, if it is itself a wrapper of this owner's."""
    found = getattr(view, "_ratelimitly", None)
    is_own = isinstance(found, Wrapping) and found.wrapper is view and found.owner is owner
    return found if is_own else None


def decorate(
    owner: object, view: View, rule: Rule, wrap: Callable[[View, tuple[Rule, ...]], Any]
) -> Any:
    """`wrap(view, rules)`. It takes the place of a wrapper of the same owner directly below."""
    rules: tuple[Rule, ...] = (rule,)
    attributes = getattr(view, "__dict__", {})
    if inner := wrapping_of(view, owner):
        view, rules = inner.view, (rule, *inner.rules)
    wrapper = wrap(view, rules)
    vars(wrapper).update(attributes, __wrapped__=view)
    wrapper._ratelimitly = Wrapping(owner, wrapper, view, rules)
    mark = Mark(next(_numbers), owner, rule)
    # Not `setattr`, which interns the name: Python 3.12 would keep one for each request.
    vars(wrapper)[f"_ratelimitly_{mark.number}"] = mark
    return wrapper
