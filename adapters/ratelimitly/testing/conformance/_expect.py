"""The scenarios' checks. Unlike `assert`, they show values without pytest and work under -O."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from ... import Decision

__tracebackhide__ = True  # pytest then ends a traceback at the scenario's own line

_Error = TypeVar("_Error", bound=BaseException)


def that(condition: object, expected: str) -> None:
    if not condition:
        raise AssertionError(f"expected {expected}")


def equal(actual: object, expected: object) -> None:
    that(actual == expected, f"{expected!r}, got {actual!r}")


def below(actual: float, bound: float) -> None:
    that(actual < bound, f"less than {bound:g}, got {actual:g}")


def at_least(actual: float, bound: float) -> None:
    that(actual >= bound, f"at least {bound:g}, got {actual:g}")


def between(actual: float, low: float, high: float) -> None:
    that(low <= actual < high, f"at least {low:g} and less than {high:g}, got {actual:g}")


def granted(decision: Decision) -> None:
    that(isinstance(decision, Decision) and decision, f"a grant, got {decision!r}")


def denied(decision: Decision) -> None:
    that(isinstance(decision, Decision) and not decision, f"a denial, got {decision!r}")


def all_granted(decisions: Sequence[Decision]) -> None:
    for decision in decisions:
        granted(decision)


class Caught(Generic[_Error]):
    error: _Error


@contextmanager
def raises(kind: type[_Error], *, mentioning: str = "") -> Iterator[Caught[_Error]]:
    caught: Caught[_Error] = Caught()
    try:
        yield caught
    except kind as error:
        that(mentioning in str(error), f"the error to mention {mentioning!r}, got {error!r}")
        caught.error = error
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"expected {kind.__name__}, got {error!r}") from error
    else:
        raise AssertionError(f"expected {kind.__name__}, but nothing was raised")
