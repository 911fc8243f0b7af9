"""The one seam for code that runs before each request and after its outcome.

Metrics and flow control are both interceptors. A client with none pays for one `if`.
"""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

from ratelimitly_core import HeldBack
from ratelimitly_core.steps import Steps

from .._stores.base import Store

_Result = TypeVar("_Result")

Purpose = Literal["decide", "peek", "spend"]


class Interceptor(Protocol):
    def before(self, call: "InterceptedCall") -> None:
        """Raise `HeldBack` to end the call."""

    def after(self, call: "InterceptedCall", outcome: object) -> None:
        """It follows every `before`, with the result or the exception. It may be repeated."""


class InterceptedCall:
    """One call's way in through some interceptors, and out again in reverse."""

    def __init__(
        self, store: Store, limits: Sequence[object], purpose: Purpose, needs_store: bool
    ) -> None:
        self.limits = limits
        self.purpose = purpose
        self.needs_store = needs_store
        self.now_ms = store.now_ms
        self.started_ms = store.now_ms()
        self._checkpoint = store.runtime.checkpoint
        self._entered: list[Interceptor] = []

    def around(self, steps: Steps[_Result], interceptors: Sequence[Interceptor]) -> Steps[_Result]:
        try:
            self._enter(interceptors)
            result = yield from steps
            self._leave(result)
        except BaseException as error:
            self._leave(error)
            if isinstance(error, HeldBack):
                yield self._checkpoint
            raise
        return result

    def _enter(self, interceptors: Sequence[Interceptor]) -> None:
        for interceptor in interceptors:
            self._entered.append(interceptor)
            interceptor.before(self)

    def _leave(self, outcome: object) -> None:
        while self._entered:
            self._entered[-1].after(self, outcome)
            self._entered.pop()
